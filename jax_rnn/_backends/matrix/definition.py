"""What the implementations of `matrix_scan` are given, and the scan that defines their results."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

import jax

from jax_rnn._cells.matrix_step import MatrixInputs, matrix_step
from jax_rnn._engine.time import Rules, Steps, scan_steps

MatrixImplementation: TypeAlias = Literal["cpu", "chunked", "xla"] | None


@dataclasses.dataclass(frozen=True)
class Options:
    """What is static about a call."""

    implementation: MatrixImplementation  # What the user asked for.
    reverse: bool
    time_major: bool  # Whether the inputs have time first in memory.
    precision: str | None  # JAX's default matmul precision where the call was traced.


class Operands(NamedTuple):
    """The arrays that have derivatives, or those. All have one type, and no size is 0."""

    state: jax.Array  # [rows, heads, K, V]
    inputs: MatrixInputs  # [rows, time, heads, size]. Skipped steps may hold NaN.


class Flags(NamedTuple):
    """`[rows, time]` booleans, as in `Steps`."""

    real: jax.Array | None
    restart: jax.Array | None


class Results(NamedTuple):
    """What a call computes, or cotangents of that."""

    state: jax.Array
    outputs: jax.Array  # Like the values, and zero at skipped steps.


def scan(options: Options, operands: Operands, flags: Flags) -> Results:
    """The step in a scan."""
    results = scan_steps(
        lambda state, inputs, _: matrix_step(state, inputs),
        operands.state,
        Steps(operands.inputs, *flags),
        Rules(),
        reverse=options.reverse,
    )
    return Results(*results)
