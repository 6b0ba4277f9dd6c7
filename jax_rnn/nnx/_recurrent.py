"""Recurrent stacks and cells as NNX modules."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jax_rnn import _flax_common as common
from jax_rnn._checks import as_float_array, as_key
from jax_rnn._flat import as_params, from_flat, to_flat
from jax_rnn._flax_common import Carry
from jax_rnn._params import Initializer, Params
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec, as_flag, as_size

Keys = nnx.Rngs | nnx.RngStream | jax.Array


def _draw_key(rngs: Keys, stream: str) -> jax.Array:
    if isinstance(rngs, nnx.Rngs):
        return rngs[stream]()
    return rngs() if isinstance(rngs, nnx.RngStream) else as_key("rngs", rngs)


class _Weights(nnx.Module):
    """Holds a spec and its parameters, as a tree or as one vector."""

    _spec_type: ClassVar[Any]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        flat: bool = False,
        kernel_init: Initializer = common.LECUN_NORMAL,
        recurrent_kernel_init: Initializer = common.ORTHOGONAL,
        bias_init: Initializer = initializers.zeros,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: str | None = None,
        rngs: nnx.Rngs,
        **spec_options: Any,
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(
                f"{type(self).__name__}: `rngs` must be an nnx.Rngs, got {type(rngs).__name__}. "
                "Pass rngs=nnx.Rngs(0)."
            )
        sizes = as_size("in_features", in_features), as_size("hidden_features", hidden_features)
        self.spec: Spec = self._spec_type(*sizes, **spec_options)
        self.in_features = self.spec.input_size
        self.hidden_features = self.spec.hidden_size
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.implementation = implementation
        params = common.draw_params(
            rngs.params(),
            self.spec,
            param_dtype,
            kernel_init=kernel_init,
            recurrent_kernel_init=recurrent_kernel_init,
            bias_init=bias_init,
        )
        self._store(params, as_flag("flat", flat))

    def _store(self, params: Params, flat: bool) -> None:
        if flat:
            self.flat = nnx.Param(to_flat(self.spec, params))
        else:
            self.cells = nnx.data(jax.tree.map(nnx.Param, common.to_named(params)))

    def _params(self) -> Params | jax.Array:
        if hasattr(self, "flat"):
            return self.flat[...]
        return common.from_named(
            {
                index: {name: param[...] for name, param in cell.items()}
                for index, cell in self.cells.items()
            }
        )

    def _carry(
        self, input_shape: tuple[int, ...], rngs: Keys | None, carry_init: Initializer | None
    ) -> Carry:
        key = None
        if carry_init is not None:
            if rngs is None:
                raise ValueError("initialize_carry: `carry_init` needs `rngs` to draw from.")
            key = _draw_key(rngs, "carry")
        return common.new_carry(self.spec, input_shape, self.param_dtype, carry_init, key)

    def to_params(self) -> tuple[Spec, Params]:
        """Returns `(spec, params)` for `jax_rnn.rnn` and the exporters, with `params` a tree."""
        return self.spec, as_params(self.spec, self._params())


class _Stack(_Weights):
    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        *,
        time_major: bool = False,
        return_carry: bool = False,
        keep_order: bool = False,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        checkpoint_every: int | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        """Draws the parameters.

        Args:
            in_features: Features of one input step.
            hidden_features: Units in each layer and direction.
            num_layers: Layers in the stack.
            time_major: Default for a call: time is the first axis.
            return_carry: Default for a call: return `(carry, outputs)`.
            keep_order: Default for a call: with `reverse`, keep the outputs in input order.
            deterministic: Turns dropout off. `eval()` and `train()` set it.
            rng_collection: The stream of `rngs` that dropout draws on.
            checkpoint_every: As in `jax_rnn.rnn`.
            rngs: Gives a `params` key, and the dropout stream if `dropout` is positive.
            **options: Any option of the spec (`bidirectional`, `reverse`, `bias`, `dropout` and
                those of the cell type); `kernel_init`, `recurrent_kernel_init` and `bias_init`, as
                in `jax_rnn.init`; `dtype`, the type to compute in, and `param_dtype`;
                `implementation`, as in `jax_rnn.rnn`; and `flat=True` to store one vector.
        """
        super().__init__(in_features, hidden_features, num_layers=num_layers, rngs=rngs, **options)
        self.time_major = time_major
        self.return_carry = return_carry
        self.keep_order = keep_order
        self.deterministic = deterministic
        self.rng_collection = common.as_stream_name(rng_collection)
        self.checkpoint_every = checkpoint_every
        self.rngs = nnx.data(rngs[rng_collection].fork() if self.spec.dropout else None)

    @classmethod
    def from_params(
        cls, spec: Spec, params: Params | jax.Array, *, rngs: nnx.Rngs, **options: Any
    ) -> Self:
        """Builds a module that computes what `jax_rnn.rnn(spec, params, ...)` does.

        Args:
            spec: A spec of this module's cell type, such as `jax_rnn.convert` returns.
            params: Its parameters, as a tree or a flat vector.
            rngs: Gives the dropout stream.
            **options: Further constructor options, such as `flat` or `return_carry`.
        """
        defaults, vector = common.import_params(cls, spec, params)
        defaults.update(kernel_init=initializers.zeros, recurrent_kernel_init=initializers.zeros)
        module = cls(spec.input_size, spec.hidden_size, rngs=rngs, **(defaults | options))
        module._store(from_flat(spec, vector.astype(module.param_dtype)), hasattr(module, "flat"))
        return module

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Carry | None = None,
        seq_lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        deterministic: bool | None = None,
        rngs: Keys | None = None,
    ) -> Any:
        """Runs the stack over sequences. Options that are `None` come from the constructor.

        Args:
            inputs: `[*batch, time, features]`, or time first with `time_major`.
            initial_carry: One entry for each layer and direction. Defaults to zeros.
            seq_lengths: Real steps in each row. Later steps are skipped, and their outputs are 0.
            mask: `[*batch, time]`, false at steps to skip.
            resets: `[*batch, time]`, true where a new sequence starts.
            return_carry: Whether to return the final carry too.
            time_major: Whether time is the first axis of `inputs`, `mask` and `resets`.
            reverse: Whether to run from each row's last real step to its first.
            keep_order: With `reverse`, whether outputs are in input order or in the order run.
            deterministic: Whether to turn dropout off.
            rngs: Streams, a stream or a key for dropout, in place of the module's own.

        Returns:
            The last layer's outputs, or `(carry, outputs)` with `return_carry`.
        """
        return common.run_sequence(
            self,
            self.spec,
            self._params(),
            inputs,
            initial_carry,
            seq_lengths=seq_lengths,
            mask=mask,
            resets=resets,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
            dropout_key=self._dropout_key(deterministic, rngs),
        )

    def step(
        self,
        carry: Carry,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: Keys | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Advances every layer by one step, as `jax_rnn.step` does, and returns `(carry, y)`."""
        key = self._dropout_key(deterministic, rngs)
        return common.run_step(
            self, self.spec, self._params(), carry, x, mask=mask, reset=reset, dropout_key=key
        )

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: Keys | None = None,
        carry_init: Initializer | None = None,
    ) -> Carry:
        """Returns a carry in `param_dtype`, with one entry for each layer and direction.

        Args:
            input_shape: Shape of one step's input, `(*batch, features)`.
            rngs: Gives the `carry` key that `carry_init` needs.
            carry_init: Draws each array. Defaults to zeros.
        """
        return self._carry(input_shape, rngs, carry_init)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout.

        Args:
            deterministic: Whether to turn dropout off.
        """
        self.deterministic = common.override(deterministic, self.deterministic)

    def _dropout_key(self, deterministic: bool | None, rngs: Keys | None) -> jax.Array | None:
        deterministic = common.override(deterministic, self.deterministic)
        if not self.spec.dropout or as_flag("deterministic", deterministic):
            return None
        return _draw_key(common.override(rngs, self.rngs), self.rng_collection)


class _Cell(_Weights, nnx.RNNCellBase):
    def __init__(
        self, in_features: int, hidden_features: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        """Draws the parameters, which are stored as those of a one-layer stack.

        Args:
            in_features: Features of one input step.
            hidden_features: Units in the cell.
            rngs: Gives a `params` key.
            **options: `bias` and the spec's options for this cell type; `kernel_init`,
                `recurrent_kernel_init` and `bias_init`; `dtype` and `param_dtype`;
                `implementation`; and `flat=True` to store one vector.
        """
        for name in ("num_layers", "bidirectional", "reverse", "dropout"):
            if name in options:
                cell = type(self).__name__
                raise TypeError(
                    f"{cell}: `{name}` is an option of a stack, and a cell is one step of one "
                    f"layer. Use jax_rnn.nnx.{cell.removesuffix('Cell')}."
                )
        super().__init__(in_features, hidden_features, rngs=rngs, **options)

    def __call__(
        self,
        carry: Carry,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Runs one step on `inputs`, `[*batch, features]`, and returns `(carry, y)`.

        Rows where `mask` is false keep their carry; rows where `reset` is true start from zeros.
        """
        inputs = as_float_array("inputs", inputs)
        (carry,), y = common.run_step(
            self, self.spec, self._params(), (carry,), inputs, mask=mask, reset=reset
        )
        return carry, y

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: Keys | None = None,
        carry_init: Initializer | None = None,
    ) -> Carry:
        """Returns the carry for inputs of `input_shape`: zeros, or drawn by `carry_init`."""
        return self._carry(input_shape, rngs, carry_init)[0]

    @property
    def num_feature_axes(self) -> int:
        """The number of trailing axes of the input that are features."""
        return 1


class LSTM(_Stack):
    """A fused stack of LSTM layers, with the options of `LSTMSpec`. Carries are `(c, h)`."""

    _spec_type = LSTMSpec


class GRU(_Stack):
    """A fused stack of GRU layers, with the options of `GRUSpec`."""

    _spec_type = GRUSpec


class Elman(_Stack):
    """A fused stack of Elman layers, with the options of `ElmanSpec`."""

    _spec_type = ElmanSpec


class LSTMCell(_Cell):
    """An LSTM cell for `nnx.RNN` and `nnx.Bidirectional`. Its carry is `(c, h)`."""

    _spec_type = LSTMSpec


class GRUCell(_Cell):
    """A GRU cell for `nnx.RNN` and `nnx.Bidirectional`. Its carry is `h`."""

    _spec_type = GRUSpec


class ElmanCell(_Cell):
    """An Elman cell for `nnx.RNN` and `nnx.Bidirectional`. Its carry is `h`."""

    _spec_type = ElmanSpec
