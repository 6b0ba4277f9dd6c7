"""Haiku's recurrent cores."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_rnn._params import CellParams, Params
from jax_rnn._spec import Spec
from jax_rnn.convert import _files
from jax_rnn.convert._arrays import Scope, by_scope, concatenate, scope_at, split_kernel
from jax_rnn.convert._choose import Found, Prefix, convert
from jax_rnn.convert._flax import TREE_READERS, parameter_leaves
from jax_rnn.convert._stack import Cell, make_cell


def from_haiku(source: Any, *, prefix: Prefix = None, **spec_options: Any) -> tuple[Spec, Params]:
    """Converts `hk.LSTM`, `hk.GRU` and `hk.VanillaRNN`.

    An LSTM gets `forget_bias=1.0`, which Haiku always adds. A GRU gets `reset_after=False`, and
    its update gate is negated, because in Haiku that gate weights the new value.

    Args:
        source: The parameters from `init`, alone or in a larger tree, or the path of an Orbax,
            msgpack, `.npz` or `.safetensors` file that holds them. Pickles are not loaded.
        prefix: Chooses among several cores by module name; an LSTM without "lstm" in its name
            looks like any linear layer, and has to be chosen. A list of names stacks them, and
            with `bidirectional=True` is read in pairs, forward then backward.
        **spec_options: Further options of the spec, such as `dropout`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, or is incomplete or damaged.
    """
    needed = "Haiku parameters, or an Orbax, msgpack, .npz or .safetensors file"
    leaves = parameter_leaves(_files.as_tree(source, TREE_READERS, needed))
    sought = "parameters such as 'lstm/linear/w' or 'gru/w_h'"
    return convert(list(_find_cores(leaves)), prefix, spec_options, sought=sought)


def _find_cores(leaves: Mapping[str, Any]) -> Iterator[Found]:
    for name, arrays in by_scope(leaves).items():
        if "w_i" in arrays or "w_h" in arrays:
            yield Found(name, functools.partial(_read_gru, name, scope_at(name, arrays)))
    for name, arrays in by_scope(leaves, depth=2).items():
        # These cores hold linear layers and nothing else, which a model around one does not.
        inside = [key for key in leaves if key.startswith(f"{name}/")]
        if not name or not all(re.search(r"/linear(_1)?/[wb]$", key) for key in inside):
            continue
        if len(inside) == len(arrays):
            module, scope = name.rpartition("/")[2].lower(), scope_at(name, arrays)
            if any(key.startswith("linear_1/") for key in arrays) or "vanilla_rnn" in module:
                read, sure = _read_vanilla, "vanilla_rnn" in module
            else:
                read, sure = _read_lstm, "lstm" in module
            yield Found(name, functools.partial(read, name, scope), by_name_only=not sure)


def _read_lstm(name: str, scope: Scope) -> list[Cell]:
    params = CellParams(*split_kernel(scope, "linear/w", 4), scope.get("linear/b", 1))
    return [make_cell(name, 4, params, (0, 2, 1, 3), forget_bias=1.0)]


def _read_vanilla(name: str, scope: Scope) -> list[Cell]:
    w_ih, w_hh = scope.get("linear/w", 2).T, scope.get("linear_1/w", 2).T
    params = CellParams(w_ih, w_hh, scope.get("linear/b", 1), scope.optional("linear_1/b", 1))
    return [make_cell(name, 1, params, nonlinearity="relu")]


def _read_gru(name: str, scope: Scope) -> list[Cell]:
    scope.allow_only("w_i", "w_h", "b")

    def convert_gates(array: Any) -> Any:
        size = len(array) // 3
        # 1 - sigmoid(x) is sigmoid(-x).
        return concatenate([array[size : 2 * size], -array[:size], array[2 * size :]])

    arrays = scope.get("w_i", 2).T, scope.get("w_h", 2).T, scope.get("b", 1)
    return [make_cell(name, 3, CellParams(*map(convert_gates, arrays)), reset_after=False)]
