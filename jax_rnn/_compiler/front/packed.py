"""Opens a call of `step` on packed weights without unpacking them."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jax_rnn._cells import cell_of
from jax_rnn._cells.linear import Matrix
from jax_rnn._compiler.ir.packed import PackedPlace
from jax_rnn._engine.call import Call
from jax_rnn._transforms import autodiff, groups
from jax_rnn._transforms.groups import Mapped
from jax_rnn._transforms.kernel import Operands
from jax_rnn._transforms.primitive import TreePrimitive
from jax_rnn._weights.packed import unpack_cell

PRODUCT = "jax_rnn_packed_product"


def _result_type(place: PackedPlace, v: Any, *_: Any) -> Any:
    return v.update(shape=(*v.shape[:-1], place.columns))


def _batch(place: PackedPlace, size: int, v: Mapped, *weights: Mapped) -> jax.Array:
    if not groups.is_mapped(weights):
        assert v.axis is not None
        return _product(place, jnp.moveaxis(v.value, v.axis, 0), *groups.values(weights))
    axes = [each.axis for each in (v, *weights)]
    return jax.vmap(place.times, axes)(*groups.values((v, *weights)))


_product = TreePrimitive(
    PRODUCT,
    types=_result_type,
    definition=PackedPlace.times,
    batch=_batch,
    lower=lambda *_: PackedPlace.times,
)


@dataclasses.dataclass(frozen=True, eq=False)
class _PackedMatrix(Matrix):
    place: PackedPlace
    matrices: jax.Array
    vectors: jax.Array

    def times(self, v: jax.Array) -> jax.Array:
        return _product(self.place, v, self.matrices, self.vectors)

    def __getitem__(self, rows: slice) -> NoReturn:
        raise TypeError("The kernel runs no cell that takes a part of its matrix.")


def opened(eqn: Any, *, keep_packed: bool) -> Any:
    """The jaxpr of a step on packed weights if they are to be kept, and else of a product."""
    types = [var.aval for var in eqn.invars]
    if eqn.primitive.name == PRODUCT and not keep_packed:
        return jax.make_jaxpr(_product.flat_definition(**eqn.params))(*types)
    call = autodiff.request_of(eqn)
    if not (keep_packed and isinstance(call, Call) and call.is_packed):
        return None
    (operands,) = jax.tree.unflatten(eqn.params["tree"], types)
    sets, _, steps, _ = operands.inputs.shape
    is_plain = operands.mask is None and operands.restarts is None and not call.spec._adds_input(0)
    if not is_plain or (sets, steps, len(operands.weights)) != (1, 1, 1):
        return None
    return jax.make_jaxpr(functools.partial(_step, call))(operands)


def _step(call: Call, operands: Operands) -> list[jax.Array]:
    first = functools.partial(jax.lax.squeeze, dimensions=[0])
    (cell,), (carry,), x = jax.tree.map(first, (operands.weights, operands.carry, operands.inputs))
    vectors = jnp.zeros(1, x.dtype) if cell.vectors is None else cell.vectors
    w_ih, w_hh = (
        _PackedMatrix(PackedPlace(cell.layout, field), cell.matrices, vectors)
        for field in ("w_ih", "w_hh")
    )
    params = unpack_cell(cell, x.dtype)._replace(w_ih=w_ih, w_hh=w_hh)  # type: ignore[arg-type]
    carry, y = cell_of(call.spec).step(params, carry, jax.lax.squeeze(x, [1]))
    results = *jax.tree.leaves(carry), jax.lax.expand_dims(y, [1])
    return [jax.lax.expand_dims(result, [0]) for result in results]
