"""Attention mechanisms and the attention wrapper as Linen modules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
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
from jax_rnn.linen._boxes import BOXING


def _declare(module: nn.Module, draw: Callable[[Array], dict[str, PyTree]]) -> dict[str, Array]:
    """Declares each array that `draw` makes as a parameter of its own."""
    names = jax.eval_shape(lambda: draw(jax.random.key(0)))
    return {name: module.param(name, lambda key, name=name: draw(key)[name]) for name in names}


class _Mechanism(nn.Module):
    query_size: int
    memory_size: int
    _: dataclasses.KW_ONLY
    alignment: Alignment = "softmax"
    kernel_init: Initializer = GLOROT_UNIFORM
    score_bias_init: float = 0.0
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @property
    def spec(self) -> Mechanism:
        """The spec for the functions of `jax_rnn.attention`."""
        raise NotImplementedError

    def setup(self) -> None:
        draw = functools.partial(
            _modules.draw_mechanism,
            spec=self.spec,
            dtype=as_float_dtype("param_dtype", self.param_dtype),
            kernel_init=self.kernel_init,
            score_bias_init=self.score_bias_init,
            boxing=BOXING,
        )
        self._arrays = _declare(self, draw)

    def to_params(self) -> tuple[Mechanism, MechanismParams]:
        """Returns `(spec, params)` of a bound module, for the functions of `jax_rnn.attention`."""
        return self.spec, params_type(self.spec)(**self._arrays)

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


class BahdanauAttention(_Mechanism):
    """Additive attention, with the arguments of `jax_rnn.attention.Bahdanau`.

    It also takes `kernel_init` and `score_bias_init`, as in `jax_rnn.attention.init`, and Flax's
    `dtype` and `param_dtype`. The parameters have the names of `AttentionParams`.
    """

    num_units: int
    _: dataclasses.KW_ONLY
    normalize: bool = False

    @property
    def spec(self) -> Mechanism:
        """The spec for the functions of `jax_rnn.attention`."""
        sizes = self.query_size, self.memory_size, self.num_units
        return attention.Bahdanau(*sizes, normalize=self.normalize, alignment=self.alignment)


class LuongAttention(_Mechanism):
    """Multiplicative attention, with the arguments of `jax_rnn.attention.Luong`.

    It also takes the further keywords of `BahdanauAttention`.
    """

    _: dataclasses.KW_ONLY
    scale: bool = False

    @property
    def spec(self) -> Mechanism:
        """The spec for the functions of `jax_rnn.attention`."""
        sizes = self.query_size, self.memory_size
        return attention.Luong(*sizes, scale=self.scale, alignment=self.alignment)


class LocationSensitiveAttention(_Mechanism):
    """Attention that sees its past, with the arguments of `jax_rnn.attention.LocationSensitive`.

    It also takes the further keywords of `BahdanauAttention`. The parameters have the names of
    `LocationSensitiveParams`.
    """

    num_units: int
    _: dataclasses.KW_ONLY
    filters: int = 32
    kernel_size: int = 31

    @property
    def spec(self) -> Mechanism:
        """The spec for the functions of `jax_rnn.attention`."""
        sizes = self.query_size, self.memory_size, self.num_units
        return attention.LocationSensitive(
            *sizes, filters=self.filters, kernel_size=self.kernel_size, alignment=self.alignment
        )


class AttentionWrapper(nn.Module):
    """Makes a cell attend, as `jax_rnn.attention.wrap` does.

    It takes the keywords of `jax_rnn.attention.AttentionWrapper`, and these.

    Attributes:
        cell: A module or function `(cell_state, input) -> (cell_state, query)`.
        mechanisms: One of this package's attention modules, or a sequence of them.
        kernel_init: Draws the attention layers.
        dtype: The type of the attention. By default the mechanisms', if they have one.
        param_dtype: The type of the attention layers' parameters.
    """

    cell: StepFn
    mechanisms: _Mechanism | Sequence[_Mechanism]
    _: dataclasses.KW_ONLY
    attention_layer_size: int | Sequence[int | None] | None = None
    output_attention: bool = True
    history_length: int = 0
    activation_fn: Activation | None = None
    cell_input_fn: Callable[[PyTree, Array], PyTree] | None = None
    kernel_init: Initializer = GLOROT_UNIFORM
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @property
    def spec(self) -> attention.AttentionWrapper:
        """The spec for the functions of `jax_rnn.attention`."""
        return _modules.wrapper_spec(
            self.cell,
            self.mechanisms,
            _Mechanism,
            attention_layer_size=self.attention_layer_size,
            output_attention=self.output_attention,
            history_length=self.history_length,
            activation_fn=self.activation_fn,
            cell_input_fn=self.cell_input_fn,
        )

    def setup(self) -> None:
        spec, dtype = self.spec, as_float_dtype("param_dtype", self.param_dtype)
        self._arrays = _declare(
            self, lambda key: _modules.draw_wrapper(key, spec, dtype, self.kernel_init, BOXING)
        )

    def to_params(self) -> tuple[attention.AttentionWrapper, attention.AttentionWrapperParams]:
        """Returns `(spec, params)` of a bound module, without the cell."""
        count = len(_modules.as_list(self.mechanisms))
        kernels = [self._arrays.get(_modules.kernel_name(index)) for index in range(count)]
        return self.spec, _modules.wrapper_params(self, kernels)

    def prepare(
        self, values: Values, *, seq_lengths: Padding = None, mask: Padding = None
    ) -> Memories:
        """Returns the memory for `values`, as `jax_rnn.attention.prepare` does."""
        return _modules.run_prepare(self, values, seq_lengths=seq_lengths, mask=mask)

    @nn.nowrap
    def zero_state(self, memory: Memories, cell_state: PyTree) -> AttentionWrapperState:
        """Returns the state before the first step. The module need not be bound."""
        return attention.zero_state(self.spec, memory, cell_state)

    def __call__(
        self, state: AttentionWrapperState, x: PyTree, memory: Memories, *, key: Array | None = None
    ) -> tuple[AttentionWrapperState, Array]:
        """Runs one step, and returns `(state, y)`. `key` draws the noise of monotonic attention."""
        return _modules.run_wrapped(self, state, x, memory, key)
