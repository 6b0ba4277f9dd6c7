"""Lets a task do the work of another whose result only it reads."""

import itertools

from jax_rnn._backends.cpu.tasks import Task
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Ref
from jax_rnn._compiler.passes.scheduling import Schedule, Stage

_ARITHMETIC = {"add": 0, "sub": 1, "mul": 2}  # As in ffi/cpu/vector/instructions.h.
_SUBTRACTED_FROM = 3
_SUMS = ("reduce_sum", "fold_sum", "add_up")  # These can multiply two operands first.
_OF_A_SUM = ("logistic", "rsqrt", "tanh")


def fused(tasks: list[Task], schedule: Schedule) -> list[Task]:
    """Changes tasks in place, and returns those that are left."""
    fuser = _Fuser(tasks, schedule)
    for task in tasks:
        fuser.add_to_product(task)
    for task in tasks:
        fuser.take_first_operation(task)
        fuser.clamp(task)
        fuser.scale_sum(task)
        fuser.chain_arithmetic(task)
    return [task for task in tasks if task not in fuser.absorbed]


class _Fuser:
    def __init__(self, tasks: list[Task], schedule: Schedule) -> None:
        self._makers = {task.node: task for task in tasks}
        self._uses, self._stages = schedule.sweep.uses(), schedule.stages
        self.absorbed: set[Task] = set()

    def _maker(self, ref: Ref, *ops: str) -> Task | None:
        """The task that makes an operand, if it is one of `ops` and has no other reader."""
        maker = self._makers.get(ref.node)
        is_private = ref == ref.node.whole and self._uses[ref.node] == 1
        return maker if is_private and maker is not None and maker.op in ops else None

    def add_to_product(self, task: Task) -> None:
        if task.op != "add" or task.node is None:
            return
        for ref, other in itertools.permutations(task.refs):
            product = self._maker(ref, "product")
            if product is None or other.repeated or len(product.refs) > 1:
                continue
            # A product of the inputs alone is done for a whole block, so it must not wait.
            if (self._stages[ref.node] == Stage.BEFORE) == (
                self._stages[task.node] == Stage.BEFORE
            ):
                task.op, task.refs, task.matrix = "product", [*product.refs, other], product.matrix
                self.absorbed.add(product)
                return

    def take_first_operation(self, task: Task) -> None:
        if task.op in _SUMS and (product := self._maker(task.refs[0], "mul")):
            if not any(ref.repeated for ref in product.refs):
                task.refs = product.refs
                self.absorbed.add(product)
        elif task.op in _OF_A_SUM and (total := self._maker(task.refs[0], "add")):
            task.op, task.refs = f"{task.op}_of_sum", total.refs
            self.absorbed.add(total)

    def clamp(self, task: Task) -> None:
        if task.op != "min":
            return
        for ref, ceiling in itertools.permutations(task.refs):
            if floor := self._maker(ref, "max"):
                task.op, task.refs = "clamp", [*floor.refs, ceiling]
                self.absorbed.add(floor)
                return

    def scale_sum(self, task: Task) -> None:
        """As in a mean."""
        if task.op != "mul":
            return
        for ref, factor in itertools.permutations(task.refs):
            total = self._maker(ref, "reduce_sum")
            if total and total.scale is None and isinstance(factor.node.op, ir.Number):
                task.op, task.refs, task.scale = total.op, total.refs, factor.node.op.value
                self.absorbed.add(total)
                return

    def chain_arithmetic(self, task: Task) -> None:
        if task.op not in _ARITHMETIC:
            return
        for side, ref in enumerate(task.refs):
            if first := self._maker(ref, *_ARITHMETIC):
                is_subtracted = side == 1 and task.op == "sub"
                task.extra = _ARITHMETIC[first.op]
                task.offset = _SUBTRACTED_FROM if is_subtracted else _ARITHMETIC[task.op]
                task.op, task.refs = "fused", [*first.refs, task.refs[1 - side]]
                self.absorbed.add(first)
                return
