"""Lets `jax.export` serialize programs that take or return the library's types.

Stored programs hold the names that are given here, so a name never changes.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def serializable(name: str) -> Callable[[type[T]], type[T]]:
    """Registers a public named tuple."""
    return functools.partial(jax.export.register_namedtuple_serialization, serialized_name=name)


def static_spec(name: str) -> Callable[[type[T]], type[T]]:
    """Makes a frozen dataclass a pytree with no leaves, which passes through `jax.jit`."""
    return functools.partial(_register_spec, name)


def _register_spec(name: str, cls: type[T]) -> type[T]:
    def refuse(value: object) -> None:
        raise TypeError(
            f"A {cls.__name__} that holds {value!r} cannot be serialized. Let the exported "
            "function close over the spec."
        )

    def write(spec: Any) -> bytes:
        fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
        return json.dumps(fields, default=refuse).encode()

    def read(data: bytes) -> T:
        fields = json.loads(data).items()
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields})

    return jax.export.register_pytree_node_serialization(
        jax.tree_util.register_static(cls),
        serialized_name=name,
        serialize_auxdata=write,
        deserialize_auxdata=read,
    )
