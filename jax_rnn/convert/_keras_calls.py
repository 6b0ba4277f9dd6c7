"""How a functional Keras model records a layer's calls, in the forms of Keras 2 and 3."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_rnn.convert._keras_files import Entry

_DROPS_MASK = re.compile(r"Flatten|Reshape|RepeatVector|\w*(Conv|Pooling)\dD\w*")


def tensors(node: Any) -> Iterator[tuple[str, int]]:
    """The `[layer, call, output]` references other than masks, as (layer, output)."""
    if isinstance(node, Mapping):
        node = [value for key, value in node.items() if key != "mask"]
    if isinstance(node, list | tuple):
        if [type(item) for item in node[:3]] == [str, int, int]:
            yield node[0], node[2]
            node = node[3:]
        for item in node:
            yield from tensors(item)


def passes(node: Any, keyword: str) -> bool:
    """Whether a call gives `keyword` something other than None or False."""
    if isinstance(node, Mapping):
        value = node.get(keyword)
        given = any(value) if isinstance(value, list | tuple) else value
        return bool(given) or passes(list(node.values()), keyword)
    return isinstance(node, list | tuple) and any(passes(item, keyword) for item in node)


def makes_mask(entry: Entry) -> bool:
    """Whether the layer, or the one that it wraps, marks steps to skip."""
    config = entry["config"]
    if entry["class_name"] == "TimeDistributed" and "layer" in config:
        return makes_mask(config["layer"])
    return entry["class_name"] == "Masking" or bool(config.get("mask_zero"))


def drops_mask(entry: Entry) -> bool:
    """Whether it is certain that the layer does not hand a mask on."""
    return _DROPS_MASK.fullmatch(entry["class_name"]) is not None
