"""Keys and counters in the carry that no float of it reaches. They can run ahead of the rest.

A small scan finds their values at all steps. They are then inputs, so noise is drawn beforehand.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._compiler.front import equations
from jax_rnn._compiler.front.arrays import Timed
from jax_rnn._compiler.front.equations import Equation, Var
from jax_rnn._engine.time import move_axis, select_rows


class Counters(NamedTuple):
    """Some leaves of the carry, and all the work that advances them."""

    old: list[Var]
    new: list[Var]
    work: list[Equation]

    @property
    def operands(self) -> list[Var]:
        """What else the work reads."""
        return [var for var in equations.free_vars(self.work, self.new) if var not in self.old]

    def run(
        self,
        first: Sequence[jax.Array],
        constants: Mapping[Var, jax.Array],
        timed: Timed,
        real: jax.Array | None,
        *,
        length: int,
        reverse: bool,
    ) -> tuple[list[jax.Array], Timed]:
        """Their final values, and those before each step. `real` is `[*batch, time]`."""
        if not self.old:
            return [], {}
        read_at_steps = [var for var in self.operands if var in timed]

        def advance(carry: list[jax.Array], step: PyTree) -> PyTree:
            known = dict(zip([*self.old, *read_at_steps], [*carry, *step[0]], strict=True))
            read = equations.run(self.work, {**fixed, **known})
            new = vary_like([jnp.asarray(read(var)) for var in self.new], carry)
            return new if step[1] is None else select_rows(step[1], new, carry), carry

        fixed = _stopped({var: constants[var] for var in self.operands if var not in timed})
        inputs = [move_axis(lax.stop_gradient(timed[v][0]), timed[v][1], 0) for v in read_at_steps]
        steps = inputs, move_axis(real, -1, 0)
        final, before = lax.scan(advance, vary_like(list(first), steps), steps, length, reverse)
        return final, {var: (array, 0) for var, array in zip(self.old, before, strict=True)}


def _stopped(arrays: Mapping[Var, jax.Array]) -> dict[Var, jax.Array]:
    return {var: lax.stop_gradient(array) for var, array in arrays.items()}


def find(
    steps: Sequence[Equation],
    carry: Sequence[Var],
    new_carry: Sequence[Var],
    is_wanted: Callable[[Var], bool],
) -> Counters:
    """The wanted leaves that can run ahead, with the leaves that those need."""
    sources = {var: frozenset([var]) for var in carry}
    for equation in steps:
        reaching = frozenset().union(*(sources.get(var, ()) for var in equation.inputs))
        sources.update(dict.fromkeys(equation.outputs, reaching))
    new = dict(zip(carry, new_carry, strict=True))

    def needed_by(leaf: Var) -> set[Var]:
        needed, pending = set(), [leaf]
        while pending:
            needed.add(var := pending.pop())
            pending += sources.get(new[var], frozenset()) - needed
        return needed

    def has_floats(leaves: set[Var]) -> bool:
        return any(v.aval.size and jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in leaves)

    groups = [needed_by(var) for var in carry if is_wanted(var)]
    moved = set().union(*(group for group in groups if not has_floats(group)))
    old = [var for var in carry if var in moved]
    results = [new[var] for var in old]
    return Counters(old, results, equations.needed_for(steps, results))
