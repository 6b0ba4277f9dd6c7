"""Finds the fastest plan for a step whose kernel compiles, does not spill, fits and is trusted."""

import collections
from collections.abc import Hashable

from jax_rnn._backends.cuda import constants, planner
from jax_rnn._backends.cuda.cards import Card
from jax_rnn._backends.cuda.check import SelfCheck
from jax_rnn._backends.cuda.layout import Layout, Link
from jax_rnn._backends.cuda.nvrtc import CompileError
from jax_rnn._backends.cuda.planes import Step
from jax_rnn._backends.cuda.planner import Batch
from jax_rnn._backends.cuda.runtime import Built, Runtime
from jax_rnn._backends.library import Unavailable
from jax_rnn._compiler.emitter import Unsupported


class Builder:
    """The kernels of one step. Raises `Unsupported` if no plan fits the card."""

    def __init__(self, step: Step, runtime: Runtime, self_check: SelfCheck) -> None:
        self._step, self._runtime, self._self_check = step, runtime, self_check
        self._results: dict[Hashable, dict[Batch, Built | str]] = collections.defaultdict(dict)
        self._fitting = planner.layouts(step, runtime.card())

    def check_every_kind(self) -> None:
        """Afterwards `build` computes nothing on the device, so XLA's compiler may call it."""
        for layout in self._fitting:
            self._self_check.fault(layout)

    def build(self, batch: Batch) -> Built | str:
        """A kernel, or why there is none.

        The first batch decides which, since any kernel runs any batch. Otherwise a backward sweep
        could run where the forward one had been handed on, and had saved nothing.
        """
        results = self._results[self._runtime.card(), planner.what_is_forced()]
        first = next(iter(results.values()), None)
        if batch not in results and not isinstance(first, str):
            try:
                results[batch] = self._best(batch)
            except (CompileError, Unavailable, Unsupported) as error:
                results[batch] = first or str(error)
        return first if isinstance(first, str) else results[batch]

    def _best(self, batch: Batch) -> Built:
        card, spills = self._runtime.card(), 0
        for _ in range(constants.MOST_BUILDS):
            layout = self._fastest_trusted(card, spills, batch)
            binary = self._runtime.compile(self._runtime.source(layout))
            if binary.spilled_bytes:
                spills += 1
                reason = f"the step's values do not fit in the registers of {card.name}"
            elif self._runtime.has_room(built := Built(layout, binary.image)):
                return built
            else:  # A slice of a card may run less than its limits say.
                reason, half = f"{card.name} has no room for {layout.plan}", layout.plan.team // 2
                if layout.plan.link == Link.CLUSTER:
                    card = card._replace(largest_cluster=half)
                else:
                    card = card._replace(multiprocessors=max(1, half))
        raise Unavailable(reason)

    def _fastest_trusted(self, card: Card, spills: int, batch: Batch) -> Layout:
        faults = []
        for layout in planner.fastest_first(planner.layouts(self._step, card, spills), card, batch):
            if (fault := self._self_check.fault(layout)) is None:
                return layout
            faults.append(fault)
        raise Unavailable(faults[0])
