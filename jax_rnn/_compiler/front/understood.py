"""The parameters of each primitive that the compiler translates, and the values that it knows.

A primitive's name does not say what it computes: `scatter` also serves `.at[].apply`, and `mul` may
round. So a parameter that is not listed here, as a later JAX may add, leaves the cell to the scan.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jax import lax

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation

_Judge: TypeAlias = Callable[[Any], bool]


def _any_value(_: object) -> bool:
    """The rule reads it, or it cannot change a result."""
    return True


def _is_none(value: object) -> bool:
    return value is None


def _is_not_a_tolerance(accuracy: object) -> bool:
    return not isinstance(accuracy, lax.Tolerance)


def _is_not_an_algorithm(precision: object) -> bool:
    """An algorithm fixes the types of the factors and of the sum."""
    sides = precision if isinstance(precision, tuple) else [precision]
    return all(side is None or isinstance(side, lax.Precision) for side in sides)


def _is_a_plain_mode(mode: Any) -> bool:
    """It says what becomes of an index that is out of range."""
    return mode.name in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")


def _each(primitives: str, parameters: str = "", **judges: _Judge) -> dict[str, dict[str, _Judge]]:
    return dict.fromkeys(primitives.split(), dict.fromkeys(parameters.split(), _any_value) | judges)


ELEMENTWISE = {
    **_each(
        """abs acos acosh add add_any and asin asinh atan atan2 atanh ceil clamp cosh div eq erf
        erf_inv floor ge gt is_finite le lgamma lt max min ne neg not one_minus_square or pow
        rem select_n sign sinh square sub xor
        clz population_count shift_left shift_right_arithmetic shift_right_logical"""
    ),
    **_each(
        "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh",
        accuracy=_is_not_a_tolerance,
    ),
    **_each("bitcast_convert_type", "new_dtype"),
    **_each("convert_element_type", "new_dtype weak_type"),
    **_each("integer_pow", "y"),
    **_each("mul", out_dtype=_is_none),
    **_each("polynomial", "unroll"),
    **_each("reduce_precision", "exponent_bits mantissa_bits"),
    **_each("round", "rounding_method"),
}

# These only guide derivatives, which have been taken by now, or sharding and scheduling.
IDENTITIES = {
    **_each("copy optimization_barrier stop_gradient"),
    **_each("mesh_cast reshard", "dst_sharding concrete_mesh"),
    **_each("name", "name"),
    **_each("pvary", "axes axis_index_groups"),
    **_each("sharding_constraint", "context_mesh layout unconstrained_dims"),
}

_INDEXING = "dimension_numbers indices_are_sorted unique_indices"

PARAMETERS: Mapping[str, Mapping[str, _Judge]] = {
    **ELEMENTWISE,
    **IDENTITIES,
    **_each("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum", "axes"),
    **_each("le_to lt_to"),
    **_each("argmax argmin", "axes index_dtype"),
    **_each("cummax cummin cumprod cumsum", "axis reverse"),
    **_each("top_k", "k axis is_stable"),
    **_each("broadcast_in_dim", "shape broadcast_dimensions"),
    **_each("concatenate", "dimension"),
    **_each("pad", "padding_config"),
    **_each("reshape", "new_sizes dimensions"),
    **_each("rev squeeze", "dimensions"),
    **_each("slice", "start_indices limit_indices strides"),
    **_each("split", "sizes axis"),
    **_each("stack unstack", "axis"),
    **_each("tile", "reps"),
    **_each("transpose", "permutation"),
    **_each("dynamic_slice", "slice_sizes"),
    **_each("dynamic_update_slice"),
    **_each("gather", f"{_INDEXING} slice_sizes fill_value", mode=_is_a_plain_mode),
    **_each("scatter", f"{_INDEXING} update_consts", mode=_is_a_plain_mode, update_jaxpr=_is_none),
    **_each("scatter-add", f"{_INDEXING} update_consts update_jaxpr", mode=_is_a_plain_mode),
    **_each(
        "conv_general_dilated",
        """window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count
        batch_group_count preferred_element_type""",
        precision=_is_not_an_algorithm,
    ),
    **_each(
        "dot_general", "dimension_numbers preferred_element_type", precision=_is_not_an_algorithm
    ),
}

PLACEMENT = ("sharding", "out_sharding")  # Any primitive may say where its result lies.


def _objection(equation: Equation) -> str | None:
    judges = PARAMETERS.get(equation.name)
    if judges is None:
        return "is not an operation that can be compiled"
    for name, value in equation.params.items():
        if name not in PLACEMENT and not (name in judges and judges[name](value)):
            return f"has a value of `{name}` that cannot be compiled"
    return None


def is_known(equation: Equation) -> bool:
    """Whether the compiler knows what the equation computes."""
    return _objection(equation) is None


def check(equation: Equation) -> None:
    """Raises unless it does."""
    if objection := _objection(equation):
        raise Unsupported(objection)
