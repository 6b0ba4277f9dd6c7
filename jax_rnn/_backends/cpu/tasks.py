"""Turns a pass into the interpreter's tasks, and decides when each is done.

The interpreter takes time in blocks of steps. It does the *before* section on all rows of a block
at once, then the *step* section for each step, then the *after* section on the block again. Within
a section, products alternate with runs of other tasks, which go over a few rows at a time.
"""

import collections
import dataclasses
import enum
import itertools
from typing import Any, TypeAlias

from jax_rnn._compiler.graph import Node, Ref
from jax_rnn._compiler.passes import Pass, Place


class Section(enum.IntEnum):
    """As in ffi/cpu/interpreter/program.h."""

    SETUP = 0
    BEGIN = 1
    BEFORE = 2
    STEP = 3
    AFTER = 4
    END = 5


Phase: TypeAlias = tuple[Section, int]  # Products have odd numbers, and runs even ones.

_FUSED = {"add": 0, "add_any": 0, "sub": 1, "mul": 2}  # As in ffi/cpu/vector/instructions.h.
_SUBTRACTED_FROM = 3
_SUMS = ("reduce_sum", "fold_sum", "add_up")  # These can multiply two operands first.


@dataclasses.dataclass(eq=False)
class Task:
    """One instruction, or one for each block or piece."""

    op: str
    node: Node | None  # What it makes.
    refs: list[Ref]
    detail: Any = None
    phase: Phase = (Section.BEFORE, 0)

    @property
    def is_product(self) -> bool:
        """Whether it takes all rows at once."""
        return self.op in ("product", "outer")


def tasks_of(one: Pass, is_small: bool) -> list[Task]:
    """In the order of running.

    If a step `is_small`, starting a task costs as much as doing it, so all that can leave the step
    does. Otherwise tasks stay beside their neighbours, and their values in the first cache.
    """
    nodes, reached, needed = one.sort()
    made = {node: _task(one, node) for node in nodes if _needs_task(one, node)}
    _fuse(made, one.uses(), reached)
    stores = collections.defaultdict(list)
    for number, ref in enumerate(one.outputs):
        stores[ref.node].append(Task("store", None, [ref], (Place("outputs", number), 0)))
    for node in one.saves:
        place = Place("saved", 0), _saved_column(one.saves, node)
        stores[node].append(Task("store", None, [node.whole], place))
    tasks = [store for node in one.carry for store in stores.pop(node, [])]
    for node in nodes:
        tasks += ([made[node]] if node in made else []) + stores.pop(node, [])
    _assign_phases(tasks, one, reached, needed, is_small)
    return sorted(tasks, key=lambda task: task.phase)


def _needs_task(one: Pass, node: Node) -> bool:
    return node in one.loads or not (node.op in ("literal", "shared") or node in one.carry)


def _saved_column(saved: list[Node], node: Node) -> int:
    return sum(other.width for other in saved[: saved.index(node)])


def _task(one: Pass, node: Node) -> Task:
    refs = list(node.inputs)
    if node in one.loads:
        return Task("load", node, [], (Place("saved", 0), _saved_column(one.loads, node)))
    if node.op == "input":
        return Task("load", node, [], (node.detail, 0))
    if node.op in ("reduce", "fold"):
        return Task(f"{node.op}_{node.detail}", node, refs)
    if node.op in ("sum", "outer"):
        return Task("add_up" if node.op == "sum" else "outer", None, refs, node)
    if node.op != "map":
        return Task(node.op, node, refs, node.detail)
    name, params = node.detail.name, node.detail.params
    if name == "convert_element_type":
        return Task("nonzero" if node.dtype == bool else "copy", node, refs)
    if name == "square" or (name == "integer_pow" and params["y"] == 2):
        return Task("mul", node, refs * 2)
    if name == "integer_pow":
        return Task(name, node, refs, (params["y"], 0))
    if name == "div" and refs[1].node.op == "literal" and 1e-30 < abs(refs[1].node.detail) < 1e30:
        inverse = dataclasses.replace(refs[1].node, detail=1 / refs[1].node.detail)  # As XLA does.
        return Task("mul", node, [refs[0], refs[1]._replace(node=inverse)])
    if name == "reduce_precision":
        bits = 256 * min(params["exponent_bits"], 8) + min(params["mantissa_bits"], 23)
        return Task("round_to_format", node, refs, (bits, 0))
    if name == "round":
        return Task("round_to_even" if params["rounding_method"] else "round", node, refs)
    return Task("add" if name == "add_any" else name, node, refs)


def _fuse(made: dict[Node, Task], uses: dict[Node, int], reached: set[Node]) -> None:
    """Lets a task do the work of one whose result only it reads."""

    def inner(ref: Ref, *ops: str) -> Task | None:
        task = made.get(ref.node)
        is_own = ref == ref.node.whole and uses[ref.node] == 1
        return task if is_own and task is not None and task.op in ops else None

    for node, task in made.copy().items():
        for ref, other in zip(task.refs, task.refs[::-1], strict=True) if task.op == "add" else ():
            product = None if other.repeated else inner(ref, "product")
            # A product of the inputs alone is done for a whole block, so it must not wait.
            if product and len(product.refs) == 1 and (ref.node in reached) == (node in reached):
                made[node] = Task("product", node, [*product.refs, other], product.detail)
                del made[ref.node]
                break
    for task in list(made.values()):
        if task.op in _SUMS and (product := inner(task.refs[0], "mul")):
            if not any(ref.repeated for ref in product.refs):
                del made[task.refs[0].node]
                task.refs = product.refs
        elif task.op in ("logistic", "rsqrt", "tanh") and (total := inner(task.refs[0], "add")):
            del made[task.refs[0].node]
            task.op, task.refs = f"{task.op}_of_sum", total.refs
        for ref, other in itertools.permutations(task.refs) if task.op in ("min", "mul") else ():
            if task.op == "min" and (floor := inner(ref, "max")):
                task.op, task.refs = "clamp", [*floor.refs, other]
                del made[ref.node]
            total = inner(ref, "reduce_sum") if other.node.op == "literal" else None
            if task.op == "mul" and total and total.detail is None:  # A mean.
                task.op, task.refs, task.detail = total.op, total.refs, other.node.detail
                del made[ref.node]
        for side, ref in enumerate(task.refs if task.op in _FUSED else ()):
            if task.refs[0] != task.refs[1] and (first := inner(ref, *_FUSED)):
                second = _SUBTRACTED_FROM if side == 1 and task.op == "sub" else _FUSED[task.op]
                task.refs = [*first.refs, task.refs[1 - side]]
                task.op, task.detail = "fused", (_FUSED[first.op], second)
                del made[ref.node]
                break


def _assign_phases(
    tasks: list[Task], one: Pass, reached: set[Node], needed: set[Node], is_small: bool
) -> None:
    phases: dict[Node | None, Phase] = dict.fromkeys(one.carry, (Section.STEP, 0))

    def own_section(task: Task) -> Section:
        if task.op == "outer" or (task.node not in needed and is_reached(task)):
            return Section.AFTER
        return Section.STEP if is_reached(task) else Section.BEFORE

    def is_reached(task: Task) -> bool:
        return any(ref.node in reached for ref in task.refs)

    for task in tasks:  # As early as it can be.
        phase = max([phases.get(ref.node, task.phase) for ref in task.refs], default=task.phase)
        if task.is_product or (is_small and task.op != "store"):
            phase = max(phase, (own_section(task), 0))
        section, number = phase
        task.phase = section, number + (1 + number % 2 if task.is_product else number % 2)
        phases[task.node] = task.phase

    last_step = (
        max((t.phase[1] + 1) // 2 * 2 if t.phase[0] == Section.STEP else 0 for t in tasks)
        if tasks
        else 0
    )
    wanted: dict[Node | None, Phase] = {r.node: (Section.STEP, last_step) for r in one.new_carry}
    for task in [] if is_small else reversed(tasks):  # What the carry does not reach can wait.
        if not (task.is_product or is_reached(task)):
            task.phase = max(
                task.phase, wanted.get(task.node, task.phase) if task.node else task.phase
            )
        for ref in task.refs:
            run = task.phase[0], task.phase[1] - task.is_product
            wanted[ref.node] = min(wanted.get(ref.node, run), run)
