"""Types, numbers and elementwise operations in CUDA C++. ffi/cuda/kernel has the helpers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.operations import is_integer


class Types(NamedTuple):
    """The C++ types of a dtype."""

    stored: str  # In an array.
    held: str  # In a register.


TYPES = {
    np.dtype(np.float32): Types("float", "float"),
    np.dtype(jnp.bfloat16): Types("BFloat16", "float"),
    np.dtype(np.float16): Types("Float16", "float"),
    np.dtype(bool): Types("Boolean", "bool"),
    np.dtype(np.int8): Types("signed char", "int"),
    np.dtype(np.int16): Types("short", "int"),
    np.dtype(np.int32): Types("int", "int"),
    np.dtype(np.uint8): Types("unsigned char", "u32"),
    np.dtype(np.uint16): Types("unsigned short", "u32"),
    np.dtype(np.uint32): Types("u32", "u32"),
}

_OF_MATH_H = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor
    lgamma log log1p log2 round rsqrt sin sinh sqrt tan tanh"""
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# The fields are the operands, and then the operation's integers.
_USUAL = {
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
# Arithmetic is unsigned, so that it wraps.
_ON_INTEGERS = {
    **{name: f"u32({{0}}) {_INFIX[name]} u32({{1}})" for name in ("add", "sub", "mul")},
    "abs": "{0} < 0 ? -u32({0}) : u32({0})",
    "bitcast": "from_word<{held}>(to_word({0}))",
    "clz": "leading_zeros(own_bits<{stored}>({0})) - (32 - kBits<{stored}>)",
    "div": "quotient({0}, {1})",
    "integer_pow": "power<{1}>(u32({0}))",
    "neg": "-u32({0})",
    "not": "~{0}",
    "population_count": "count_ones(own_bits<{stored}>({0}))",
    "rem": "remainder_of({0}, {1})",
    **{
        name: f"{name}<{{stored}}>({{0}}, {{1}})"
        for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")
    },
}
OPERATIONS = _USUAL.keys() | _ON_INTEGERS.keys()


def of_map(node: ir.Node, operands: Sequence[str]) -> str:
    """A `Map` of these expressions."""
    assert isinstance(node.op, ir.Map)
    name, source, dtype = node.op.name, node.inputs[-1].dtype, node.dtype
    is_half = any(each.itemsize == 2 and not is_integer(each) for each in (source, dtype))
    if (name == "bitcast" and is_half) or (name == "reduce_precision" and dtype == np.float16):
        raise Unsupported(f"the kernel has no `{name}` of a half type", by_this_emitter=True)
    if name == "convert" and is_integer(dtype) and TYPES[source].held == "float":
        limits = np.iinfo(dtype)
        template = f"saturated<{{held}}, {limits.min}ll, {limits.max}ll>({{0}})"
    elif name in _ON_INTEGERS and (is_integer(source) or name not in _USUAL):
        template = _ON_INTEGERS[name]
    else:
        template = _USUAL[name]
    return in_type(template.format(*operands, *node.op.integers, **TYPES[dtype]._asdict()), dtype)


def in_type(expression: str, dtype: np.dtype) -> str:
    """Rounds or wraps what was computed in a wider type."""
    stored, held = TYPES[dtype]
    return expression if stored == held else f"widen(narrow<{stored}>({held}({expression})))"


def of_number(value: float, dtype: np.dtype) -> str:
    """A float is given by its bits, which keeps -0.0, infinities and NaN."""
    if dtype == np.bool_ or is_integer(dtype):
        return f"{TYPES[dtype].held}({int(value)}ll)"
    with np.errstate(over="ignore"):
        number = np.array(value).astype(dtype).astype(np.float32)
    return f"bits_to_float({number.view(np.uint32):#x})"


def of_identity(kind: ir.Reduction, dtype: np.dtype) -> str:
    """What changes no result of the reduction."""
    ends: tuple[float, float] = (0, 1) if dtype == np.bool_ else (-np.inf, np.inf)
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer(dtype) else ends
    return of_number({"sum": 0, "max": least, "min": most}[kind], dtype)


def of_reduction(kind: ir.Reduction) -> str:
    """Its name in the kernel."""
    return f"k{kind.title()}"
