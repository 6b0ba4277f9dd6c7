"""A jaxpr as one flat list of equations, which can be sorted and run in parts."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from jax_rnn._base import compat, custom_rules, tracing
from jax_rnn._base.sharding import vary_like
from jax_rnn._compiler.front import indices, inner_loops, packed
from jax_rnn._engine.devices import SAME_ON_EACH_PLATFORM
from jax_rnn._transforms import autodiff


@dataclasses.dataclass(eq=False)
class Var:
    """A value, with its abstract value, and its content if the jaxpr holds that."""

    aval: Any
    value: Any = None
    integers: np.ndarray | None = None  # If the jaxpr computes it from literals alone.

    @property
    def is_literal(self) -> bool:
        """Whether it is a number that is known now."""
        return isinstance(self.value, np.ndarray) and self.value.ndim == 0


@dataclasses.dataclass(eq=False)
class Equation:
    """One of JAX's equations, on our variables."""

    eqn: Any
    inputs: list[Var]
    outputs: list[Var]
    source: Any  # Where the user's code made it.
    # Indices that are known now, by their place among the operands. They are not in `inputs`.
    indices: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        """The primitive's name."""
        return self.eqn.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        """The primitive's parameters."""
        return self.eqn.params

    @property
    def has_rule(self) -> bool:
        """Whether it is a call with a custom derivative."""
        return custom_rules.has_rule(self.eqn)

    @functools.cached_property
    def acts_at_each_step(self) -> bool:
        """Whether it may hold a rule that is not linear, and so must run just where it stands."""
        return custom_rules.may_be_nonlinear(self.eqn)

    def describe(self) -> str:
        """The operation and its line, for a message."""
        line = source_info_util.summarize(self.source)
        return f"`{self.name}`" + (f" at {line}" if line else "")

    def run(self, *arguments: jax.Array) -> list[jax.Array]:
        """Binds it again, as if from the user's line."""
        with source_info_util.user_context(self.source.traceback):
            return compat.bind(self.eqn, arguments if self.has_rule else self._all(arguments))

    def run_anywhere(self, *arguments: jax.Array) -> list[jax.Array]:
        """Binds it with no regard for the mesh that it was traced on."""
        params = {name: None for name in ("sharding", "out_sharding") if name in self.params}
        results = self.eqn.primitive.bind(*self._all(arguments), **{**self.params, **params})
        return results if self.eqn.primitive.multiple_results else [results]

    def _all(self, arguments: Sequence[jax.Array]) -> list[Any]:
        operands: list[Any] = list(arguments)
        for place, array in self.indices.items():
            operands.insert(place, array)
        return vary_like(operands, operands)


def flatten(
    closed: Any,
    arguments: Sequence[Var],
    *,
    keep_rules: bool,
    source: Any = None,
    keep_packed: bool = False,
) -> tuple[list[Equation], list[Var]]:
    """Returns the equations that the results need, with calls and our own kernels opened up.

    Args:
        closed: A closed jaxpr, or one without constants.
        arguments: Its arguments.
        keep_rules: Whether a call with a custom derivative stays one equation. So then does a
            loop or a linear solve, whose derivatives are yet to be taken too.
        source: Stands for the source of equations that JAX's own code made.
        keep_packed: Whether a product with packed weights is one equation.
    """
    equations: list[Equation] = []
    literals: dict[Hashable, Var] = {}

    def add(eqn: Any, inputs: list[Var], place: Any) -> list[Var]:
        values = [var.value if var.integers is None else var.integers for var in inputs]
        places = range(len(inputs))[indices.OPERANDS.get(eqn.primitive.name, slice(0))]
        is_known = all(indices.is_known(values[n]) for n in places)
        known = {n: np.asarray(values[n]) for n in places if is_known}
        others = [var for n, var in enumerate(inputs) if n not in known]
        outputs = [Var(var.aval, integers=indices.evaluate(eqn, values)) for var in eqn.outvars]
        equations.append(Equation(eqn, others, outputs, place, known))
        return outputs

    def call(closed: Any, arguments: Sequence[Var], outer: Any) -> list[Var]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[var] = Var(var.aval, value)

        def read(atom: Any) -> Var:
            if isinstance(atom, core.Literal):
                value = np.asarray(atom.val, compat.type_of(atom.aval).dtype)
                return literals.setdefault((atom.aval, value.tobytes()), Var(atom.aval, value))
            return known[atom]

        is_users = outer is None or not compat.is_from_jax(jaxpr.debug_info)
        for eqn in jaxpr.eqns:
            inputs, place = list(map(read, eqn.invars)), eqn.source_info if is_users else outer
            inner = packed.opened(eqn, keep_packed=keep_packed) or _inner_jaxpr(eqn, keep_rules)
            if inner is not None:
                outputs = call(inner, inputs[1:] if eqn.primitive.name == "cond" else inputs, place)
            elif keep_rules and (opened := custom_rules.with_closure_as_operands(eqn)):
                closure = [Var(jax.typeof(array), array) for array in opened.closure]
                outputs = call(opened.jaxpr, closure + inputs, place)
            else:
                outputs = add(eqn, inputs, place)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    results = call(closed, arguments, source)
    return needed_for(equations, results), results


def _inner_jaxpr(eqn: Any, keep_rules: bool) -> Any:
    if is_call_with_rule(eqn):
        return None if keep_rules else function_of(eqn)
    if not keep_rules and inner_loops.can_be_unrolled(eqn):
        return inner_loops.unrolled(eqn)
    if eqn.primitive.name == "cond" and _is_same_on_each_platform(eqn):
        return eqn.params["branches"][-1]
    return compat.called_jaxpr(eqn) or compat.search_jaxpr(eqn) or autodiff.defining_jaxpr(eqn)


def is_call_with_rule(eqn: Any) -> bool:
    """Whether it only calls a function, but its derivative is not that function's."""
    return custom_rules.has_rule(eqn) or eqn.primitive.name == "custom_linear_solve"


def function_of(call: Any) -> Any:
    """The jaxpr of such a function, to be translated."""
    if not custom_rules.has_rule(call):
        lengths, solve = call.params["const_lengths"], call.params["jaxprs"].solve

        def run(*operands: jax.Array) -> list[jax.Array]:
            own = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return compat.eval_jaxpr(solve.jaxpr, solve.consts, *own, *operands[sum(lengths) :])

        return jax.make_jaxpr(run)(*(var.aval for var in call.invars))
    function = call.params["call_jaxpr"]
    # Newer JAX has this in the derivative of `erf`, and gains a few last bits with integers.
    if compat.has_stock_rule(call) and function.jaxpr.debug_info.func_name == "exp_neg_sq":
        return jax.make_jaxpr(lambda x: jax.lax.exp(-x * x))(*function.in_avals)
    return function


def _is_same_on_each_platform(cond: Any) -> bool:
    """Whether the default branch stands for all. Only Pallas takes one for "mosaic"."""
    platforms = cond.params.get("branches_platforms")
    is_ours = str(cond.source_info.name_stack).endswith(SAME_ON_EACH_PLATFORM)
    return platforms is not None and (is_ours or platforms == (("mosaic",), None))


def without_repeats(
    equations: Sequence[Equation], results: Sequence[Var]
) -> tuple[list[Equation], list[Var]]:
    """Keeps the first of the equations that compute the same, and have no custom rule."""
    firsts: dict[Hashable, Equation] = {}
    same: dict[Var, Var] = {}
    for equation in equations:
        inputs = [same.get(var, var) for var in equation.inputs]
        what = tracing.describe([*equation.params.items(), *equation.indices.items()])
        is_alone = equation.has_rule or equation.acts_at_each_step
        key = equation if is_alone else (equation.name, what, *inputs)
        first = firsts.setdefault(key, dataclasses.replace(equation, inputs=inputs))
        same.update(zip(equation.outputs, first.outputs, strict=True))
    return list(firsts.values()), [same.get(var, var) for var in results]


def needed_for(
    equations: Sequence[Equation], results: Iterable[Var], given: Iterable[Var] = ()
) -> list[Equation]:
    """The equations that lead to `results` from what is `given`, in order."""
    wanted, known, kept = set(results), set(given), []
    for equation in reversed(equations):
        if any(var in wanted and var not in known for var in equation.outputs):
            kept.append(equation)
            wanted.update(equation.inputs)
    return kept[::-1]


def reached_by(equations: Sequence[Equation], sources: Iterable[Var]) -> list[Equation]:
    """The equations that depend on any of the sources, in order."""
    reached, kept = set(sources), []
    for equation in equations:
        if not reached.isdisjoint(equation.inputs):
            kept.append(equation)
            reached.update(equation.outputs)
    return kept


def free_vars(equations: Sequence[Equation], results: Iterable[Var] = ()) -> list[Var]:
    """What the equations and the results use, and the equations do not make. Literals are not."""
    made = {var for equation in equations for var in equation.outputs}
    used = [*(var for equation in equations for var in equation.inputs), *results]
    return [var for var in dict.fromkeys(used) if var not in made and not var.is_literal]


def run(equations: Sequence[Equation], known: Mapping[Var, Any]) -> Callable[[Var], Any]:
    """Runs the equations, and returns a way to read any variable."""
    values = dict(known)

    def read(var: Var) -> Any:
        return values[var] if var.value is None or var in values else var.value

    for equation in equations:
        results = equation.run(*map(read, equation.inputs))
        values.update(zip(equation.outputs, results, strict=True))
    return read
