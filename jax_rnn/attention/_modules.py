"""What the Linen and NNX attention modules do once they hold their parameters. It needs no Flax."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_rnn._base.types import PyTree, StepFn
from jax_rnn._checks.arrays import as_float_array, as_float_dtype
from jax_rnn._flax.boxes import Boxing, draw_kernels
from jax_rnn._params import Initializer
from jax_rnn.attention._attend import attend
from jax_rnn.attention._memory import Memories, Memory, Padding, Values, prepare
from jax_rnn.attention._params import AttentionWrapperParams, draw_attention_kernels, init
from jax_rnn.attention._spec import AttentionWrapper, Mechanism, pack
from jax_rnn.attention._state import AttentionWrapperState
from jax_rnn.attention._wrap import check_cell, wrap


class Module(Protocol):
    """A mechanism or a wrapper, of either package."""

    @property
    def dtype(self) -> DTypeLike | None: ...
    def to_params(self) -> tuple[PyTree, PyTree]: ...


class WrapperModule(Module, Protocol):
    """A wrapper of either package."""

    @property
    def spec(self) -> AttentionWrapper: ...
    @property
    def cell(self) -> StepFn: ...
    @property
    def mechanisms(self) -> Module | Sequence[Module]: ...


def draw_mechanism(
    key: Array,
    spec: Mechanism,
    dtype: DTypeLike,
    kernel_init: Initializer,
    score_bias_init: float,
    boxing: Boxing,
) -> dict[str, PyTree]:
    """What a mechanism stores: the fields that are not None, with the initializer's metadata."""

    def draw(bare: Initializer) -> dict[str, Array]:
        params = init(key, spec, dtype=dtype, kernel_init=bare, score_bias_init=score_bias_init)
        return {name: array for name, array in params._asdict().items() if array is not None}

    return draw_kernels(draw, kernel_init, boxing, constants=("bias", "gain", "score_bias"))


def draw_wrapper(
    key: Array, spec: AttentionWrapper, dtype: DTypeLike, kernel_init: Initializer, boxing: Boxing
) -> dict[str, PyTree]:
    """What a wrapper itself stores: its attention layers, with the initializer's metadata."""

    def draw(bare: Initializer) -> dict[str, Array]:
        kernels = enumerate(draw_attention_kernels(key, spec, dtype, bare))
        return {kernel_name(index): kernel for index, kernel in kernels if kernel is not None}

    return draw_kernels(draw, kernel_init, boxing)


def kernel_name(index: int) -> str:
    """The name under which a wrapper stores a mechanism's attention layer."""
    return f"attention_kernel_{index}"


def as_list(mechanisms: object) -> list[Any]:
    """A wrapper's modules, whether it was given one or a sequence."""
    return list(mechanisms) if isinstance(mechanisms, Sequence) else [mechanisms]


def wrapper_spec(
    cell: object, mechanisms: object, module_type: type, **options: Any
) -> AttentionWrapper:
    """The spec of a wrapper around a cell and modules of `module_type`."""
    check_cell(cell)
    for module in as_list(mechanisms):
        if not isinstance(module, module_type):
            raise TypeError(
                "`mechanisms` must be a BahdanauAttention, LuongAttention or "
                "LocationSensitiveAttention module from the wrapper's own package, or a sequence "
                f"of them, but got {type(module).__name__}."
            )
    specs = [module.spec for module in as_list(mechanisms)]
    return AttentionWrapper(specs if isinstance(mechanisms, Sequence) else specs[0], **options)


def wrapper_params(
    wrapper: WrapperModule, kernels: Sequence[Array | None]
) -> AttentionWrapperParams:
    """Joins the parameters of a wrapper's modules with its own attention layers."""
    weights = [module.to_params()[1] for module in as_list(wrapper.mechanisms)]
    return AttentionWrapperParams(pack(wrapper.spec, weights), pack(wrapper.spec, kernels))


def run_prepare(module: Module, values: Values, **padding: Padding) -> PyTree:
    """Calls `prepare` for a mechanism or a wrapper, in its type."""
    spec, params = module.to_params()
    params, values = _cast(module, "values", (params, values))
    return prepare(spec, params, values, **padding)


def run_attend(
    module: Module,
    memory: Memory,
    query: ArrayLike,
    previous: ArrayLike | None,
    coverage: ArrayLike | None,
    key: Array | None,
) -> tuple[Array, Array]:
    """Calls `attend` for a mechanism, in its type."""
    spec, params = module.to_params()
    params, query = _cast(module, "query", (params, query))
    return attend(spec, params, memory, query, previous, coverage=coverage, key=key)


def run_wrapped(
    module: WrapperModule,
    state: AttentionWrapperState,
    x: PyTree,
    memory: Memories,
    key: Array | None,
) -> tuple[AttentionWrapperState, Array]:
    """Runs one step of a wrapper, in its type."""

    def cell(cell_state: PyTree, inputs: PyTree) -> tuple[PyTree, Array]:
        cell_state, query = module.cell(cell_state, inputs)
        return cell_state, _cast(module, "cell's output", query)

    spec, params = module.to_params()
    return wrap(spec, _cast(module, "params", params), memory, cell, key=key)(state, x)


def _cast(module: Module, name: str, arrays: PyTree) -> PyTree:
    """Casts to the module's `dtype`, or else to the widest one that its mechanisms ask for."""
    asking = [module] if module.dtype is not None else as_list(getattr(module, "mechanisms", ()))
    dtypes = [as_float_dtype("dtype", each.dtype) for each in asking if each.dtype is not None]
    if not dtypes:
        return arrays
    dtype = jnp.result_type(*dtypes)
    return jax.tree.map(lambda leaf: jnp.asarray(as_float_array(name, leaf), dtype), arrays)
