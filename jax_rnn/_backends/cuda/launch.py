"""The custom call that runs a built kernel."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jax_rnn._backends.cuda import weights
from jax_rnn._backends.cuda.arrays import Extent, arrays_of, extent_of
from jax_rnn._backends.cuda.layout import Link
from jax_rnn._backends.cuda.planner import Batch
from jax_rnn._backends.cuda.runtime import Built, target_name
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.shared import Shared, evaluator
from jax_rnn._transforms import groups

_FRAGMENT_BYTES = 16  # Weights and mail are read so many at a time.


class Run(NamedTuple):
    """What the kernel is told when it is launched."""

    sweep: str  # "infer", "forward" or "backward".
    batch: Batch
    steps: int
    time_major: bool
    reverse: bool
    multiprocessors: int

    @property
    def leading(self) -> tuple[int, int, int]:
        """The axes of an array that has a vector for each step."""
        count, rows = self.batch
        return (count, self.steps, rows) if self.time_major else (count, rows, self.steps)


def launch(
    built: Built, run: Run, sets: list[jax.Array], given: Mapping[Node, jax.Array]
) -> tuple[dict[Node, jax.Array], dict[Ref, jax.Array]]:
    """Returns the final carry, and what was written at each step.

    Args:
        sets: The weights, each with a leading axis of sets.
        given: What it reads for each row or step, with a leading axis of groups.
    """
    layout, plan, arrays = built.layout, built.layout.plan, arrays_of(built.layout.step)

    def of_weights(leaves: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        shared: Callable[[Shared], jax.Array] = evaluator(leaves.__getitem__)
        vectors = [shared(node.op.value) for node in arrays.read if isinstance(node.op, ir.Vector)]
        matrices = {key: shared(key.matrix.upright)[key.block] for key in arrays.weights}
        return vectors, [weights.in_fragments(layout, *each) for each in matrices.items()]

    vectors, fragments = groups.for_each(of_weights, sets)
    read = [vectors.pop(0) if isinstance(n.op, ir.Vector) else given[n] for n in arrays.read]
    places = weights.places(layout)
    operands = [*read, *fragments, *(places[each] for each in arrays.places)]

    teams = run.batch.tiles(plan)
    if plan.link == Link.MAIL:
        teams = min(teams, run.multiprocessors // plan.team)
    results = [
        *(jax.ShapeDtypeStruct((*run.batch, node.width), node.dtype) for node in arrays.final),
        *(jax.ShapeDtypeStruct((*run.leading, ref.width), ref.dtype) for ref in arrays.written),
        jax.ShapeDtypeStruct((teams, layout.mail_words), np.uint32),
    ]

    # The handler holds each buffer to what the kernel's source expects of it.
    expected = [
        *(_vectors(extent_of(node), node) for node in arrays.read),
        *((Extent.SET, _size(each.shape[1:], each.dtype), _FRAGMENT_BYTES) for each in fragments),
        *((Extent.ONCE, _size(each.columns.shape, np.int32), 4) for each in arrays.places),
        *(_vectors(Extent.ROW, node) for node in arrays.final),
        *(_vectors(Extent.STEP, ref) for ref in arrays.written),
        (Extent.TEAM, 4 * layout.mail_words, _FRAGMENT_BYTES if layout.mail_words else 1),
    ]
    columns = np.array(expected, np.int64).T.copy()
    numbers = {
        "team": plan.team,
        "link": plan.link,
        "shared_bytes": layout.shared_bytes,
        "teams": teams,
        "sets": groups.count(sets),
        **run.batch._asdict(),
        "steps": run.steps,
        "time_major": run.time_major,
        "reverse": run.reverse,
    }
    *made, _ = jax.ffi.ffi_call(target_name(run.sweep, plan.link), results)(
        *operands,
        key=built.key,
        image=built.image,
        **{name: np.int64(number) for name, number in numbers.items()},
        **dict(zip(("extents", "bytes", "alignments"), columns, strict=True)),
    )
    final, written = made[: len(arrays.final)], made[len(arrays.final) :]
    return dict(zip(arrays.final, final, strict=True)), dict(
        zip(arrays.written, written, strict=True)
    )


def _size(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _vectors(extent: Extent, columns: Node | Ref) -> tuple[Extent, int, int]:
    return extent, _size((columns.width,), columns.dtype), columns.dtype.itemsize
