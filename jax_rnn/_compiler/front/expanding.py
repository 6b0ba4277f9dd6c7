"""Rewrites the carry's path before it is sorted, so that the sorting sees inside some equations."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import lax
from jax.extend import source_info_util

from jax_rnn._base.tracing import nested_equations
from jax_rnn._base.types import PyTree
from jax_rnn._compiler.emitter import MOST_NODES, Target, Unsupported
from jax_rnn._compiler.front import complex_pairs, equations, inner_loops, row_numbers
from jax_rnn._compiler.front.complex_pairs import Pair, is_complex
from jax_rnn._compiler.front.equations import Equation, Var
from jax_rnn._compiler.ir import nodes as ir

# The equations that replace one, and what stands for its results.
_Expansion: TypeAlias = tuple[list[Equation], list[Var]]


class Step(NamedTuple):
    """A step's equations, and the variables at their ends."""

    equations: list[Equation]
    carry: list[Var]
    timed: list[Var]  # The other arguments that differ from step to step.
    results: list[Var]  # The new carry comes first.

    def on_the_path(self) -> list[Equation]:
        """Those between the old carry and the new."""
        reached = equations.reached_by(self.equations, self.carry)
        return equations.needed_for(reached, self.results[: len(self.carry)])


def expanded(step: Step, target: Target) -> Step:
    """Writes out loops, pairs row numbers, parts convolutions and takes complex numbers apart."""
    keep_packed = ir.PackedProduct in target.extras

    def unroll(loop: Equation) -> _Expansion:
        closed = inner_loops.unrolled(loop.eqn)
        return equations.flatten(
            closed, loop.inputs, keep_rules=True, source=loop.source, keep_packed=keep_packed
        )

    while loops := [e for e in step.on_the_path() if inner_loops.can_be_unrolled(e.eqn)]:
        step = _replaced(step, loops, unroll)
        if len(step.on_the_path()) > MOST_NODES:
            raise Unsupported(f"the step has more than {MOST_NODES} operations")
    step = _with_row_numbers_paired(step)
    if ir.ProductOfParts not in target.extras:  # That does one deep product faster than two.
        step = _with_convolutions_parted(step)
    if any(is_complex(var.aval) for e in step.on_the_path() for var in e.outputs):
        step = _with_pairs(step)
    return step


def check_rounding_reaches_products(step: Step) -> None:
    """`product_dtype` rounds only plain products of floats, where an emitter would round all."""
    path = step.on_the_path()
    has_pairs = any(is_complex(var.aval) for equation in path for var in equation.outputs)
    for equation in step.equations if has_pairs else path:
        inner = {eqn.primitive.name for eqn in nested_equations([equation.eqn])}
        is_hidden = equation.name == "scan" or is_complex(equation.outputs[0].aval)
        if "conv_general_dilated" in inner or (is_hidden and "dot_general" in inner):
            raise Unsupported(
                f"{equation.describe()} has products that `product_dtype` does not round"
            )


def _replaced(
    step: Step, chosen: Iterable[Equation], expand: Callable[[Equation], _Expansion]
) -> Step:
    same: dict[Var, Var] = {}
    chosen, kept = set(chosen), []
    for old in step.equations:
        equation = dataclasses.replace(old, inputs=[same.get(var, var) for var in old.inputs])
        added, results = expand(equation) if old in chosen else ([equation], old.outputs)
        kept += added
        same.update(zip(old.outputs, results, strict=True))
    results = [same.get(var, var) for var in step.results]
    return step._replace(equations=equations.needed_for(kept, results), results=results)


def _inlined(
    function: Callable[..., PyTree], place: Equation, *arguments: PyTree
) -> tuple[list[Equation], PyTree]:
    """The equations of a function of trees of variables, as if written where `place` was."""
    types = jax.tree.map(lambda var: var.aval, arguments)
    with source_info_util.user_context(place.source.traceback):
        closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*types)
    added, results = equations.flatten(
        closed, jax.tree.leaves(arguments), keep_rules=True, source=place.source
    )
    return added, jax.tree.unflatten(jax.tree.structure(shapes), results)


def _with_row_numbers_paired(step: Step) -> Step:
    makers = {var: equation for equation in step.equations for var in equation.outputs}
    found = {e: pairing for e in step.on_the_path() if (pairing := row_numbers.find(e, makers))}
    by_result = {equation.outputs[0]: pairing for equation, pairing in found.items()}

    def pair(each: Equation) -> _Expansion:
        paired = functools.partial(row_numbers.paired, each, by_result[each.outputs[0]])
        return _inlined(paired, each, *each.inputs)

    return _replaced(step, found, pair) if found else step


def _with_convolutions_parted(step: Step) -> Step:
    """A convolution of `[x, h]` becomes one of each, so that the first can go before the loop."""
    path = step.on_the_path()
    makers = {var: equation for equation in path for var in equation.outputs}

    def pieces_of(convolution: Equation) -> Sequence[Var]:
        join, params = makers.get(convolution.inputs[0]), convolution.params
        if join is None or join.name != "concatenate":
            return []
        is_of_features = join.params["dimension"] == params["dimension_numbers"].lhs_spec[1]
        has_groups = params["feature_group_count"] * params["batch_group_count"] > 1
        has_inputs = any(var not in makers and var not in step.carry for var in join.inputs)
        # In a narrow type, rounding each part would show.
        is_wide = convolution.outputs[0].aval.dtype.itemsize >= 4
        return join.inputs if is_of_features and has_inputs and is_wide and not has_groups else []

    def in_parts(convolution: Equation, pieces: list[jax.Array], kernel: jax.Array) -> PyTree:
        of_input, of_kernel, _ = convolution.params["dimension_numbers"]
        kernels = lax.split(kernel, [piece.shape[of_input[1]] for piece in pieces], of_kernel[1])
        terms = itertools.chain(*map(convolution.run, pieces, kernels))
        return [functools.reduce(lax.add, terms)]

    def part(each: Equation) -> _Expansion:
        pieces = list(pieces_of(each))
        return _inlined(functools.partial(in_parts, each), each, pieces, each.inputs[1])

    # One at a time, since each renames variables.
    first = next((e for e in path if e.name == "conv_general_dilated" and pieces_of(e)), None)
    return step if first is None else _with_convolutions_parted(_replaced(step, [first], part))


def _with_pairs(step: Step) -> Step:
    """Each complex result is also made whole again, for readers that have no rule for pairs."""
    pairs: dict[Var, Pair] = {}

    def expand(equation: Equation) -> _Expansion:
        added: list[Equation] = []

        def inline(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
            more, results = _inlined(function, equation, *arguments)
            added.extend(more)
            return results

        for var in equation.inputs:
            if is_complex(var.aval) and var not in pairs:
                pairs[var] = inline(complex_pairs.as_pairs, var)
        operands = [pairs.get(var, var) for var in equation.inputs]
        results = inline(functools.partial(complex_pairs.apply, equation), *operands)
        whole = inline(complex_pairs.as_complex, results)
        pairs.update((w, r) for w, r in zip(whole, results, strict=True) if isinstance(r, Pair))
        return added, whole

    timed = equations.reached_by(step.equations, [*step.carry, *step.timed])
    moves = [equation for equation in step.equations if equation.name in complex_pairs.MOVES]
    return _replaced(step, filter(complex_pairs.has_rule, [*timed, *moves]), expand)
