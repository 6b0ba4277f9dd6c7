"""A JAX primitive over pytrees that has a definition in plain JAX to fall back on."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_rnn._base import compat
from jax_rnn._transforms.groups import Mapped

Rule = Callable[..., Any]


class TreePrimitive:
    """Rules take `(static, *arguments)`, where `static` is hashable and arguments are pytrees.

    Args:
        name: The primitive's name in a jaxpr.
        types: Gives the results' abstract values from the arguments'.
        definition: Computes the results in plain JAX. Derivatives come from it.
        batch: Takes `(static, size, *arguments)` with `Mapped` leaves, and returns
            results with the mapped axis first.
        lower: Takes `(context, platform, static, *argument_types)`, and returns the function of
            `(static, *arguments)` to compile.
    """

    def __init__(
        self, name: str, *, types: Rule, definition: Rule, batch: Rule, lower: Rule
    ) -> None:
        self._types, self._definition, self._batch, self._lower = types, definition, batch, lower
        self.primitive = primitive = core.Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(functools.partial(_flat_call, types))
        ad.primitive_jvps[primitive] = self.jvp_by_definition
        batching.fancy_primitive_batchers[primitive] = self._batching_rule
        for platform in ("cpu", "cuda", None):
            rule = functools.partial(self._lowering_rule, platform)
            # JAX refuses rules for a platform whose plugin it has never heard of.
            with contextlib.suppress(NotImplementedError):
                mlir.register_lowering(primitive, rule, platform=platform)

        @functools.partial(jax.jit, static_argnames=("tree", "static"))
        def compiled(*leaves: Any, tree: Any, static: Any) -> Any:
            return primitive.bind(*leaves, tree=tree, static=static)

        self._compiled = compiled

    def __call__(self, static: Any, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        results = self.primitive.bind(*leaves, tree=tree, static=static)
        structure = jax.tree.structure(self._types(static, *jax.tree.map(jax.typeof, arguments)))
        return jax.tree.unflatten(structure, results)

    def _run_eagerly(self, *leaves: Any, **params: Any) -> Any:
        # On finding a NaN, `jit` would call this again to look for its source, without end.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = self._compiled(*leaves, **params)
        checks = {"nan": jnp.isnan} if jax.debug_nans.value else {}
        checks |= {"inf": jnp.isinf} if jax.debug_infs.value else {}
        for kind, check in checks.items():
            if any(check(result).any() for result in results):
                raise FloatingPointError(
                    f"invalid value ({kind}) encountered in {self.primitive.name}. To find the "
                    'operation, pass implementation="xla" under jax.disable_jit().'
                )
        return results

    def flat_definition(self, **params: Any) -> Rule:
        """The definition, as a function of the primitive's operands."""
        return functools.partial(_flat_call, self._definition, **params)

    def jvp_by_definition(self, primals: Any, tangents: Any, **params: Any) -> Any:
        """A JVP rule on flat lists, as JAX calls it."""
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

        def of_moving(*values: Any) -> list[Any]:
            by_number = dict(zip(moving, values, strict=True))
            leaves = [by_number.get(i, primal) for i, primal in enumerate(primals)]
            return self.flat_definition(**params)(*leaves)

        results, changes = jax.jvp(
            of_moving, [primals[i] for i in moving], [tangents[i] for i in moving]
        )
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        pairs = zip(changes, zeros, strict=True)
        return results, [zero if c.dtype == jax.dtypes.float0 else c for c, zero in pairs]

    def _batching_rule(
        self, axis_data: Any, leaves: Any, axes: Any, *, tree: Any, static: Any
    ) -> Any:
        if all(axis is None for axis in axes):
            results = self.primitive.bind(*leaves, tree=tree, static=static)
            return results, [None] * len(results)
        if jax.export.is_symbolic_dim(axis_data.size) or axis_data.size == 0:
            definition = self.flat_definition(tree=tree, static=static)
            results = jax.vmap(definition, in_axes=tuple(axes))(*leaves)
        else:
            mark = functools.partial(Mapped, mesh_axis=axis_data.explicit_mesh_axis)
            mapped = self._batch(static, axis_data.size, *tree.unflatten(map(mark, leaves, axes)))
            results = jax.tree.leaves(mapped)
        return results, [0] * len(results)

    def _lowering_rule(
        self, platform: Any, context: Any, *values: Any, tree: Any, static: Any
    ) -> Any:
        platform = platform or (context.platforms or context.module_context.platforms)[0]
        function = self._lower(
            context, platform, static, *jax.tree.unflatten(tree, context.avals_in)
        )
        flat = functools.partial(_flat_call, function, tree=tree, static=static)
        with compat.partitioners_kept_by_name(context):
            return mlir.lower_fun(flat, multiple_results=True)(context, *values)


def _flat_call(function: Rule, *leaves: Any, tree: Any, static: Any) -> list[Any]:
    return jax.tree.leaves(function(static, *jax.tree.unflatten(tree, leaves)))
