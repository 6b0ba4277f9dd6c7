"""The passes, each from a program to a program, in the order in which they run.

The front has differentiated the step before them, since only JAX can apply custom rules.
`schedule` comes after them, once for each sweep.
"""

from collections.abc import Callable

from jax_rnn._compiler.emitter import Target
from jax_rnn._compiler.ir.program import Program
from jax_rnn._compiler.ir.verify import Malformed, verify
from jax_rnn._compiler.passes.joining import join_outers, join_side_by_side, join_sums
from jax_rnn._compiler.passes.saving import choose_what_to_save
from jax_rnn._compiler.passes.simplifying import simplify
from jax_rnn._compiler.passes.splitting import split_by_columns, split_by_depth

PASSES: tuple[Callable[[Program, Target], Program], ...] = (
    simplify,
    split_by_depth,
    choose_what_to_save,
    split_by_columns,
    join_side_by_side,
    join_sums,
    join_outers,
)


def optimize(program: Program, target: Target) -> Program:
    """Runs every pass, and verifies what each gives."""
    verify(program)
    for run_pass in PASSES:
        program = run_pass(program, target)
        try:
            verify(program)
        except Malformed as error:
            raise Malformed(f"after `{run_pass.__name__}`, {error}") from None
    return program
