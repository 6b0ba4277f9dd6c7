"""Haiku's recurrent cores."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_rnn._base.types import PyTree
from jax_rnn._params import CellParams, Params
from jax_rnn.convert._core.arrays import Scope, by_scope, concatenate, scope_at, split_kernel, under
from jax_rnn.convert._core.choose import Contents, SourceRNN, convert, doubted
from jax_rnn.convert._core.doubts import stored_states, unused_arrays
from jax_rnn.convert._core.files import TREE_READERS, as_tree
from jax_rnn.convert._core.stack import Cell, StockSpec, make_cell
from jax_rnn.convert._core.types import FilePath, Prefix, SpecOption
from jax_rnn.convert._flax.read import parameter_leaves


def from_haiku(
    source: PyTree | FilePath,
    *,
    prefix: Prefix = None,
    strict: bool = True,
    **spec_options: SpecOption,
) -> tuple[StockSpec, Params]:
    """Converts `hk.LSTM`, `hk.GRU` and `hk.VanillaRNN`.

    An LSTM gets `forget_bias=1.0`, which Haiku always adds. A GRU gets `reset_after=False`, and
    its update gate is negated, because in Haiku that gate weights the new value.

    Args:
        source: The parameters from `init`, alone or in a larger tree, or the path of an Orbax,
            msgpack, `.npz` or `.safetensors` file that holds them. Pickles are not loaded.
        prefix: Chooses among several cores by module name; an LSTM without "lstm" in its name
            looks like any linear layer, and has to be chosen. A list of names stacks them, and
            with `bidirectional=True` is read in pairs, forward then backward.
        strict: Whether to refuse a core with further parameters, or a learned initial state. If
            False, that is a warning.
        **spec_options: Further options of the spec, such as `dropout`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, or is incomplete or damaged.

    Warns:
        UserWarning: Of what `strict=False` lets through.

    Examples:
        >>> import numpy as np, jax_rnn
        >>> from jax_rnn import convert
        >>> linear = {"w": np.ones((3 + 4, 16), np.float32), "b": np.zeros(16, np.float32)}
        >>> spec, params = convert.from_haiku({"lstm/linear": linear})
        >>> spec == jax_rnn.LSTMSpec(3, 4, forget_bias=1.0)
        True
    """
    return convert(contents(source), prefix, strict, spec_options)


def contents(source: Any) -> Contents:
    """The RNNs in whatever `from_haiku` takes."""
    needed = "Haiku parameters, or an Orbax, msgpack, .npz or .safetensors file"
    leaves = parameter_leaves(as_tree(source, TREE_READERS, needed))
    sought = "parameters such as 'lstm/linear/w' or 'gru/w_h'"
    cores = _find_cores(leaves)
    return Contents([doubted(c, functools.partial(_doubts, c.name, leaves)) for c in cores], sought)


def _doubts(name: str, leaves: Mapping[str, Any]) -> Iterator[str]:
    inside = under(name, leaves)
    used = {"w_i", "w_h", "b"} if "w_i" in inside else set(inside)
    yield from unused_arrays(name, {key: inside[key] for key in inside.keys() - used})
    yield from stored_states(name, leaves, "/")


def _find_cores(leaves: Mapping[str, Any]) -> Iterator[SourceRNN]:
    for name, arrays in by_scope(leaves).items():
        if "w_i" in arrays or "w_h" in arrays:
            yield SourceRNN(name, functools.partial(_read_gru, name, scope_at(name, arrays)))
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
            yield SourceRNN(name, functools.partial(read, name, scope), by_name_only=not sure)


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
