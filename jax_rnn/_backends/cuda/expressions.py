"""Types, numbers and elementwise operations in CUDA C++. ffi/cuda/kernel/numbers.cuh helps."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.ir import nodes as ir


class Types(NamedTuple):
    """The C++ types of a dtype."""

    stored: str  # In an array.
    held: str  # In a register.


TYPES = {
    np.dtype(np.float32): Types("float", "float"),
    np.dtype(jnp.bfloat16): Types("BFloat16", "float"),
    np.dtype(np.float16): Types("Float16", "float"),
    np.dtype(bool): Types("Boolean", "bool"),
}

_OF_MATH_H = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor
    lgamma log log1p log2 round rsqrt sin sinh sqrt tan tanh"""
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# The fields are the operands, and then the operation's integers.
OPERATIONS = {
    **{name: f"{name}f({{0}})" for name in _OF_MATH_H.split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    "abs": "fabsf({0})",
    "atan2": "atan2f({0}, {1})",
    "clamp": "minimum(maximum({1}, {0}), {2})",
    "convert": "{0}",
    "erf_inv": "erfinvf({0})",
    "integer_pow": "power<{1}>({0})",
    "is_finite": "fabsf({0}) < bits_to_float(0x7f800000)",
    "logistic": "1 / (1 + expf(-{0}))",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "neg": "-{0}",
    "not": "!{0}",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "pow": "powf({0}, {1})",
    "reduce_precision": "reduce_precision<{1}, {2}>({0})",
    "rem": "fmodf({0}, {1})",
    "round_to_even": "rintf({0})",
    "select_n": "{0} ? {2} : {1}",
    "sign": "sign({0})",
}


def of_map(op: ir.Map, operands: Sequence[str], dtype: np.dtype) -> str:
    """The operation on these expressions."""
    if op.name == "reduce_precision" and dtype == np.float16:
        raise Unsupported("the kernel has no `reduce_precision` of float16", by_this_emitter=True)
    return in_type(OPERATIONS[op.name].format(*operands, *op.integers), dtype)


def in_type(expression: str, dtype: np.dtype) -> str:
    """Rounds what was computed in a wider type."""
    stored, held = TYPES[dtype]
    return f"rounded<{stored}>({expression})" if held == "float" != stored else expression


def of_number(value: float, dtype: np.dtype) -> str:
    """By its bits, which keeps -0.0, infinities and NaN."""
    with np.errstate(over="ignore"):
        number = np.array(value).astype(dtype)
    if dtype == np.bool_:
        return str(bool(number)).lower()
    return f"bits_to_float({number.astype(np.float32).view(np.uint32):#x})"


def of_identity(kind: ir.Reduction, dtype: np.dtype) -> str:
    """What changes no result of the reduction."""
    least, most = (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
    return of_number({"sum": 0, "max": least, "min": most}[kind], dtype)


def of_reduction(kind: ir.Reduction) -> str:
    """Its name in the kernel."""
    return f"k{kind.title()}"
