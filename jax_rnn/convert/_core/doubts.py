"""Signs that a source computes more than a stock cell does, each as the text of a message."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from jax_rnn.convert._core.arrays import Deferred, as_weights

COMPARE = "Compare the outputs on real inputs."
_STATE_NAME = re.compile(
    r"_?(?:[hc]_?0|(?:hidden|cell|state|carry)_?0"
    r"|(?:learned_)?init(?:ial)?_(?:[hc]x?|hidden|cell|state|carry)\w*"
    r"|(?:[hc]|hidden|cell|state|carry)_init)"
)


class Difference(str):
    """A doubt that is certain: the source computes something else, so `strict` refuses it."""


def is_from(cls: type, *packages: str) -> bool:
    """Whether one of `packages`, or a module inside it, defines the class."""
    return f"{cls.__module__}.".startswith(tuple(f"{package}." for package in packages))


def inherits(value: object, name: str, *packages: str) -> bool:
    """`isinstance`, for a framework that need not be installed."""
    return any(base.__name__ == name and is_from(base, *packages) for base in type(value).__mro__)


def own_code(name: str, module: object, methods: Iterable[str], *packages: str) -> Iterator[str]:
    """A warning if `module` has one of `methods` from elsewhere than `packages`."""
    for method in methods:
        owner = next((base for base in type(module).__mro__ if method in vars(base)), object)
        patched = method in getattr(module, "__dict__", ())
        if patched or (owner is not object and not is_from(owner, *packages)):
            yield (
                f"{name or 'source'!r} is a {type(module).__name__} with a `{method}` of its own, "
                f"which is not converted: the result has the stock equations. {COMPARE}"
            )
            return


def unused_arrays(name: str, leaves: Mapping[str, Any]) -> Iterator[Difference]:
    """The arrays among `leaves`, if any, which a cell holds and conversion left out."""
    names = [
        k for k, leaf in leaves.items() if isinstance(leaf, Deferred) or hasattr(leaf, "shape")
    ]
    if names:
        yield Difference(
            f"{name or 'source'!r} also holds {sorted(names)[:8]}, which the stock equations do "
            f"not use and the result leaves out. {COMPARE}"
        )


def other_start(name: str, cause: str) -> Difference:
    """What is said of an RNN that does not start from zeros."""
    return Difference(
        f"{name or 'source'!r} {cause}. Parameters hold no initial state, and jax_rnn.rnn starts "
        "from zeros unless it is given `carry`."
    )


def stored_states(name: str, leaves: Mapping[str, Any], separator: str) -> Iterator[Difference]:
    """An array beside the RNN, if any, that is named like an initial state and is not zeros."""
    parent = name[: name.rfind(separator) + 1]
    for key, leaf in leaves.items():
        beside = key.startswith(parent) and _STATE_NAME.fullmatch(key[len(parent) :])
        if beside and may_be_nonzero(leaf):
            yield other_start(name, f"has {key!r} beside it, which looks like its initial state")
            return


def may_be_nonzero(value: Any) -> bool:
    """Whether this is a floating array that is not known to be zeros."""
    try:
        array = as_weights("state", value)
    except ValueError:
        return False
    return isinstance(array, jax.core.Tracer) or bool(array.any())
