"""Decides when the interpreter does each task.

It takes time in blocks of steps. It does the *before* section on all rows of a block at once, then
the *step* section for each step, then the *after* section on the block again. Within a section,
products alternate with runs of other tasks, which go over a few rows at a time.
"""

import enum
from typing import NamedTuple

from jax_rnn._backends.cpu.tasks import Task
from jax_rnn._compiler.ir.nodes import Node
from jax_rnn._compiler.passes.scheduling import Schedule, Stage


class Section(enum.IntEnum):
    """As in ffi/cpu/interpreter/program.h."""

    SETUP = 0
    BEGIN = 1
    BEFORE = 2
    STEP = 3
    AFTER = 4
    END = 5


class Phase(NamedTuple):
    """A part of a section. Products have odd numbers, and runs even ones."""

    section: Section
    number: int = 0

    @property
    def is_product(self) -> bool:
        """Whether its tasks take all rows at once."""
        return self.number % 2 == 1

    def next_for(self, task: Task) -> "Phase":
        """The first phase in which a task may read what this one made."""
        run = self.number + self.is_product
        return Phase(self.section, run + task.is_product)


_FIRST = Phase(Section.BEFORE)


def phases_of(tasks: list[Task], schedule: Schedule, is_small: bool) -> dict[Task, Phase]:
    """If a step `is_small`, starting a task costs as much as doing it, so all that can leaves the
    step. Otherwise tasks stay beside their neighbours, and their values in the first cache."""
    phases = _earliest(tasks, schedule, is_small)
    return _with_fixed_loaded_once(phases if is_small else _delayed(phases, schedule))


def _with_fixed_loaded_once(phases: dict[Task, Phase]) -> dict[Task, Phase]:
    """A row's constants, such as an attention's memory, can last if only the step reads them."""
    can_last: dict[Node | None, bool] = {}
    for task, phase in phases.items():
        for ref in task.refs:  # A join would have its piece made in its own place.
            is_in_step = phase.section == Section.STEP and task.op != "join"
            can_last[ref.node] = can_last.get(ref.node, True) and is_in_step
    loads = [
        task for task in phases if task.op == "load" and task.place and task.place.kind == "fixed"
    ]
    return phases | {task: Phase(Section.BEGIN) for task in loads if can_last.get(task.node)}


def _is_reached(task: Task, schedule: Schedule) -> bool:
    return any(schedule.stages[ref.node] != Stage.BEFORE for ref in task.refs)


def _scheduled_section(task: Task, schedule: Schedule) -> Section:
    if task.op.startswith("outer"):
        return Section.AFTER
    if not _is_reached(task, schedule):
        return Section.BEFORE
    is_in_loop = task.node is not None and schedule.stages[task.node] == Stage.LOOP
    return Section.STEP if is_in_loop else Section.AFTER


def _earliest(tasks: list[Task], schedule: Schedule, is_small: bool) -> dict[Task, Phase]:
    made: dict[Node | None, Phase] = dict.fromkeys(schedule.sweep.carry, Phase(Section.STEP))
    phases = {}
    for task in tasks:
        ready = max((made.get(ref.node, _FIRST) for ref in task.refs), default=_FIRST)
        if task.is_product or (is_small and task.op != "store"):
            ready = max(ready, Phase(_scheduled_section(task, schedule)))
        phases[task] = made[task.node] = ready.next_for(task)
    return phases


def _delayed(earliest: dict[Task, Phase], schedule: Schedule) -> dict[Task, Phase]:
    """What the carry does not reach waits until it is needed."""
    in_step = [phase for phase in earliest.values() if phase.section == Section.STEP]
    last = max(in_step, default=Phase(Section.STEP))
    last_run = Phase(Section.STEP, last.number + last.is_product)
    needed: dict[Node | None, Phase] = {ref.node: last_run for ref in schedule.sweep.new_carry}
    phases = dict(earliest)
    for task in reversed(phases):
        if not task.is_product and not _is_reached(task, schedule):
            phases[task] = max(phases[task], needed.get(task.node, _FIRST))
        run = Phase(phases[task].section, phases[task].number - task.is_product)
        for ref in task.refs:
            needed[ref.node] = min(needed.get(ref.node, run), run)
    return phases
