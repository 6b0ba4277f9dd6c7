"""Refuses the one restore that would put a stack's cells in each other's places.

`nnx.merge` sorts a state by its paths, drops them, and hands the arrays out in that order. A stack
has "10" before "2", but after `nnx.restore_int_paths` the state has 2 before 10. The stored keys
are fixed and the arrays look alike, so only the arguments of `merge` itself can tell.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Self

import jax

MOST_CELLS_THAT_SORT_ALIKE = 10


@jax.tree_util.register_pytree_node_class
class MergeCheck:
    """A node without arrays, so it is in no state. Flax rebuilds it whenever it merges."""

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, _: None, __: object) -> Self:
        if any(map(_has_renumbered_cells, _states_being_merged())):
            raise ValueError(
                "The state has integer keys under `cells`, as `nnx.restore_int_paths` gives, and "
                "`nnx.merge` would swap the cells of a stack of more than ten. Restore with the "
                "model's own state or pure dictionary as the target, and leave the keys as they "
                "are. `Stack` takes every route."
            )
        return cls()


def _states_being_merged() -> Iterator[object]:
    frame = inspect.currentframe()
    while frame is not None:
        in_flax = frame.f_globals.get("__name__", "").startswith("flax.nnx")
        if in_flax and frame.f_code.co_name == "merge":
            yield frame.f_locals.get("state")
            yield from frame.f_locals.get("states", ())
        frame = frame.f_back


def _has_renumbered_cells(state: object) -> bool:
    if not isinstance(state, Mapping):
        return False
    cells = state.get("cells")
    if isinstance(cells, Mapping):
        eleventh = cells.get(MOST_CELLS_THAT_SORT_ALIKE)
        if isinstance(eleventh, Mapping) and "w_hh" in eleventh:
            return True
    return any(map(_has_renumbered_cells, state.values()))
