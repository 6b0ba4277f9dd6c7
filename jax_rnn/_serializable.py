"""Lets `jax.export` serialize programs that take or return the library's types."""

import dataclasses
import json
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def _name(cls: type) -> str:
    """Stored programs hold it, so it leaves out the private file that defines the class."""
    public = [part for part in cls.__module__.split(".") if not part.startswith("_")]
    return ".".join([*public, cls.__name__])


def serializable(cls: type[T]) -> type[T]:
    """Registers a public named tuple."""
    return jax.export.register_namedtuple_serialization(cls, serialized_name=_name(cls))


def static_spec(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass a pytree with no leaves, which passes through `jax.jit`."""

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
        serialized_name=_name(cls),
        serialize_auxdata=write,
        deserialize_auxdata=read,
    )
