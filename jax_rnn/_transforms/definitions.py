"""What the three primitives of `autodiff` compute, in terms of the scan, and their types."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_rnn._base.sharding import vary_like
from jax_rnn._transforms import groups
from jax_rnn._transforms.kernel import Kernel, Operands, PerOperand, Results


@dataclasses.dataclass(frozen=True)
class Static:
    """The primitives' parameter."""

    kernel: Kernel[Any]
    call: Any = dataclasses.field(repr=False)
    save: bool = False  # Run: whether it returns residuals.
    wanted: PerOperand | None = None  # Backward: for each leaf, whether its gradient is wanted.
    weight_sets: int | None = None  # Backward: how many weight gradients, if any are wanted.
    copied: bool = False  # Whether `vmap` has copied the residuals to other groups.
    hands_on: bool = False  # Whether the next backend stands in for the scan.

    def handed_on(self) -> "Static":
        """For a call that the kernel does not serve. A named implementation has no successor."""
        return dataclasses.replace(self, hands_on=self.call.implementation is None)


def leaves_by_field(operands: Any, is_leaf: Callable[[Any], bool] | None = None) -> PerOperand:
    """The leaves of the operands that have derivatives."""
    return PerOperand(*(jax.tree.leaves(getattr(operands, f), is_leaf) for f in PerOperand._fields))


def _only(parts: PerOperand, flags: PerOperand | None) -> PerOperand:
    assert flags is not None
    return PerOperand(
        *(
            [leaf if keep else None for leaf, keep in zip(part, kept, strict=True)]
            for part, kept in zip(parts, flags, strict=True)
        )
    )


def _scan(static: Static, operands: Operands, moving: PerOperand | None = None) -> Results:
    """The results, with those leaves replaced that `moving` holds."""
    replacements = {} if moving is None else moving._asdict()
    for field, new in replacements.items():
        old, structure = jax.tree.flatten(getattr(operands, field))
        leaves = [b if a is None else a for a, b in zip(new, old, strict=True)]
        operands = operands._replace(**{field: jax.tree.unflatten(structure, leaves)})
    joined = groups.joined(operands, groups.count(operands.weights))
    define = functools.partial(static.kernel.define, static.call, hand_on=static.hands_on)
    with jax.default_matmul_precision(static.call.precision):
        results = groups.for_each(define, joined)
    return groups.regroup(results, groups.count(operands.inputs))


def _with_sets(operands: Operands, sets: int | None) -> Operands:
    sets = max(sets or 1, groups.count(operands.weights))
    return operands._replace(weights=groups.repeat(operands.weights, sets))


def run(static: Static, operands: Operands) -> Any:
    """The results, and zeros for the residuals."""
    types = run_types(static, jax.tree.map(jax.typeof, operands))[1]
    residuals = vary_like(tuple(jnp.zeros(t.shape, t.dtype) for t in types), operands)
    return _scan(static, operands), residuals


def tangent(static: Static, operands: Operands, saved: Any, tangents: PerOperand) -> Results:
    """The change of the results."""
    scan, moving, tangents = _at_tangents(static, operands, tangents)
    return _typed_as_results(*jax.jvp(scan, [moving], [tangents]))


def linearized(static: Static, operands: Operands, tangents: PerOperand) -> Results:
    """The same in two scans, of which the second is linear and so can be transposed."""
    scan, moving, tangents = _at_tangents(static, operands, tangents)
    results, linear = jax.linearize(scan, moving)
    return _typed_as_results(results, linear(tangents))


def _typed_as_results(results: Results, changes: Results) -> Results:
    """An integer has no tangent. Zeros of its own type hold the place, and nothing reads them."""

    def typed(result: jax.Array, change: jax.Array) -> jax.Array:
        return jnp.zeros_like(result) if change.dtype == jax.dtypes.float0 else change

    return jax.tree.map(typed, results, changes)


def _at_tangents(
    static: Static, operands: Operands, tangents: PerOperand
) -> tuple[Callable[[PerOperand], Results], PerOperand, PerOperand]:
    """The scan as a function of the operands that move, those, and their tangents."""
    d_weights = jax.tree.leaves(tangents.weights)
    operands = _with_sets(operands, len(d_weights[0]) if d_weights else None)
    weights = groups.repeat(tangents.weights, groups.count(operands.weights))
    flags = PerOperand(*([leaf is not None for leaf in part] for part in tangents))
    moving = _only(leaves_by_field(operands), flags)
    return functools.partial(_scan, static, operands), moving, tangents._replace(weights=weights)


def backward(static: Static, operands: Operands, saved: Any, cotangents: Results) -> PerOperand:
    """The wanted gradients."""
    operands = _with_sets(operands, static.weight_sets)
    moving = _only(leaves_by_field(operands), static.wanted)

    def used_results(moving: PerOperand) -> Results:
        return with_gaps_of(cotangents, _scan(static, operands, moving))

    pull_back = jax.vjp(used_results, moving)[1]
    return summed(static, pull_back(cotangents)[0])


def with_gaps_of(pattern: Any, tree: Any) -> Any:
    """The tree, with None wherever `pattern` has it."""
    return jax.tree.map(
        lambda a, b: None if a is None else b, pattern, tree, is_leaf=lambda leaf: leaf is None
    )


def keep_wanted(static: Static, operands: Operands, gradients: PerOperand) -> PerOperand:
    """A kernel's gradients, as lists with None for each leaf that is not wanted."""
    assert static.wanted is not None

    def flatten(field: str, flags: tuple[bool, ...]) -> list[Any]:
        structure: Any = jax.tree.structure(getattr(operands, field))
        return structure.flatten_up_to(getattr(gradients, field)) if any(flags) else list(flags)

    return _only(PerOperand(*map(flatten, PerOperand._fields, static.wanted)), static.wanted)


def summed(static: Static, gradients: PerOperand) -> PerOperand:
    """Adds up the weights' gradients into as many sets as are wanted."""
    if static.weight_sets is None:
        return gradients
    return gradients._replace(weights=groups.sum_to(gradients.weights, static.weight_sets))


# Starting from an operand's type keeps its sharding and its varying axes.


def _lead(operands: Operands) -> Any:
    return jax.tree.leaves(operands.inputs)[0]


def _per_row(lead: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    sharding = lead.sharding.update(spec=PartitionSpec(*tuple(lead.sharding.spec)[:2]))
    return lead.update(shape=(*lead.shape[:2], *shape), dtype=dtype, sharding=sharding)


def _strong(types: Any) -> Any:
    return jax.tree.map(lambda t: t.update(weak_type=False), types)


def run_types(static: Static, operands: Operands) -> Any:
    """The types of `run`'s results."""
    kernel, call, lead = static.kernel, static.call, _lead(operands)
    steps = lead.shape[2]
    outputs = jax.tree.map(
        lambda t: _per_row(lead, (steps, *t.shape), t.dtype), kernel.output_types(call, operands)
    )
    saved = kernel.residual_types(call, steps) if static.save else ()
    residuals = tuple(_per_row(lead, t.shape, t.dtype) for t in saved)
    return _strong((Results(operands.carry, outputs), residuals))


def tangent_types(static: Static, operands: Operands, saved: Any, tangents: PerOperand) -> Results:
    """The types of `tangent`'s results."""
    return _strong(Results(operands.carry, saved[0]))


def backward_types(static: Static, operands: Operands, saved: Any, cotangents: Results) -> Any:
    """The types of `backward`'s results."""

    def gradient(weight: Any) -> Any:
        is_by_group = static.weight_sets != weight.shape[0]  # Then they lie where their groups do.
        spec = tuple((_lead(operands) if is_by_group else weight).sharding.spec)[:1]
        sharding = weight.sharding.update(spec=PartitionSpec(*spec))
        return weight.update(shape=(static.weight_sets, *weight.shape[1:]), sharding=sharding)

    types = _only(leaves_by_field(operands), static.wanted)
    return _strong(types._replace(weights=jax.tree.map(gradient, types.weights)))
