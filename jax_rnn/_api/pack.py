"""`pack`, and the checks of calls on packed weights or with a `product_dtype`."""

import functools
from collections.abc import Sequence
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_rnn._base.rounding import MOST_INT8_DEPTH, Narrow
from jax_rnn._base.tracing import has_tracers
from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import is_float
from jax_rnn._checks.scalars import as_flag
from jax_rnn._spec import ElmanSpec, GatedSpec, GRUSpec, LSTMSpec, Spec, check_spec
from jax_rnn._weights.balance import column_balance
from jax_rnn._weights.flat import as_params
from jax_rnn._weights.packed import Layout, PackedCell, is_packed, pack_cell
from jax_rnn._weights.trees import cell_shapes, check_cell_count

Packed: TypeAlias = tuple[PackedCell, ...]

_KINDS = (LSTMSpec, GRUSpec, ElmanSpec)
_NARROW: dict[str | None, Narrow] = {"bfloat16": "bfloat16", "int8": "int8"}


def pack(
    spec: Spec,
    params: Sequence[PyTree] | jax.Array | np.ndarray,
    *,
    dtype: DTypeLike | None = None,
    balance: bool | None = None,
) -> tuple[PyTree, ...]:
    """Lays out a stack's parameters for inference, once, and optionally in lower precision.

    `rnn`, `step` and `explain` take the result in place of `params`. The CPU kernel then reads the
    weights where they lie, and other implementations unpack them in each call.

    Args:
        spec: An `LSTMSpec`, a `GRUSpec` or an `ElmanSpec`.
        params: Its parameters, as a tuple or as one vector.
        dtype: The type of the matrix products' factors: float32, bfloat16 or int8. None rounds
            nothing. Inputs, outputs, gates and the carry keep their types. For int8, each row of a
            matrix, and each `x` and `h`, is scaled so that its largest value is 127; one that is
            not finite gives NaN.
        balance: Whether int8 first evens out the features' units, by the sizes of the weights'
            columns. That lengthens one array of each cell. None does so unless the columns are
            known to be alike, so pass True or False where the shapes must not depend on the values.

    Returns:
        A pytree with one entry a cell. It cannot be differentiated, and it is not a storage format:
        save `params`, and pack them after loading.

    Raises:
        ValueError: For int8, if a matrix has over 131,072 columns, or is known not to be finite.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.LSTMSpec(input_size=3, hidden_size=8)
        >>> packed = jax_rnn.pack(spec, jax_rnn.init(jax.random.key(0), spec), dtype=jnp.int8)
        >>> carry, y = jax_rnn.step(spec, packed, None, jnp.ones(3))
        >>> y.shape, y.dtype.name
        ((8,), 'float32')
    """
    check_spec(spec)
    if not isinstance(spec, _KINDS):
        raise TypeError(
            "`pack` takes an LSTMSpec, a GRUSpec or an ElmanSpec, but `spec` is a "
            f"{type(spec).__name__}. For lower precision, call `rnn` with `product_dtype`."
        )
    name = _dtype_name("dtype", dtype, ("float32", "bfloat16", "int8"))
    cells = as_params(spec, params)
    with jax.numpy_dtype_promotion("standard"):
        param_dtype = jnp.result_type(*jax.tree.leaves(cells))
        name = name or jnp.promote_types(param_dtype, jnp.float32).name
    balance = None if balance is None else as_flag("balance", balance)
    if name == "int8":
        _check_int8(cells)
    is_balanced = name == "int8" and (_may_need_balance(cells) if balance is None else balance)
    return _pack(_layouts(spec, name, param_dtype.name, is_balanced), without_derivatives(cells))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _pack(layouts: tuple[Layout, ...], cells: PyTree) -> Packed:
    return tuple(map(pack_cell, layouts, cells))


def _layouts(
    spec: GatedSpec, product_dtype: str, param_dtype: str, is_balanced: bool
) -> tuple[Layout, ...]:
    kind = next(kind.__name__ for kind in _KINDS if isinstance(spec, kind))
    return tuple(
        Layout(kind, tuple(shapes.items()), product_dtype, param_dtype, is_balanced)
        for shapes in cell_shapes(spec)
    )


def _may_need_balance(cells: PyTree) -> bool:
    """Weights that need none keep the shapes that programs were exported for without one."""
    if has_tracers(cells):
        return True
    matrices = [m for cell in cells for m in (cell.w_ih, cell.w_hh, cell.w_hr) if m is not None]
    with jax.core.eval_context():
        return any((column_balance(matrix) != 1).any() for matrix in matrices)


def _check_int8(cells: PyTree) -> None:
    for path, matrix in jax.tree.leaves_with_path(cells):
        if not path[-1].name.startswith("w_"):
            continue
        name = f"params{jax.tree_util.keystr(path)}"
        if matrix.shape[1] > MOST_INT8_DEPTH:
            raise ValueError(
                f"`{name}` has {matrix.shape[1]} columns, but sums of int8 products are exact only "
                f"up to {MOST_INT8_DEPTH}. Pack with bfloat16."
            )
        with jax.ensure_compile_time_eval():
            if not has_tracers(matrix) and not jnp.isfinite(matrix).all():
                raise ValueError(f"`{name}` is not finite, so it has no scale in int8.")


def _dtype_name(name: str, dtype: DTypeLike | None, allowed: tuple[str, ...]) -> str | None:
    if dtype is None:
        return None
    try:
        canonical = jnp.dtype(dtype).name
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be None or a dtype, but got {dtype!r}.") from None
    if canonical not in allowed:
        advice = " For int8, pack the weights with `pack`." if canonical == "int8" else ""
        raise ValueError(
            f"`{name}` must be None, {', '.join(allowed[:-1])} or {allowed[-1]}, but got "
            f"{canonical}.{advice}"
        )
    return canonical


def check_packed(spec: Spec, params: object) -> Packed:
    """Returns what `pack` made as a tuple, or raises if it was not made for `spec`."""
    advice = "Use the spec that these weights were packed for."
    if not isinstance(spec, _KINDS):
        raise TypeError(f"`params` are packed, but `spec` is a {type(spec).__name__}. {advice}")
    entries = check_cell_count("params", params, spec, "pack")
    cells = tuple(cell for cell in entries if isinstance(cell, PackedCell))
    if len(cells) < len(entries) or len({cell.layout[2:] for cell in cells}) > 1:
        raise TypeError("`params` mixes cells that were not packed alike. Pack the whole stack.")
    for index, needed in enumerate(_layouts(spec, *cells[0].layout[2:])):
        cell, name = cells[index], f"params[{index}]"
        if cell.layout != needed:
            raise ValueError(
                f"`{name}` was packed for {cell.layout.cell} with shapes "
                f"{dict(cell.layout.shapes)}, but the spec is {needed.cell} with shapes "
                f"{dict(needed.shapes)}. {advice}"
            )
        floats = sum(needed.vector_sizes())
        wide = jnp.promote_types(needed.param_dtype, jnp.float32)
        _check_leaf(
            f"{name}.matrices", cell.matrices, sum(needed.matrix_sizes()), needed.stored_dtype
        )
        if floats or cell.vectors is not None:
            _check_leaf(f"{name}.vectors", cell.vectors, floats, wide)
    return cells


def _check_leaf(name: str, leaf: object, size: int, dtype: np.dtype) -> None:
    came = (leaf.shape, leaf.dtype.name) if isinstance(leaf, jax.Array | np.ndarray) else leaf
    if came != ((size,), dtype.name):
        raise ValueError(
            f"`{name}` is {came!r}, but `pack` made it {((size,), dtype.name)}. Pass packed "
            "weights unchanged, and use `jax.vmap` for several sets."
        )


def check_product_dtype(product_dtype: DTypeLike | None, params: PyTree = ()) -> Narrow | None:
    """The type that a call's factors are rounded to, given its checked `params`."""
    name = _dtype_name("product_dtype", product_dtype, ("float32", "bfloat16"))
    if is_packed(params):
        packed_for = params[0].layout.product_dtype
        if name not in (None, packed_for):
            raise ValueError(
                f"`product_dtype` is {name}, but `params` were packed for {packed_for} products. "
                "Leave `product_dtype` out."
            )
        name = packed_for
    return _NARROW.get(name)


@jax.custom_jvp
def _for_inference(array: jax.Array) -> jax.Array:
    return array


@_for_inference.defjvp
def _refuse_derivatives(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise TypeError(
        "Packed weights are for inference: neither `pack` nor a call on its result can be "
        "differentiated. Use the unpacked parameters, with `product_dtype` for lower precision, or "
        "put `jax.lax.stop_gradient` on the arguments."
    )


def without_derivatives(tree: PyTree) -> PyTree:
    """The same tree, but differentiating through it is an error."""
    # Each leaf has its own guard, so that the compiler still sees which depend on the carry.
    return jax.tree.map(lambda a: _for_inference(a) if has_tracers(a) and is_float(a) else a, tree)
