"""Reads one named tuple as another by its names, since libraries order a state differently."""

from jax_rnn._base.types import PyTree

_SHORT_NAMES = {"cell": "c", "cell_state": "c", "hidden": "h", "hidden_state": "h"}


def is_named(value: object) -> bool:
    """Whether `value` is a named tuple."""
    return isinstance(value, tuple) and hasattr(value, "_fields")


def as_named(name: str, given: PyTree, kind: PyTree) -> PyTree:
    """Returns a tuple or list as a named tuple of type `kind`. Only a plain one goes by order."""
    if not is_named(given):
        return kind._make(given)
    came, wanted = given._fields, kind._fields
    if set(came) != set(wanted):
        came, wanted = ([_SHORT_NAMES.get(f, f) for f in fields] for fields in (came, wanted))
    if sorted(came) != sorted(wanted) or len(set(came)) < len(came):
        raise TypeError(
            f"`{name}` has the fields {given._fields}, which do not say what stands for each of "
            f"{kind._fields}. Pass a {kind.__name__}."
        )
    return kind._make(given[came.index(field)] for field in wanted)


def named_like(name: str, given: PyTree, like: PyTree) -> PyTree:
    """`as_named` where `like` is a named tuple that `given` can stand for. Otherwise `given`."""
    fits = is_named(like) and isinstance(given, tuple | list) and len(given) == len(like)
    return as_named(name, given, type(like)) if fits else given
