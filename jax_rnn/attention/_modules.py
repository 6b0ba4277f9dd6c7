"""What the Linen and NNX attention modules do once they hold their parameters. It needs no Flax."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_rnn._checks import as_float_array, as_float_dtype
from jax_rnn.attention._attend import attend
from jax_rnn.attention._memory import prepare
from jax_rnn.attention._params import AttentionParams, AttentionWrapperParams
from jax_rnn.attention._spec import AttentionWrapper, pack
from jax_rnn.attention._state import AttentionWrapperState
from jax_rnn.attention._wrap import check_cell, wrap


def stored_fields(params: AttentionParams) -> dict[str, Array]:
    """The fields that a module stores: those that are not None."""
    return {name: array for name, array in params._asdict().items() if array is not None}


def kernel_name(index: int) -> str:
    """The name under which a wrapper stores a mechanism's attention layer."""
    return f"attention_kernel_{index}"


def as_list(mechanisms: Any) -> list[Any]:
    """A wrapper's modules, whether it was given one or a sequence."""
    return list(mechanisms) if isinstance(mechanisms, Sequence) else [mechanisms]


def wrapper_spec(cell: Any, mechanisms: Any, module_type: type, **options: Any) -> AttentionWrapper:
    """The spec of a wrapper around a cell and modules of `module_type`."""
    check_cell(cell)
    for module in as_list(mechanisms):
        if not isinstance(module, module_type):
            raise TypeError(
                "`mechanisms` must be a BahdanauAttention or LuongAttention module from the "
                f"wrapper's own package, or a sequence of them, but got {type(module).__name__}."
            )
    specs = [module.spec for module in as_list(mechanisms)]
    return AttentionWrapper(specs if isinstance(mechanisms, Sequence) else specs[0], **options)


def wrapper_params(wrapper: Any, kernels: Sequence[Array | None]) -> AttentionWrapperParams:
    """Joins the parameters of a wrapper's modules with its own attention layers."""
    weights = [module.to_params()[1] for module in as_list(wrapper.mechanisms)]
    return AttentionWrapperParams(pack(wrapper.spec, weights), pack(wrapper.spec, kernels))


def run_prepare(module: Any, values: Any, **padding: Any) -> Any:
    """Calls `prepare` for a mechanism or a wrapper, in its type."""
    spec, params = module.to_params()
    return prepare(spec, *_cast(module, "values", (params, values)), **padding)


def run_attend(
    module: Any, memory: Any, query: Any, previous: Any, key: Any
) -> tuple[Array, Array]:
    """Calls `attend` for a mechanism, in its type."""
    spec, params = module.to_params()
    params, query = _cast(module, "query", (params, query))
    return attend(spec, params, memory, query, previous, key=key)


def run_wrapped(
    module: Any, state: AttentionWrapperState, x: Any, memory: Any, key: Any
) -> tuple[AttentionWrapperState, Array]:
    """Runs one step of a wrapper, in its type."""

    def cell(cell_state: Any, inputs: Any) -> tuple[Any, Array]:
        cell_state, query = module.cell(cell_state, inputs)
        return cell_state, _cast(module, "cell's output", query)

    spec, params = module.to_params()
    return wrap(spec, _cast(module, "params", params), memory, cell, key=key)(state, x)


def _cast(module: Any, name: str, arrays: Any) -> Any:
    """Casts to the module's `dtype`, or else to the widest one that its mechanisms ask for."""
    asking = [module] if module.dtype is not None else as_list(getattr(module, "mechanisms", ()))
    dtypes = [as_float_dtype("dtype", each.dtype) for each in asking if each.dtype is not None]
    if not dtypes:
        return arrays
    dtype = jnp.result_type(*dtypes)
    return jax.tree.map(lambda leaf: jnp.asarray(as_float_array(name, leaf), dtype), arrays)
