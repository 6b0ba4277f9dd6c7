"""Attention mechanisms and the attention wrapper as NNX modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_rnn import attention
from jax_rnn._base.types import Activation, ArrayOrList, PyTree, StepFn
from jax_rnn._checks.arrays import as_float_dtype
from jax_rnn._params import Initializer
from jax_rnn.attention import AttentionWrapperState, Memory, _modules
from jax_rnn.attention._memory import Memories, Padding, Values
from jax_rnn.attention._params import GLOROT_UNIFORM, MechanismParams, params_type
from jax_rnn.attention._spec import Alignment, Mechanism
from jax_rnn.nnx._boxes import BOXING, Metadata, with_metadata


def _params_key(rngs: nnx.Rngs) -> Array:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"`rngs` must be such as nnx.Rngs(0), but got {type(rngs).__name__}.")
    return rngs.params()


class _Mechanism(nnx.Module):
    def __init__(
        self,
        spec: Mechanism,
        kernel_init: Initializer,
        score_bias_init: float,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.spec, self.dtype = spec, dtype
        self.param_dtype = as_float_dtype("param_dtype", param_dtype)
        options = param_dtype, kernel_init, score_bias_init, BOXING
        for name, array in _modules.draw_mechanism(_params_key(rngs), spec, *options).items():
            setattr(self, name, nnx.Param(array))

    def to_params(self) -> tuple[Mechanism, MechanismParams]:
        """Returns `(spec, params)` for the functions of `jax_rnn.attention`."""
        kind = params_type(self.spec)
        return self.spec, kind._make(_read(self, field) for field in kind._fields)

    def prepare(
        self,
        values: ArrayLike,
        *,
        seq_lengths: ArrayOrList | None = None,
        mask: ArrayOrList | None = None,
    ) -> Memory:
        """Returns the memory for `values`, as `jax_rnn.attention.prepare` does."""
        return _modules.run_prepare(self, values, seq_lengths=seq_lengths, mask=mask)

    def __call__(
        self,
        memory: Memory,
        query: ArrayLike,
        previous: ArrayLike | None = None,
        *,
        coverage: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[Array, Array]:
        """Returns `(alignments, context)`, as `jax_rnn.attention.attend` does."""
        return _modules.run_attend(self, memory, query, previous, coverage, key)


def _read(module: nnx.Module, name: str) -> Array | None:
    return getattr(module, name)[...] if hasattr(module, name) else None


class BahdanauAttention(_Mechanism):
    """Additive attention, with the arguments of `jax_rnn.attention.Bahdanau`.

    It also takes `kernel_init` and `score_bias_init`, as in `jax_rnn.attention.init`, and Flax's
    `kernel_metadata`, `dtype` and `param_dtype`. The parameters are named as in `AttentionParams`.
    """

    def __init__(
        self,
        query_size: int,
        memory_size: int,
        num_units: int,
        *,
        normalize: bool = False,
        alignment: Alignment = "softmax",
        kernel_init: Initializer = GLOROT_UNIFORM,
        kernel_metadata: Metadata | None = None,
        score_bias_init: float = 0.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        spec = attention.Bahdanau(
            query_size, memory_size, num_units, normalize=normalize, alignment=alignment
        )
        kernel_init = with_metadata(kernel_init, kernel_metadata, "kernel")
        super().__init__(spec, kernel_init, score_bias_init, dtype, param_dtype, rngs)


class LuongAttention(_Mechanism):
    """Multiplicative attention, with the arguments of `jax_rnn.attention.Luong`.

    It also takes the further keywords of `BahdanauAttention`.
    """

    def __init__(
        self,
        query_size: int,
        memory_size: int,
        *,
        scale: bool = False,
        alignment: Alignment = "softmax",
        kernel_init: Initializer = GLOROT_UNIFORM,
        kernel_metadata: Metadata | None = None,
        score_bias_init: float = 0.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        spec = attention.Luong(query_size, memory_size, scale=scale, alignment=alignment)
        kernel_init = with_metadata(kernel_init, kernel_metadata, "kernel")
        super().__init__(spec, kernel_init, score_bias_init, dtype, param_dtype, rngs)


class LocationSensitiveAttention(_Mechanism):
    """Attention that sees its past, with the arguments of `jax_rnn.attention.LocationSensitive`.

    It also takes the further keywords of `BahdanauAttention`. The parameters have the names of
    `LocationSensitiveParams`.
    """

    def __init__(
        self,
        query_size: int,
        memory_size: int,
        num_units: int,
        *,
        filters: int = 32,
        kernel_size: int = 31,
        alignment: Alignment = "softmax",
        kernel_init: Initializer = GLOROT_UNIFORM,
        kernel_metadata: Metadata | None = None,
        score_bias_init: float = 0.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = query_size, memory_size, num_units
        spec = attention.LocationSensitive(
            *sizes, filters=filters, kernel_size=kernel_size, alignment=alignment
        )
        kernel_init = with_metadata(kernel_init, kernel_metadata, "kernel")
        super().__init__(spec, kernel_init, score_bias_init, dtype, param_dtype, rngs)


class AttentionWrapper(nnx.Module):
    """Makes a cell attend, as `jax_rnn.attention.wrap` does.

    It takes the keywords of `jax_rnn.attention.AttentionWrapper`, and these.

    Args:
        cell: A module or function `(cell_state, input) -> (cell_state, query)`. Its input has the
            features of `x`, then those of the attention.
        mechanisms: One of this package's attention modules, or a sequence of them.
        kernel_init: Draws the attention layers.
        kernel_metadata: Their metadata, as in `nnx.Linear`.
        dtype: The type of the attention. By default the mechanisms', if they have one.
        param_dtype: The type of the attention layers' parameters.
        rngs: Gives a `params` key.
    """

    def __init__(
        self,
        cell: StepFn,
        mechanisms: _Mechanism | Sequence[_Mechanism],
        *,
        attention_layer_size: int | Sequence[int | None] | None = None,
        output_attention: bool = True,
        history_length: int = 0,
        activation_fn: Activation | None = None,
        cell_input_fn: Callable[[PyTree, Array], PyTree] | None = None,
        kernel_init: Initializer = GLOROT_UNIFORM,
        kernel_metadata: Metadata | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.spec = _modules.wrapper_spec(
            cell,
            mechanisms,
            _Mechanism,
            attention_layer_size=attention_layer_size,
            output_attention=output_attention,
            history_length=history_length,
            activation_fn=activation_fn,
            cell_input_fn=cell_input_fn,
        )
        self.cell, self.dtype = cell, dtype
        self.mechanisms = nnx.data(mechanisms)
        self.param_dtype = as_float_dtype("param_dtype", param_dtype)
        options = param_dtype, with_metadata(kernel_init, kernel_metadata, "kernel"), BOXING
        for name, array in _modules.draw_wrapper(_params_key(rngs), self.spec, *options).items():
            setattr(self, name, nnx.Param(array))

    def to_params(self) -> tuple[attention.AttentionWrapper, attention.AttentionWrapperParams]:
        """Returns `(spec, params)` for the functions of `jax_rnn.attention`, without the cell."""
        count = len(_modules.as_list(self.mechanisms))
        kernels = [_read(self, _modules.kernel_name(index)) for index in range(count)]
        return self.spec, _modules.wrapper_params(self, kernels)

    def prepare(
        self, values: Values, *, seq_lengths: Padding = None, mask: Padding = None
    ) -> Memories:
        """Returns the memory for `values`, as `jax_rnn.attention.prepare` does."""
        return _modules.run_prepare(self, values, seq_lengths=seq_lengths, mask=mask)

    def zero_state(self, memory: Memories, cell_state: PyTree) -> AttentionWrapperState:
        """Returns the state before the first step, as `jax_rnn.attention.zero_state` does."""
        return attention.zero_state(self.spec, memory, cell_state)

    def __call__(
        self, state: AttentionWrapperState, x: PyTree, memory: Memories, *, key: Array | None = None
    ) -> tuple[AttentionWrapperState, Array]:
        """Runs one step, and returns `(state, y)`. `key` draws the noise of monotonic attention."""
        return _modules.run_wrapped(self, state, x, memory, key)
