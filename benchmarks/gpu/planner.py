"""Times bare kernels under many plans, and prints the planner's constants that fit this card."""

import argparse
import concurrent.futures
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks import timing
from jax_rnn._backends.cuda import constants, planner
from jax_rnn._backends.cuda.cutting import cut_into_planes
from jax_rnn._backends.cuda.formats import Format
from jax_rnn._backends.cuda.kernel import Persistent
from jax_rnn._backends.cuda.launch import Run, launch
from jax_rnn._backends.cuda.layout import Layout, Link
from jax_rnn._backends.cuda.planner import Batch
from jax_rnn._backends.cuda.runtime import Built
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.program import Sweep
from jax_rnn._compiler.ir.shared import Matrix, Shared
from jax_rnn._compiler.passes.scheduling import schedule

# Units, planes into the product and out of it, and its format. One in and several out is like a
# forward sweep, and the other way round like a backward one.
STEPS = [
    *((units, 1, 4, Format.TF32) for units in (64, 128, 256, 512, 1024)),
    *((units, 4, 1, Format.TF32) for units in (128, 512)),
    *((units, 1, 3, Format.FLOAT32) for units in (128, 256)),
]
FLOAT, BATCH = np.dtype(np.float32), Batch(1, 8)  # One tile, so that nothing waits for a turn.


def gated_sweep(units: int, ins: int, outs: int) -> Sweep:
    graph = ir.Graph()
    h, x = (graph.add(ir.Input(kind, 0), [], units, FLOAT) for kind in ("carry", "inputs"))
    planes = [graph.map("add", h.whole, x.whole)]
    while len(planes) < ins:
        planes.append(graph.map("tanh", planes[-1]))
    shape = ins * units, outs * units
    product = ir.Product(Matrix(Shared(shape, FLOAT, leaf=0), 1, *shape, False), None)
    sums = graph.product(graph.join(planes), product, FLOAT)
    gates = [graph.map("tanh", sums.part(n * units, units)) for n in range(outs)]
    new = functools.reduce(functools.partial(graph.map, "mul"), gates)
    return Sweep((h,), (new,), (new,))


def some_of(layouts: Sequence[Layout], count: int) -> list[Layout]:
    """For each link, plans that are spread evenly over those that fit."""
    by_link = [[each for each in layouts if each.plan.link == link] for link in Link]
    return [each for own in by_link for each in own[:: max(1, -(-len(own) // count))]]


def runs_of(sweep: Sweep, layout: Layout, lengths: Sequence[int]) -> list[timing.Run]:
    """One for each length, or none if the kernel spills or has no room."""
    runtime = Persistent.runtime
    binary = runtime.compile(runtime.source(layout))
    if binary.spilled_bytes or not runtime.has_room(built := Built(layout, binary.image)):
        return []
    h, x = (node for node in sweep.nodes if isinstance(node.op, ir.Input))
    (product,) = layout.products

    def start(steps: int) -> timing.Run:
        run = Run("infer", BATCH, steps, True, False, runtime.card().multiprocessors)
        shapes = (1, *product.matrix.value.shape), (*BATCH, h.width), (*run.leading, x.width)
        kernel = timing.jitted(
            lambda w, *given: launch(built, run, [w], dict(zip((h, x), given, strict=True)))[0][h],
            *(jnp.full(shape, 1e-3) for shape in shapes),
        )
        kernel()
        return kernel

    return list(map(start, lengths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    is_tiny = parser.parse_args().tiny
    cases, count, lengths = (
        ([(12, 1, 2, Format.TF32)], 1, (1, 5)) if is_tiny else (STEPS, 4, (200, 2200))
    )
    card = Persistent.runtime.card()
    columns = "Units, planes in and out", "Plan", "Estimated", "Measured"
    timing.print_header(f"Nanoseconds a step on {card}:", *columns)
    work, measured = [], []
    for units, ins, outs, format in cases:
        sweep = gated_sweep(units, ins, outs)
        step = cut_into_planes(schedule(sweep), lambda _, format=format: format)  # type: ignore[misc]
        try:
            layouts = some_of(planner.layouts(step, card), count)
        except Unsupported:
            continue
        with concurrent.futures.ThreadPoolExecutor(timing.cores()) as pool:
            started = list(pool.map(functools.partial(runs_of, sweep, lengths=lengths), layouts))
        for layout, runs in zip(layouts, started, strict=True):
            if not runs:
                continue
            short, long = timing.race(dict(enumerate(runs)), rounds=1, round_seconds=0.01).values()
            work.append(planner.work_of(layout))
            measured.append(1e6 * (long - short) / (lengths[1] - lengths[0]))
            estimate = planner.nanoseconds_a_step(layout, card, BATCH)
            timing.print_row(
                [f"{units}, {ins}, {outs}, {format}", layout.plan, estimate, measured[-1]]
            )

    relative = np.array(work) / np.array(measured)[:, None]
    fitted = scipy.optimize.nnls(relative, np.ones(len(measured)))[0]
    print(
        f"\nFor jax_rnn/_backends/cuda/constants.py: {constants.Times(*fitted.round(1).tolist())}"
    )
    for name, times in (("These", fitted), ("The present ones", constants.TIMES)):
        print(f"{name} are off by {np.median(abs(relative @ times - 1)):.0%} in the median.")


if __name__ == "__main__":
    main()
