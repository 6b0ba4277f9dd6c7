"""Live Linen and NNX modules: their parameters, and what only their attributes and classes show."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn._base.optional import require
from jax_rnn.convert._core.arrays import flatten, join_name, with_slashes
from jax_rnn.convert._core.doubts import (
    COMPARE,
    Difference,
    inherits,
    may_be_nonzero,
    other_start,
    own_code,
)
from jax_rnn.convert._core.stack import Cell

_STOCK = (
    "flax.linen.recurrent",
    "flax.linen.combinators",
    "flax.linen.module",
    "flax.nnx",
    "jax_rnn",
)
_WRAPPERS = ("RNN", "Bidirectional", "Sequential")
_NORMS = ("WeightNorm", "SpectralNorm")
_IDLE_TRANSFORMS = ("Checkpoint", "Jit")  # How the classes from `nn.remat` and `nn.jit` begin.


def is_a(value: object, name: str) -> bool:
    """Whether `value` is the module of that name, Flax's or ours."""
    return inherits(value, name, "flax", "jax_rnn")


def is_module(value: object) -> bool:
    return is_a(value, "Module")


def _is_linen(value: object) -> bool:
    return inherits(value, "Module", "flax.linen")


def open_modules(tree: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tree's leaves with its modules' parameters among them, and the modules, both by path."""
    if _is_linen(tree) and tree.scope is None:
        raise TypeError(
            f"`source` is an unbound {type(tree).__name__}, which holds no parameters. Pass "
            "module.bind(variables), or the variables."
        )
    leaves, modules = {}, {}
    for root, leaf in flatten(tree, "/", is_leaf=is_module).items():
        inner: dict[tuple[Any, ...], Any] = {}
        if _is_linen(leaf):
            _collect_linen(leaf, leaf.path if leaf.scope else (), inner)
            leaf = leaf.variables.get("params", {}) if leaf.scope else {}
        elif is_module(leaf):
            nnx = require("flax.nnx", "flax")
            inner = {path: node for path, node in nnx.iter_graph(leaf) if is_module(node)}
            leaf = nnx.state(leaf, nnx.Not(nnx.RngState))
        leaves.update({join_name(root, name): array for name, array in flatten(leaf, "/").items()})
        for path, module in inner.items():
            modules[with_slashes(join_name(root, *map(str, path)))] = module
    return leaves, modules


def _collect_linen(module: Any, root: tuple[str, ...], by_path: dict[tuple[str, ...], Any]) -> None:
    if (
        module.scope is None
        or module.path[: len(root)] != root
        or module.path[len(root) :] in by_path
    ):
        return
    by_path[module.path[len(root) :]] = module
    module._try_setup()  # Submodules made in `setup` become attributes only once it has run.
    for name, value in list(vars(module).items()):
        for child in jax.tree.leaves(value, is_leaf=_is_linen):
            if name != "parent" and _is_linen(child):
                _collect_linen(child, root, by_path)


def _runners(module: Any, modules: Mapping[str, Any]) -> dict[str, Any]:
    """The `RNN`s whose cell is `module`. Linen copies modules, so there the path decides."""

    def same(cell: Any) -> bool:
        if _is_linen(cell) and _is_linen(module):
            return cell.scope is not None and cell.path == module.path
        return cell is module

    return {path: rnn for path, rnn in modules.items() if is_a(rnn, "RNN") and same(rnn.cell)}


def as_run(name: str, cells: list[Cell], modules: Mapping[str, Any]) -> list[Cell]:
    """The cell in the direction in which an `RNN` runs it."""
    for rnn in _runners(modules.get(name), modules).values():
        if rnn.reverse:
            flips = None if rnn.keep_order else "reverse=True without keep_order"
            return [cell.reversed(flips_time=flips) for cell in cells]
    return cells


def module_doubts(name: str, modules: Mapping[str, Any]) -> Iterator[str]:
    """Warnings about the live cell at `name`, its layers, and the wrappers around it."""
    around = {p: m for p, m in modules.items() if not p or f"{name}/".startswith(f"{p}/")}
    if "layer_instance" in name.split("/") or any(
        is_a(m, n) for m in around.values() for n in _NORMS
    ):
        yield Difference(
            f"{name!r} is inside a WeightNorm or SpectralNorm, and the result has its weights as "
            f"they are stored, before that rescales them. {COMPARE}"
        )
    if name not in modules:
        if around:
            yield (
                f"{name!r} is made in a compact method, which hides its class, `reverse`, "
                "`gate_fn` and `activation_fn`. Flax's defaults stand for those that are not "
                "given. To convert without this warning, pass the variables."
            )
        return
    cell = modules[name]
    runners = _runners(cell, modules)
    wrappers = {p: m for p, m in around.items() if any(is_a(m, kind) for kind in _WRAPPERS)}
    layers = {p: m for p, m in modules.items() if p and p.rpartition("/")[0] == name}
    for path, module in {name: cell, **layers, **runners, **wrappers}.items():
        yield from _own_code(path, module)
    if len({bool(rnn.reverse) for rnn in runners.values()}) > 1:
        yield f"{name!r} is run both ways, by {list(runners)}, and the spec has reverse=True."
    if not _starts_from_zeros(getattr(cell, "carry_init", None)):
        yield other_start(name, "has a `carry_init` that does not give zeros")


def _own_code(path: str, module: Any) -> Iterator[str]:
    cls, stock = type(module), _STOCK
    if cls.__name__.startswith(_IDLE_TRANSFORMS) and cls.__name__.endswith(
        cls.__bases__[0].__name__
    ):
        stock = (*stock, "flax.linen.transforms")  # type: ignore[assignment]
    return own_code(path, module, ["__call__", "initialize_carry"], *stock)


def _starts_from_zeros(carry_init: Any) -> bool:
    if carry_init in (None, jax.nn.initializers.zeros):
        return True
    try:
        with jax.ensure_compile_time_eval():
            return not may_be_nonzero(carry_init(jax.random.key(0), (2, 2), jnp.float32))
    except (TypeError, ValueError):  # It serves only its own shape.
        return False
