"""Names for the types that cross between parts of the library."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
from jax.typing import ArrayLike

Shape: TypeAlias = tuple[int, ...]

# Containers of arrays, nested in any way. Python's types cannot say more about those.
PyTree: TypeAlias = Any

TreeDef: TypeAlias = Any  # JAX has no name for it that a type checker follows.

# Lengths and flags may also be written as lists.
ArrayOrList: TypeAlias = ArrayLike | Sequence["ArrayOrList"]

Implementation: TypeAlias = Literal["chunked", "cpu", "cuda", "cudnn", "hoisted", "xla"] | None

Activation: TypeAlias = Callable[[jax.Array], jax.Array]

# `(carry, x) -> (carry, y)`, as `lax.scan` takes it.
StepFn: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
