"""Reads one named tuple as another by its names, since libraries order a state differently."""

from jax_rnn._base.types import PyTree

_SHORT_NAMES = {"cell": "c", "cell_state": "c", "hidden": "h", "hidden_state": "h"}


def is_named(value: object) -> bool:
    """Whether `value` is a named tuple."""
    return isinstance(value, tuple) and hasattr(value, "_fields")


def as_named(name: str, value: PyTree, kind: PyTree) -> PyTree:
    """Returns a tuple or list as a named tuple of type `kind`. Only a plain one goes by order."""
    if not is_named(value):
        return kind._make(value)
    came, wanted = value._fields, kind._fields
    if set(came) != set(wanted):
        came, wanted = ([_SHORT_NAMES.get(f, f) for f in fields] for fields in (came, wanted))
    if sorted(came) != sorted(wanted) or len(set(came)) < len(came):
        raise TypeError(
            f"`{name}` has the fields {value._fields}, which do not say what stands for each of "
            f"{kind._fields}. Pass a {kind.__name__}."
        )
    return kind._make(value[came.index(field)] for field in wanted)


def named_like(name: str, value: PyTree, like: PyTree) -> PyTree:
    """`as_named` where `like` is a named tuple that `value` can stand for. Otherwise `value`."""
    fits = is_named(like) and isinstance(value, tuple | list) and len(value) == len(like)
    return as_named(name, value, type(like)) if fits else value
