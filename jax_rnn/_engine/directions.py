"""Runs both directions of a layer as two members of an ensemble, so that they share a launch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_rnn._base.types import PyTree
from jax_rnn._engine.call import Call
from jax_rnn._engine.layers import Cells, Outputs, RunPiece, Timed
from jax_rnn._params import Carry


def together(
    run_forward: RunPiece, call: Call, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    """Under the contract, running backward is running forward on the steps turned round."""
    spec = dataclasses.replace(call.spec, bidirectional=False, reverse=False)
    settings = dataclasses.replace(call.settings, reverse=False)
    run = functools.partial(run_forward, dataclasses.replace(call, spec=spec, settings=settings))

    def arguments(way: int) -> tuple[Cells, Carry, Timed]:
        own = slice(way, way + 1)
        restarts = None if timed.restarts is None else timed.restarts[..., own]
        steps = timed._replace(restarts=restarts, step_masks=timed.step_masks[own])
        return cells.cut(own), carry[own], _turned(steps) if way else steps

    finals, outputs = jax.vmap(run)(*jax.tree.map(lambda *a: jnp.stack(a), *map(arguments, (0, 1))))
    joined = jax.tree.map(lambda both: jnp.concatenate([both[0], _turned(both[1])], -1), outputs)
    return _member(finals, 0) + _member(finals, 1), joined


def are_alike(cells: Cells) -> bool:
    """Whether the directions' arrays can be stacked. Their resets may keep different leaves."""
    ways = [jax.tree.flatten(cells.cut(slice(way, way + 1))) for way in (0, 1)]
    first, second = ((tree, [(a.shape, a.dtype) for a in leaves]) for leaves, tree in ways)
    return first == second


def _turned(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda steps: jnp.flip(steps, 1), tree)


def _member(tree: PyTree, way: int) -> PyTree:
    return jax.tree.map(lambda both: both[way], tree)
