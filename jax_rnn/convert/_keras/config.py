"""What a layer's configuration says of it and of its calls, in the forms of Keras 2 and 3."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_rnn.convert._keras.cells import GATES
from jax_rnn.convert._keras.files import Entry
from jax_rnn.convert._keras.live import PACKAGES

_DROPS_MASK = re.compile(r"Flatten|Reshape|RepeatVector|\w*(Conv|Pooling)\dD\w*")


def class_name(entry: Entry) -> str:
    """The class, marked if it only shares its name with one of Keras's."""
    module = entry.get("module", "keras") or ""
    is_from_keras = module.partition(".")[0] in PACKAGES
    return entry["class_name"] if is_from_keras else f"custom {entry['class_name']}"


def layer_name(entry: Entry) -> str:
    return entry.get("name") or entry["config"].get("name", "")


def wraps_cell(kind: str, config: Any) -> bool:
    if kind in ("RNN", "StackedRNNCells"):
        return True
    return "go_backwards" in config and ("units" in config or "cell" in config)


def cell_entries(entry: Entry) -> Iterator[Entry]:
    kind, config = class_name(entry), entry["config"]
    if kind == "StackedRNNCells":
        for cell in config["cells"]:
            yield from cell_entries(cell)
    elif "cell" in config and (kind == "RNN" or kind in GATES):
        yield from cell_entries(config["cell"])
    else:
        yield entry


def doubts_within(entry: Entry) -> Iterator[str]:
    """What was noted of a live layer, and of the layers and cells that it wraps."""
    config = entry["config"]
    yield from entry.get("doubts", ())
    wrapped = [config[key] for key in ("layer", "backward_layer", "cell") if config.get(key)]
    for inner in (*wrapped, *config.get("cells", ())):
        yield from doubts_within(inner)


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
        is_set = any(value) if isinstance(value, list | tuple) else value
        return bool(is_set) or passes(list(node.values()), keyword)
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
