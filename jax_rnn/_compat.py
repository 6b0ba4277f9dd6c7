"""Every private name of JAX's that the library uses, and what differs between its versions."""

from pathlib import Path
from typing import Any

import jax
from jax import lax
from jax.extend import core

eval_jaxpr = jax.core.eval_jaxpr

_JAX_FOLDER = str(Path(jax.__file__).parent)
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}


def lower_with_devices(*primitives: core.Primitive) -> None:
    """Asks JAX to pass the devices to these primitives' lowering rules."""
    try:
        from jax._src.dispatch import prim_requires_devices_during_lowering
    except ImportError:  # Without it results are right, but sharded rows are gathered.
        return
    prim_requires_devices_during_lowering.update(primitives)


def varying_axes(array: jax.Array) -> frozenset[str]:
    """The axes of `shard_map` along which the array differs."""
    aval = jax.typeof(array)
    if hasattr(aval, "manual_axis_type"):
        return frozenset(aval.manual_axis_type.varying)
    return frozenset(getattr(aval, "vma", ()))


def make_varying(array: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """The same array, typed as differing along these axes of `shard_map`."""
    if hasattr(lax, "pcast"):
        return lax.pcast(array, axes, to="varying")
    return getattr(lax, "pvary")(array, axes)  # noqa: B009  Only older JAX has it.


def rule_names(eqn: Any) -> tuple[str, ...]:
    """The equation's parameters that hold a custom derivative."""
    return _RULES.get(eqn.primitive.name, ())


def has_stock_rule(eqn: Any) -> bool:
    """Whether the equation's custom JVP is JAX's own, such as that of `jax.nn.relu`."""
    info = getattr(eqn.params.get("jvp_jaxpr_fun"), "debug_info", None)
    return f" at {_JAX_FOLDER}/" in (getattr(info, "func_src_info", None) or "")
