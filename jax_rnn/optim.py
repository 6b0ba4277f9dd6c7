"""Optax transforms on flat parameter vectors.

Optax takes each leaf for a layer, and a flat vector is one leaf of rank 1. Transforms that look at
norms or ranks (`lamb`, `adafactor`, `muon`, masked weight decay) then silently compute something
else. Under `as_tree` they see the real matrices and biases.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import jax

from jax_rnn._base.optional import require
from jax_rnn._base.types import PyTree, TreeDef
from jax_rnn._spec import Spec
from jax_rnn._weights.flat import from_flat, spec_of_flat, to_flat
from jax_rnn._weights.trees import param_types

if TYPE_CHECKING:
    import optax
else:
    optax = require("optax", "optax")

__all__ = ["as_tree"]


class HasSpec(Protocol):
    """A module of `jax_rnn.nnx` or `jax_rnn.linen`."""

    @property
    def spec(self) -> Spec | Callable[[int], Spec]: ...


FlatLayer: TypeAlias = Spec | Callable[[int], Spec] | HasSpec


def as_tree(
    transform: optax.GradientTransformation | optax.MultiSteps,
    layers: FlatLayer | Mapping[str, FlatLayer],
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax transform so that it sees each flat vector as the stack's tree of arrays.

    Parameters, gradients and updates stay flat. The result equals that of `transform` on the tree
    that `from_flat` gives, in which the gates of a cell are stacked in one matrix. Masks and labels
    inside `transform` address that tree, and the optimizer state has its shape.

    The vector is the parameters' only leaf, or else the only leaf named `flat`. For any other case,
    give `layers` as a mapping from paths to layers, such as `{"encoder/rnn": spec}`. A path is a
    run of keys, attribute names or indices that leads to exactly one leaf.

    Args:
        transform: Any optax transform, chains, `MultiSteps` and `lookahead` included.
        layers: What the vector holds: a spec, a module of `jax_rnn.nnx` or `jax_rnn.linen`, or a
            function from the input size to a spec, such as `partial(LSTMSpec, hidden_size=64)`.
            With a function or a Linen module, the input size follows from the vector's length.

    Returns:
        A transform for the parameters as they are stored. Extra arguments of `update` are passed
        on; `grad` and `value_fn`, which line searches take, are converted too. The gradient that
        a line search keeps in its state stays flat, for `optax.value_and_grad_from_state`.

    Raises:
        ValueError: From `init` and `update`, if a path matches no leaf or several, or if a
            vector's length does not fit its layer.

    Examples:
        This decays the matrices of a flat vector, and spares its biases.

        >>> import jax, jax.numpy as jnp, jax_rnn, optax
        >>> from jax_rnn.optim import as_tree
        >>> def matrices(params):
        ...     return jax.tree.map(lambda leaf: leaf.ndim == 2, params)
        >>> decay = as_tree(optax.add_decayed_weights(0.5, matrices), jax_rnn.ElmanSpec(2, 1))
        >>> flat = jnp.ones(5)
        >>> updates, _ = decay.update(jnp.zeros(5), decay.init(flat), flat)
        >>> updates.tolist()
        [0.5, 0.5, 0.5, 0.0, 0.0]
    """
    if isinstance(transform, optax.MultiSteps):
        transform = optax.GradientTransformationExtraArgs(transform.init, transform.update)
    if not isinstance(transform, optax.GradientTransformation):
        raise TypeError(
            f"as_tree: `transform` must be an optax transform such as optax.adam(1e-3), "
            f"got {type(transform).__name__}."
        )
    inner = optax.with_extra_args_support(transform)
    by_path = layers if isinstance(layers, Mapping) and layers else {None: layers}
    sources = {path: _spec_source(layer) for path, layer in by_path.items()}

    def init(params: PyTree) -> optax.OptState:
        layout = _Layout.of(params.fast if _is_lookahead(params) else params, sources)
        return layout.collapse_kept_gradients(inner.init(layout.expand(params)))

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        layout = _Layout.of(updates, sources)
        if extra.get("grad") is not None:
            extra["grad"] = layout.expand(extra["grad"])
        if extra.get("value_fn") is not None:
            extra["value_fn"] = layout.on_expanded(extra["value_fn"])
        expanded = None if params is None else layout.expand(params)
        state = layout.expand_kept_gradients(state)
        updates, state = inner.update(layout.expand(updates), state, expanded, **extra)
        return layout.collapse(updates), layout.collapse_kept_gradients(state)

    return optax.GradientTransformationExtraArgs(init, update)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Which leaves of a tree are flat vectors, and of which networks."""

    structure: Any
    # By leaf index: the spec, and the structure of the Flax box around the vector, if any.
    vectors: dict[int, tuple[Spec, Any]]

    @classmethod
    def of(cls, tree: Any, sources: Mapping[Any, Any]) -> _Layout:
        entries, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_nnx_variable)
        names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in entries]
        vectors: dict[int, tuple[Spec, Any]] = {}
        for path, source in sources.items():
            index = _find_leaf(names, path)
            if index in vectors:
                raise ValueError(
                    f"as_tree: two paths in `layers` lead to the leaf {names[index]!r}. Remove one."
                )
            (vector,), box = jax.tree.flatten(entries[index][1])
            name = f"params[{names[index]!r}]" if names[index] else "params"
            vectors[index] = (spec_of_flat(source, vector, name), box)
        return cls(structure, vectors)

    def expand(self, tree: PyTree) -> PyTree:
        if _is_lookahead(tree):
            return optax.LookaheadParams(*map(self.expand, tree))
        leaves, structure = jax.tree.flatten(tree, is_leaf=_is_nnx_variable)
        for index, (spec, _) in self.vectors.items():
            (vector,) = jax.tree.leaves(leaves[index])
            leaves[index] = from_flat(spec, vector)
        return jax.tree.unflatten(structure, leaves)

    def collapse(self, tree: PyTree) -> PyTree:
        if _is_lookahead(tree):
            return optax.LookaheadParams(*map(self.collapse, tree))
        leaves = self.structure.flatten_up_to(tree)
        for index, (spec, box) in self.vectors.items():
            leaves[index] = box.unflatten([to_flat(spec, leaves[index])])
        return self.structure.unflatten(leaves)

    def expand_kept_gradients(self, state: optax.OptState) -> optax.OptState:
        return _map_kept_gradients(self.expand, self.structure, state)

    def collapse_kept_gradients(self, state: optax.OptState) -> optax.OptState:
        leaves: list[PyTree] = [0] * self.structure.num_leaves
        for index, (spec, _) in self.vectors.items():
            leaves[index] = param_types(spec)
        expanded = jax.tree.structure(self.structure.unflatten(leaves))
        return _map_kept_gradients(self.collapse, expanded, state)

    def on_expanded(self, function: Any) -> Any:
        @functools.wraps(function)  # optax picks the keywords to pass by the signature
        def wrapped(tree: Any, *args: Any, **kwargs: Any) -> Any:
            return function(self.collapse(tree), *args, **kwargs)

        return wrapped


def _is_lookahead(tree: PyTree) -> bool:
    """`lookahead` has two copies of the parameters and of their updates, but one gradient."""
    return isinstance(tree, optax.LookaheadParams)


def _map_kept_gradients(
    convert: Callable[[PyTree], PyTree], structure: TreeDef, state: optax.OptState
) -> optax.OptState:
    """Converts each gradient of this structure that a line search keeps for the caller's loop."""

    def is_search(node: object) -> bool:
        kinds = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
        return isinstance(node, kinds)

    def converted(node: PyTree) -> PyTree:
        if is_search(node) and jax.tree.structure(node.grad, _is_nnx_variable) == structure:
            return node._replace(grad=convert(node.grad))
        return node

    return jax.tree.map(converted, state, is_leaf=is_search)


def _is_nnx_variable(node: Any) -> bool:
    """`nnx.Optimizer` needs one array in each variable, so a vector's box is replaced with it."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def _spec_source(layer: object) -> Spec | Callable[[int], Spec]:
    """Returns a spec, or a function from the input size to one."""
    source = getattr(layer, "_spec_of_shapes", None) or getattr(layer, "spec", layer)
    if not isinstance(source, Spec) and not callable(source):
        raise TypeError(
            "as_tree: `layers` must be a spec, a jax_rnn module, a function from the input size "
            f"to a spec, or a mapping from paths to these; got {type(layer).__name__}."
        )
    return source


def _find_leaf(names: list[str], path: Any) -> int:
    if path is None and len(names) == 1:
        return 0
    wanted = "flat" if path is None else str(path).strip("/")
    exact = [index for index, name in enumerate(names) if name == wanted]
    found = [index for index, name in enumerate(names) if f"/{wanted}/" in f"/{name}/"]
    if path is not None and exact:
        found = exact
    if len(found) != 1:
        listed = [names[index] for index in found] or names
        raise ValueError(
            f"as_tree: the path {wanted!r} must lead to one flat vector, but matches {len(found)} "
            f"leaves. Pass `layers` as {{path: layer}}, with paths from {listed}."
        )
    return found[0]
