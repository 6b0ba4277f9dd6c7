"""Lets `jax.export` serialize programs that take or return the library's named tuples."""

from typing import TypeVar

import jax

T = TypeVar("T", bound=tuple)


def serializable(cls: type[T]) -> type[T]:
    """Registers a public named tuple. Stored programs hold the name, so it leaves out the file."""
    public = [part for part in cls.__module__.split(".") if not part.startswith("_")]
    name = ".".join([*public, cls.__name__])
    return jax.export.register_namedtuple_serialization(cls, serialized_name=name)
