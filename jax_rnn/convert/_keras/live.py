"""Live Keras layers, described as Keras's files describe them. Keras is not imported."""

import sys
from typing import Any

from jax_rnn.convert._core.arrays import flatten
from jax_rnn.convert._core.doubts import is_from, may_be_nonzero, other_start, own_code
from jax_rnn.convert._keras.files import WEIGHT_NAMES, Entry, Saved

PACKAGES = ("keras", "tf_keras", "tensorflow")
_SETTINGS = (
    *("name", "units", "use_bias", "reset_after", "activation", "recurrent_activation"),
    *("merge_mode", "return_sequences", "go_backwards", "time_major", "mask_zero"),
)
_WITH_WEIGHTS = ("LSTMCell", "GRUCell", "SimpleRNNCell", "CuDNNLSTM", "CuDNNGRU")
# What a subclass may replace while it keeps `call`.
_IN_A_CALL = (
    *("__call__", "inner_loop", "get_initial_state", "_process_inputs"),
    *("_compute_carry_and_output", "_compute_carry_and_output_fused"),
)


def is_live(source: Any) -> bool:
    return hasattr(source, "get_weights") and hasattr(source, "get_config")


def load(layer: Any) -> Saved:
    """A layer's configuration, with its cells' weights in it."""
    package = _stock_class(layer).__module__.partition(".")[0]
    return Saved({}, _describe(layer), sys.modules[package].__version__)


def _stock_class(layer: Any) -> Any:
    return next(base for base in type(layer).__mro__ if is_from(base, *PACKAGES))


def _describe(layer: Any) -> Entry:
    """It is read from attributes, because not every layer has a configuration."""
    stock = _stock_class(layer)
    class_name = (
        stock.__name__ if type(layer).call is stock.call else f"custom {type(layer).__name__}"
    )
    config = {key: getattr(layer, key) for key in _SETTINGS if hasattr(layer, key)}
    entry: dict[str, Any] = {"class_name": class_name, "config": config}
    entry["doubts"] = list(own_code(layer.name, layer, _IN_A_CALL, *PACKAGES, "jax_rnn.keras"))
    if getattr(layer, "stateful", False) and "go_backwards" in config:
        variables = flatten(layer.states, "/", is_leaf=lambda state: hasattr(state, "numpy"))
        if any(may_be_nonzero(variable.numpy()) for variable in variables.values()):
            entry["doubts"].append(
                other_start(layer.name, "is stateful, and holds a nonzero state")
            )
    if class_name == "Bidirectional":
        config["layer"] = _describe(layer.forward_layer)
        config["backward_layer"] = _describe(layer.backward_layer)
    elif class_name in _WITH_WEIGHTS:
        names = [*WEIGHT_NAMES, *(weight.name for weight in layer.weights[3:])]
        entry["weights"] = dict(zip(names, layer.get_weights(), strict=False))
    elif hasattr(layer, "cell") and "go_backwards" in config:
        config["cell"] = _describe(layer.cell)
    elif class_name == "StackedRNNCells":
        config["cells"] = [_describe(cell) for cell in layer.cells]
    else:
        children = getattr(layer, "layers", None)
        if children is None:  # Only models list their layers in public.
            children = layer._flatten_layers(include_self=False, recursive=False)
        inbound = _inbound_nodes(layer) if class_name == "Functional" else {}
        config["layers"] = [
            {**_describe(child), "inbound_nodes": inbound.get(child.name, [])} for child in children
        ]
        config["output_layers"] = inbound.get(None, [])
        entry["live"] = True
    return entry


def _inbound_nodes(model: Any) -> dict[str | None, Any]:
    """What each layer of a functional model reads by name, and what the model gives under None."""
    try:
        config = model.get_config()
    except (NotImplementedError, TypeError, ValueError):
        return {}  # A layer has no configuration. The RNNs can still be stacked by name.
    inbound = {entry["name"]: entry["inbound_nodes"] for entry in config["layers"]}
    return {**inbound, None: config["output_layers"]}
