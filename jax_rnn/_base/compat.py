"""Every private name of JAX's that the library uses, and what differs between its versions."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir

eval_jaxpr = jax.core.eval_jaxpr
jaxprs_in_params = getattr(core, "jaxprs_in_params", None) or jax.core.jaxprs_in_params

_JAX_FOLDER = str(Path(jax.__file__).parent)
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("bwd", "fwd_jaxpr_thunk", "out_trees"),
}
_CALLS = ("jit", "closed_call", "remat2")


def lower_with_devices(*primitives: core.Primitive) -> None:
    """Asks JAX to pass the devices to these primitives' lowering rules."""
    try:
        from jax._src.dispatch import prim_requires_devices_during_lowering
    except ImportError:  # Without it results are right, but sharded rows are gathered.
        return
    prim_requires_devices_during_lowering.update(primitives)


_partitioners: dict[bytes, Any] = {}


@contextlib.contextmanager
def partitioners_kept_by_name(context: Any) -> Iterator[None]:
    """Names each `custom_partitioning` that the block lowers after its `partition` function.

    JAX names one by its address, so the persistent cache always misses, and attaches it to the
    executable, which then cannot be serialized. Here the process keeps one for each name.
    """
    attached = context.module_context.keepalives
    before = len(attached)
    yield
    for info in [info for info in attached[before:] if hasattr(info, "partition")]:
        try:
            from jax._src.custom_partitioning import _sharding_callbacks
        except ImportError:  # Without it programs are right, but are compiled in each process.
            return
        place = repr((info.mesh, info.mesh.device_ids.tolist())).encode()
        name = f"jax_rnn_{info.partition.__name__}_{hashlib.sha256(place).hexdigest()[:16]}"
        for op in ir.InsertionPoint.current.block.operations:
            config = op.attributes["backend_config"] if "backend_config" in op.attributes else None  # noqa: SIM401
            if config is not None and config == ir.StringAttr.get(str(id(info))):
                op.attributes["backend_config"] = ir.StringAttr.get(name)
                _partitioners[name.encode()] = _sharding_callbacks[name.encode()] = info
                attached.remove(info)


def is_on(option: str) -> bool:
    """The value of one of `jax.config`'s switches in this thread."""
    return getattr(jax.config, option)


def type_of(array: Any) -> Any:
    """The abstract value of an array, or an abstract value as it is."""
    return array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)


def partitions(spec: jax.sharding.PartitionSpec) -> tuple[Any, ...]:
    """What splits each axis. Newer JAX refuses to iterate over a spec that has reduced axes."""
    return tuple(getattr(spec, "partitions", spec))


def mesh_axes_of_vmap() -> frozenset[str]:
    """The explicit mesh axes that an enclosing `vmap` maps over."""
    try:
        from jax._src.core import get_axis_env
    except ImportError:  # Without it JAX refuses members and rows on two explicit axes.
        return frozenset()
    return frozenset(getattr(get_axis_env(), "explicit_mesh_axis_names", ()))


def varying_axes(array: jax.Array) -> frozenset[str]:
    """The axes of `shard_map` along which the array differs."""
    aval = type_of(array)
    if hasattr(aval, "manual_axis_type"):
        return frozenset(aval.manual_axis_type.varying)
    return frozenset(getattr(aval, "vma", ()))


def make_varying(array: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """The same array, typed as differing along these axes of `shard_map`."""
    if hasattr(lax, "pcast"):
        return lax.pcast(array, axes, to="varying")
    return getattr(lax, "pvary")(array, axes)  # noqa: B009  Only older JAX has it.


def without_constants(closed: Any) -> Any:
    """The jaxpr alone. In newer JAX, `closed.jaxpr` still holds the constants' values."""
    return closed.jaxpr.replace(constvars=closed.jaxpr.constvars)


def rule_names(eqn: Any) -> tuple[str, ...]:
    """The equation's parameters that hold a custom derivative."""
    return _RULES.get(eqn.primitive.name, ())


def rule_source(eqn: Any) -> str:
    """Where the function and the rule of a call with a custom derivative were written."""
    parts = eqn.params["call_jaxpr"].jaxpr, eqn.params[rule_names(eqn)[0]]
    return " and ".join(getattr(part.debug_info, "func_src_info", "") for part in parts)


def has_stock_rule(eqn: Any) -> bool:
    """Whether the equation's custom JVP is sure to be JAX's own, such as that of `logaddexp`.

    The function that `defjvps` makes is JAX's too, but only calls those that it was given.
    """
    info = getattr(eqn.params.get("jvp_jaxpr_fun"), "debug_info", None)
    return is_from_jax(info) and "custom_derivatives.py" not in info.func_src_info  # type: ignore[union-attr]


def called_jaxpr(eqn: Any) -> Any:
    """If the equation only calls a jaxpr on its operands, that jaxpr."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def search_jaxpr(eqn: Any) -> Any:
    """If the equation is newer JAX's `searchsorted`, the jaxpr that it stands for."""
    kind = type(eqn.params.get("_prim"))
    if (kind.__module__, kind.__name__) != ("jax._src.numpy.hijax", "SearchSorted"):
        return None
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))


def scan_operand_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


@functools.cache
def array_primitives() -> frozenset[core.Primitive]:
    """The primitives behind `jax.lax` and `jax.random`, many of which have no public name."""
    packages = ("jax._src.lax.", "jax._src.random", "jax._src.prng")
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(packages)]
    values = (value for module in modules for value in vars(module).values())
    return frozenset(value for value in values if isinstance(value, core.Primitive))


def is_transforming() -> bool:
    """Whether this thread is inside `jit`, `grad` or any other transformation."""
    from jax._src.core import trace_state_clean

    return not trace_state_clean()


def is_from_jax(debug_info: Any) -> bool:
    """Whether the function that a jaxpr or a rule was made from is JAX's own."""
    return f" at {_JAX_FOLDER}/" in (getattr(debug_info, "func_src_info", None) or "")


def has_batching_rule(eqn: Any) -> bool:
    """Whether `vmap` can map the equation."""
    from jax._src.interpreters import batching

    tables = batching.fancy_primitive_batchers, batching.primitive_batchers
    return bool(rule_names(eqn)) or any(isinstance(t, dict) and eqn.primitive in t for t in tables)


def bind(eqn: Any, arguments: Sequence[Any]) -> list[jax.Array]:
    """Runs an equation of a jaxpr on other arguments."""
    if eqn.primitive.name == "pvary":  # The arguments may vary by now.
        missing = [
            tuple(a for a in eqn.params["axes"] if a not in varying_axes(x)) for x in arguments
        ]
        return [make_varying(x, axes) for x, axes in zip(arguments, missing, strict=True)]
    bind_params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = ((), bind_params) if isinstance(bind_params, dict) else bind_params
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*functions, *arguments, **params)
    return results if eqn.primitive.multiple_results else [results]
