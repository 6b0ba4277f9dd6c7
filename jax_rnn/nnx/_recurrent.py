"""LSTM, GRU and Elman stacks and cells as NNX modules.

Each constructor spells out its options, so that `help` and type checkers see them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, ParamSpec, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import zeros
from jax.typing import DTypeLike

from jax_rnn._api.layers import Features, ParamsLike
from jax_rnn._base.types import Activation, ArrayOrList, Implementation, PyTree
from jax_rnn._checks.arrays import as_features
from jax_rnn._checks.scalars import as_size
from jax_rnn._flax import calls, exchange
from jax_rnn._flax.calls import Zoneout
from jax_rnn._flax.drawing import BIAS_INIT, KERNEL_INIT, RECURRENT_KERNEL_INIT
from jax_rnn._flax.exchange import Option
from jax_rnn._params import Initializer
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec
from jax_rnn.nnx._boxes import Metadata
from jax_rnn.nnx._layers import Keys, Layers, Weighted

Arguments = ParamSpec("Arguments")


class _Sized(Weighted):
    """Builds its spec from its constructor's arguments."""

    _spec_type: ClassVar[type[Spec]]
    _numbered = True

    def _build_from(self, options: Mapping[str, Option]) -> None:
        sizes = [as_size(name, options[name]) for name in ("in_features", "hidden_features")]
        names = {field.name for field in dataclasses.fields(self._spec_type)} & set(options)
        self._build(self._spec_type(*sizes, **{name: options[name] for name in names}), options)


class _Stack(_Sized, Layers):
    @classmethod
    def from_params(
        cls, spec: Spec, params: ParamsLike, *, rngs: nnx.Rngs, **options: Option
    ) -> Self:
        """Builds a module that computes what `jax_rnn.rnn(spec, params, ...)` does.

        Args:
            spec: A spec of this module's cell type, such as `jax_rnn.convert` returns.
            params: Its parameters, as a tree or a flat vector.
            rngs: Gives the dropout stream.
            **options: Further options, such as `flat`, and the keywords from `to_research`.
        """
        defaults = exchange.options_of(cls, cls._spec_type, spec)
        defaults |= {"kernel_init": zeros, "recurrent_kernel_init": zeros, "rngs": rngs}
        imported = exchange.import_params(spec, params, options)
        sizes = [spec.input_size, spec.hidden_size]
        module = cls(*sizes, **(defaults | imported.options))
        module._load(imported)
        return module


def _refusing_stack_options(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(init)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        for name in ("num_layers", "bidirectional", "reverse", "dropout", "residual"):
            if name in kwargs:
                cell = type(args[0]).__name__
                raise TypeError(
                    f"{cell}: `{name}` is an option of a stack, and a cell is one step of one "
                    f"layer. Use jax_rnn.nnx.{cell.removesuffix('Cell')}."
                )
        init(*args, **kwargs)

    return checked


class _Cell(_Sized, nnx.RNNCellBase):
    def __call__(
        self,
        carry: PyTree,
        inputs: Features,
        *,
        mask: ArrayOrList | None = None,
        reset: ArrayOrList | None = None,
    ) -> tuple[PyTree, jax.Array]:
        """Runs one step on `inputs`, `[*batch, features]`, and returns `(carry, y)`.

        Rows where `mask` is false keep their carry; rows where `reset` is true start from zeros.
        """
        x, weights = as_features("inputs", inputs), self._weights()
        (carry,), y = calls.run_step(self, self.spec, weights, (carry,), x, mask=mask, reset=reset)
        return carry, y

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: Keys | None = None,
        carry_init: Initializer | None = None,
    ) -> PyTree:
        """Returns the carry for inputs of `input_shape`: zeros, or drawn by `carry_init`."""
        return self._new_carry(input_shape, rngs, carry_init)[0]

    @property
    def num_feature_axes(self) -> int:
        """The number of trailing axes of the input that are features."""
        return 1


class LSTM(_Stack):
    """A fused stack of LSTM layers. The carry has one `(c, h)` for each layer and direction.

    It takes every keyword of `LSTMSpec`, and these.

    Args:
        in_features: Features of one input step.
        hidden_features: Units in each layer and direction.
        layer_norm: Whether the cells are layer-normalized, as in `research.rnn`.
        zoneout: As in `research.rnn`.
        input_dropout: As in `research.rnn`.
        recurrent_dropout: As in `research.rnn`.
        learn_initial_carry: Whether a parameter is the default carry and what a reset restores.
        time_major: Default for a call: time is the first axis.
        return_carry: Default for a call: return `(carry, outputs)`.
        keep_order: Default for a call: with `reverse`, keep the outputs in input order.
        deterministic: Turns dropout and zoneout off. `eval()` and `train()` set it.
        rng_collection: The stream of `rngs` that dropout and zoneout draw on.
        checkpoint_every: As in `jax_rnn.rnn`.
        flat: Whether to store one opaque vector in place of a tree.
        kernel_init: Draws each gate's `[in, hidden_features]` input matrix.
        recurrent_kernel_init: Draws each gate's recurrent matrix.
        bias_init: Draws the input biases.
        kernel_metadata: Flax's metadata for what `kernel_init` draws.
        recurrent_kernel_metadata: The same for the recurrent matrices.
        bias_metadata: The same for the biases.
        dtype: The type to compute in. `None` promotes the inputs with the parameters.
        param_dtype: The type of the parameters. The default carry has it too, or float32 if wider.
        product_dtype: As in `jax_rnn.rnn`.
        implementation: As in `jax_rnn.rnn`.
        rngs: Gives a `params` key, and the dropout stream if any rate is positive.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn.nnx
        >>> from flax import nnx
        >>> layer = jax_rnn.nnx.LSTM(3, 8, layer_norm=True, zoneout=0.1, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 5, 3)), seq_lengths=[5, 2]).shape
        (2, 5, 8)
    """

    _spec_type = LSTMSpec

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0.0,
        residual: bool = False,
        bias: bool = True,
        proj_size: int | None = None,
        peephole: bool = False,
        forget_bias: float = 0.0,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
        gate_fn: Activation | None = None,
        activation_fn: Activation | None = None,
        layer_norm: bool = False,
        zoneout: Zoneout = 0.0,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        learn_initial_carry: bool = False,
        time_major: bool = False,
        return_carry: bool = False,
        keep_order: bool = False,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        checkpoint_every: int | None = None,
        flat: bool = False,
        kernel_init: Initializer = KERNEL_INIT,
        recurrent_kernel_init: Initializer = RECURRENT_KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        kernel_metadata: Metadata | None = None,
        recurrent_kernel_metadata: Metadata | None = None,
        bias_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._build_from(locals())


class GRU(_Stack):
    """A fused stack of GRU layers, with the options of `LSTM` and the keywords of `GRUSpec`."""

    _spec_type = GRUSpec

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0.0,
        residual: bool = False,
        bias: bool = True,
        reset_after: bool = True,
        gate_fn: Activation | None = None,
        activation_fn: Activation | None = None,
        layer_norm: bool = False,
        zoneout: Zoneout = 0.0,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        learn_initial_carry: bool = False,
        time_major: bool = False,
        return_carry: bool = False,
        keep_order: bool = False,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        checkpoint_every: int | None = None,
        flat: bool = False,
        kernel_init: Initializer = KERNEL_INIT,
        recurrent_kernel_init: Initializer = RECURRENT_KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        kernel_metadata: Metadata | None = None,
        recurrent_kernel_metadata: Metadata | None = None,
        bias_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._build_from(locals())


class Elman(_Stack):
    """A fused stack of Elman layers, with the options of `LSTM` and those of `ElmanSpec`."""

    _spec_type = ElmanSpec

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0.0,
        residual: bool = False,
        bias: bool = True,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        layer_norm: bool = False,
        zoneout: Zoneout = 0.0,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        learn_initial_carry: bool = False,
        time_major: bool = False,
        return_carry: bool = False,
        keep_order: bool = False,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        checkpoint_every: int | None = None,
        flat: bool = False,
        kernel_init: Initializer = KERNEL_INIT,
        recurrent_kernel_init: Initializer = RECURRENT_KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        kernel_metadata: Metadata | None = None,
        recurrent_kernel_metadata: Metadata | None = None,
        bias_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._build_from(locals())


class LSTMCell(_Cell):
    """An LSTM cell for `nnx.RNN`: one step of a one-layer `LSTM`. Its carry is `(c, h)`."""

    _spec_type = LSTMSpec

    @_refusing_stack_options
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        bias: bool = True,
        proj_size: int | None = None,
        peephole: bool = False,
        forget_bias: float = 0.0,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
        gate_fn: Activation | None = None,
        activation_fn: Activation | None = None,
        flat: bool = False,
        kernel_init: Initializer = KERNEL_INIT,
        recurrent_kernel_init: Initializer = RECURRENT_KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        kernel_metadata: Metadata | None = None,
        recurrent_kernel_metadata: Metadata | None = None,
        bias_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._build_from(locals())


class GRUCell(_Cell):
    """A GRU cell for `nnx.RNN`: one step of a one-layer `GRU`. Its carry is `h`."""

    _spec_type = GRUSpec

    @_refusing_stack_options
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        bias: bool = True,
        reset_after: bool = True,
        gate_fn: Activation | None = None,
        activation_fn: Activation | None = None,
        flat: bool = False,
        kernel_init: Initializer = KERNEL_INIT,
        recurrent_kernel_init: Initializer = RECURRENT_KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        kernel_metadata: Metadata | None = None,
        recurrent_kernel_metadata: Metadata | None = None,
        bias_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._build_from(locals())


class ElmanCell(_Cell):
    """An Elman cell for `nnx.RNN`: one step of a one-layer `Elman`. Its carry is `h`."""

    _spec_type = ElmanSpec

    @_refusing_stack_options
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        bias: bool = True,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        flat: bool = False,
        kernel_init: Initializer = KERNEL_INIT,
        recurrent_kernel_init: Initializer = RECURRENT_KERNEL_INIT,
        bias_init: Initializer = BIAS_INIT,
        kernel_metadata: Metadata | None = None,
        recurrent_kernel_metadata: Metadata | None = None,
        bias_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._build_from(locals())
