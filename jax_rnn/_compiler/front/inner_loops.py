"""Writes out the loops inside a step. `lax.fori_loop` is a scan if its bounds are known."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base import compat

MOST_UNROLLED = 1024  # Operations that a loop may become. docs/custom-cells.md states it.


def can_be_unrolled(eqn: Any) -> bool:
    """Whether it is a scan that is short enough."""
    is_scan = eqn.primitive.name == "scan" and isinstance(eqn.params["length"], int)
    return is_scan and 0 < _count(eqn) <= MOST_UNROLLED


def _count(eqn: Any) -> int:
    inner = sum(_count(e) for jaxpr in compat.jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return max(inner, 1) * (eqn.params["length"] if eqn.primitive.name == "scan" else 1)


def unrolled(eqn: Any) -> Any:
    """A scan as a closed jaxpr with no loop."""
    body, times = eqn.params["jaxpr"], range(eqn.params["length"])
    constant_count, carry_count = compat.scan_operand_counts(eqn)

    def run(*operands: jax.Array) -> list[jax.Array]:
        constants, rest = operands[:constant_count], operands[constant_count:]
        carry, inputs, outputs = list(rest[:carry_count]), rest[carry_count:], {}
        for time in reversed(times) if eqn.params["reverse"] else times:
            x = [lax.index_in_dim(array, time, keepdims=False) for array in inputs]
            results = compat.eval_jaxpr(body.jaxpr, body.consts, *constants, *carry, *x)
            carry, outputs[time] = results[:carry_count], results[carry_count:]
        return carry + [jnp.stack(y) for y in zip(*map(outputs.get, times), strict=True)]

    return jax.make_jaxpr(run)(*(var.aval for var in eqn.invars))
