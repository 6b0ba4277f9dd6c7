"""LSTM, GRU and Elman stacks and cells as Linen modules."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Literal, Self

import jax
from flax import linen as nn

from jax_rnn._api.layers import Features, ParamsLike
from jax_rnn._base.types import Activation, ArrayOrList, PyTree
from jax_rnn._checks.arrays import as_features
from jax_rnn._checks.scalars import as_size
from jax_rnn._flax import calls, drawing, exchange
from jax_rnn._flax.exchange import Option
from jax_rnn._flax.stored import Stored, read_numbered
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec
from jax_rnn._weights.flat import spec_of_flat
from jax_rnn.linen._layers import Layers, Weighted


class _Sized(Weighted):
    """Builds its spec from its attributes and the size of its inputs."""

    _spec_type: ClassVar[type[Spec]]
    _numbered: ClassVar[bool] = True

    features: int
    _: dataclasses.KW_ONLY
    bias: bool = True

    @nn.nowrap
    def spec(self, input_size: int) -> Spec:
        """Returns the spec of this module for inputs with `input_size` features."""
        return self._spec_with(input_size)

    @nn.nowrap
    def _spec_with(self, input_size: int, **changes: Option) -> Spec:
        shared = {field.name for field in dataclasses.fields(self._spec_type)} & {
            field.name for field in dataclasses.fields(self)
        }
        options = {name: getattr(self, name) for name in shared} | changes
        return self._spec_type(input_size, as_size("features", self.features), **options)

    @nn.nowrap
    def _spec_of_shapes(self, input_size: int) -> Spec:
        """A spec with this module's shapes. `residual` changes none, and refuses some sizes."""
        return self._spec_with(input_size, residual=False)

    @nn.nowrap
    def _spec_for(self, input_size: int | None) -> Spec:
        return self._spec_of_shapes(1) if input_size is None else self.spec(input_size)

    @nn.nowrap
    def _spec_of_stored(self, stored: Stored) -> Spec:
        if self.flat:
            return self.spec(
                spec_of_flat(self._spec_of_shapes, stored["flat"], "params").input_size
            )
        return self.spec(read_numbered(stored["cells"])[0].w_ih.shape[-1])


class _Stack(_Sized, Layers):
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    bidirectional: bool = False
    reverse: bool = False
    dropout: float = 0.0
    residual: bool = False

    @classmethod
    def from_params(
        cls, spec: Spec, params: ParamsLike, **options: Option
    ) -> tuple[Self, dict[str, Stored]]:
        """Builds a module that computes what `jax_rnn.rnn(spec, params, ...)` does.

        Args:
            spec: A spec of this module's cell type, such as `jax_rnn.convert` returns.
            params: Its parameters, as a tree or a flat vector.
            **options: Further attributes, such as `flat`, and the keywords from `to_research`.

        Returns:
            The module, and the variables to pass to its `apply`.
        """
        defaults = exchange.options_of(cls, cls._spec_type, spec)
        imported = exchange.import_params(spec, params, options)
        module = cls(spec.hidden_size, **(defaults | imported.options))
        return module, module._variables_from(spec, imported)


class _Cell(_Sized, nn.RNNCellBase):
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
        x = as_features("inputs", inputs)
        spec, weights = self._spec_and_weights("inputs", x)
        (carry,), y = calls.run_step(self, spec, weights, (carry,), x, mask=mask, reset=reset)
        return carry, y

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array | None, input_shape: tuple[int, ...]) -> PyTree:
        """Returns the carry for inputs of `input_shape`: zeros, or drawn by `carry_init`."""
        return self._new_carry(rng, drawing.batch_shape_of(input_shape))[0]

    @property
    def num_feature_axes(self) -> int:
        """The number of trailing axes of the input that are features."""
        return 1


class _LSTMOptions(nn.Module):
    _spec_type: ClassVar[type[Spec]] = LSTMSpec

    _: dataclasses.KW_ONLY
    proj_size: int | None = None
    peephole: bool = False
    forget_bias: float = 0.0
    cell_clip: float | None = None
    proj_clip: float | None = None
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None


class _GRUOptions(nn.Module):
    _spec_type: ClassVar[type[Spec]] = GRUSpec

    _: dataclasses.KW_ONLY
    reset_after: bool = True
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None


class _ElmanOptions(nn.Module):
    _spec_type: ClassVar[type[Spec]] = ElmanSpec

    _: dataclasses.KW_ONLY
    nonlinearity: Literal["tanh", "relu"] = "tanh"


class LSTM(_LSTMOptions, _Stack):
    """A fused stack of LSTM layers. The input size is that of the first input.

    Every keyword of `LSTMSpec` is an attribute too. The carry has one `(c, h)` for each layer and
    direction.

    Attributes:
        features: Units in each layer and direction.
        num_layers: Layers in the stack.
        flat: Whether to store one opaque vector in place of a tree.
        kernel_init: Draws each gate's `[in, features]` input matrix.
        recurrent_kernel_init: Draws each gate's recurrent matrix.
        bias_init: Draws the input biases.
        carry_init: Draws the default carry. `None` gives zeros.
        dtype: The type to compute in. `None` promotes the inputs with the parameters.
        param_dtype: The type of the parameters. The default carry has it too, or float32 if wider.
        layer_norm: Whether the cells are layer-normalized, as in `research.rnn`.
        zoneout: As in `research.rnn`.
        input_dropout: As in `research.rnn`.
        recurrent_dropout: As in `research.rnn`.
        learn_initial_carry: Whether a parameter is the default carry and what a reset restores.
        time_major: Default for a call: time is the first axis.
        return_carry: Default for a call: return `(carry, outputs)`.
        keep_order: Default for a call: with `reverse`, keep the outputs in input order.
        deterministic: Default for a call: turn dropout and zoneout off.
        rng_collection: The stream that dropout and zoneout draw on.
        checkpoint_every: As in `jax_rnn.rnn`.
        product_dtype: As in `jax_rnn.rnn`.
        implementation: As in `jax_rnn.rnn`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn.linen
        >>> layer, x = jax_rnn.linen.LSTM(8, num_layers=2, residual=True), jnp.ones((2, 5, 3))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> layer.apply(variables, x, seq_lengths=[5, 2]).shape
        (2, 5, 8)
    """


class GRU(_GRUOptions, _Stack):
    """A fused stack of GRU layers, with the attributes of `LSTM` and the keywords of `GRUSpec`."""


class Elman(_ElmanOptions, _Stack):
    """A fused stack of Elman layers, with the attributes of `LSTM` and those of `ElmanSpec`."""


class LSTMCell(_LSTMOptions, _Cell):
    """An LSTM cell for `nn.RNN` and `nn.Bidirectional`. Its carry is `(c, h)`.

    It stores the parameters of a one-layer `LSTM`, and has its attributes apart from those that
    concern layers, direction, time and dropout.
    """


class GRUCell(_GRUOptions, _Cell):
    """A GRU cell for `nn.RNN` and `nn.Bidirectional`: one step of a one-layer `GRU`."""


class ElmanCell(_ElmanOptions, _Cell):
    """An Elman cell for `nn.RNN` and `nn.Bidirectional`: one step of a one-layer `Elman`."""
