"""TensorFlow 1's cells, from the names and values of their variables."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax_rnn._params import CellParams, Params
from jax_rnn.convert._core.arrays import (
    Scope,
    candidate_bias,
    concatenate,
    flatten,
    join_name,
    scope_at,
    split_kernel,
    under,
)
from jax_rnn.convert._core.choose import (
    Contents,
    SourceRNN,
    convert,
    doubted,
    joined,
    pair,
    refused,
)
from jax_rnn.convert._core.doubts import unused_arrays
from jax_rnn.convert._core.files import as_tree, read_tensorflow
from jax_rnn.convert._core.stack import NONLINEARITY, Cell, StockSpec, Unrecorded, make_cell
from jax_rnn.convert._core.types import FilePath, NamedArrays, Prefix, SpecOption

_PEEPHOLES = ("w_i_diag", "w_f_diag", "w_o_diag")
_PLAIN = ("kernel", "bias", "projection/kernel", *_PEEPHOLES)
_GRU = ("gates/kernel", "gates/bias", "candidate/kernel", "candidate/bias")
_BLOCK_GRU = ("w_ru", "b_ru", "w_c", "b_c")
_CUDNN_GRU = (
    *_GRU[:2],
    "candidate/input_projection/kernel",
    "candidate/input_projection/bias",
    "candidate/hidden_projection/kernel",
    "candidate/hidden_projection/bias",
)
_KNOWN = "|".join((*_PLAIN, *_GRU, *_BLOCK_GRU, *_CUDNN_GRU))
_VARIABLE = re.compile(rf"(?:(.*?)/)??({_KNOWN})")
_KNOWN_OR_SLOT = re.compile(rf"({_KNOWN})(/|$)")
_LSTM_SCOPE = re.compile(r"(^|/)(\w*lstm\w*(cell|wrapper)|lstm)(_\d+)?$", re.IGNORECASE)
_ELMAN_SCOPE = re.compile(r"basic_rnn_cell(_\d+)?$")
# Where the time loops put a cell, under a name of the user's or none.
_CELL_PLACE = re.compile(r"(^|/)(fw|bw|cell_\d+)$|(^|/)(rnn|fw|bw|cell_\d+)/[^/]+$")
_NOT_A_CELL = re.compile(r"(dense|projection|wrapper|attention|layer|logits)[^/]*$")
_OTHER_CELL = re.compile(
    r"(^|/)(ugrnn|intersection_rnn|nas|sru|indy\w*|ind_rnn|phased_lstm|glstm|minimal_rnn|cfn"
    r"|layer_norm\w*|weight_norm\w*|conv\w*)_cell(_\d+)?$"
)
_FORGET_BIAS = Unrecorded(
    "Pass the value that the cell was built with: forget_bias=1.0 was TensorFlow's default."
)


def from_tf1(
    source: NamedArrays | FilePath,
    *,
    prefix: Prefix = None,
    strict: bool = True,
    **spec_options: SpecOption,
) -> tuple[StockSpec, Params]:
    """Converts TensorFlow 1's basic, block, fused and cuDNN-saved cells.

    `MultiRNNCell` and the bidirectional functions show in the variables' names, and give one
    stack. Optimizer slots are ignored.

    Args:
        source: A mapping from variable names to arrays, or a path: a checkpoint (its prefix, one
            of its files or its directory), which TensorFlow reads, or `.npz` or `.safetensors`.
        prefix: Chooses among several RNNs by scope. A list of scopes stacks them.
        strict: Whether to refuse a cell whose scope has further variables. If False, that is a
            warning.
        **spec_options: What no checkpoint records. An LSTM needs `forget_bias` unless cuDNN saved
            it, and a `BasicRNNCell` needs `nonlinearity`. Give `cell_clip`, `proj_clip` and
            `activation_fn` if the cell was built with them.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or cannot be
            converted exactly.

    Warns:
        UserWarning: Of what `strict=False` lets through.

    Examples:
        >>> import numpy as np, jax_rnn
        >>> from jax_rnn import convert
        >>> variables = {
        ...     "rnn/lstm_cell/kernel": np.ones((3 + 4, 16), np.float32),
        ...     "rnn/lstm_cell/bias": np.zeros(16, np.float32),
        ... }
        >>> spec, params = convert.from_tf1(variables, forget_bias=1.0)
        >>> spec == jax_rnn.LSTMSpec(3, 4, forget_bias=1.0)
        True
    """
    return convert(contents(source, spec_options), prefix, strict, spec_options)


def contents(source: Any, spec_options: Mapping[str, SpecOption]) -> Contents:
    """The RNNs in whatever `from_tf1` takes."""
    needed = "a TensorFlow checkpoint, or a mapping from variable names to arrays"
    tree = as_tree(source, {"tensorflow": read_tensorflow}, needed)
    variables = {_plain_name(name): value for name, value in flatten(tree, "/").items()}
    cells = list(_find_cells(variables, elman="nonlinearity" in spec_options))
    for cell in cells:
        doubted(cell, functools.partial(_doubts, cell.name, variables))
    sought = (
        "variables such as 'rnn/lstm_cell/kernel' or 'rnn/gru_cell/gates/kernel' (from_keras reads "
        "those of Keras layers; cuDNN's 'opaque_kernel' has to be saved by tf.train.Saver first)"
    )
    return Contents(_arrange(cells), sought)


def _doubts(name: str, variables: Mapping[str, Any]) -> Iterator[str]:
    inside = under(name, variables) if name else {}
    return unused_arrays(name, {k: v for k, v in inside.items() if not _KNOWN_OR_SLOT.match(k)})


def _plain_name(name: str) -> str:
    """Drops a tensor's ":0", and renames the variables of TensorFlow 1.0 and 1.1."""
    return re.sub(r"/biases$", "/bias", re.sub(r"/weights$", "/kernel", name.removesuffix(":0")))


def _find_cells(variables: Mapping[str, Any], *, elman: bool) -> Iterator[SourceRNN]:
    scopes: dict[str, dict[str, Any]] = {}
    for name, value in variables.items():
        if match := _VARIABLE.fullmatch(name):
            scopes.setdefault(match[1] or "", {})[match[2]] = value
    for name, arrays in scopes.items():
        scope = scope_at(name, arrays)
        if scope.prefix + "recurrent_kernel" in variables:
            continue
        normalized = any(f"{scope.prefix}{gate}/gamma" in variables for gate in ("input", "state"))
        if normalized or _OTHER_CELL.search(name):
            yield refused(name, "is not a plain LSTM, GRU or RNN cell, and has no equal here.")
        elif any(key not in _PLAIN for key in arrays):
            yield SourceRNN(name, functools.partial(_read_gru, name, scope))
        elif "kernel" in arrays or "bias" in arrays:
            lstm = _LSTM_SCOPE.search(name) or any(key in arrays for key in _PEEPHOLES)
            read = _read_elman if _ELMAN_SCOPE.search(name) or (elman and not lstm) else _read_lstm
            placed = _CELL_PLACE.search(name) and not _NOT_A_CELL.search(name)
            placed = placed or list(scopes) == [""]
            sure = lstm or placed or _ELMAN_SCOPE.search(name)
            if sure or ("kernel" in arrays and "bias" in arrays):
                yield SourceRNN(name, functools.partial(read, name, scope), by_name_only=not sure)


def _read_lstm(name: str, scope: Scope) -> list[Cell]:
    projection = scope.optional("projection/kernel", 2)
    w_hr = None if projection is None else projection.T
    w_ih, w_hh = split_kernel(scope, "kernel", 4, None if w_hr is None else w_hr.shape[0])
    peephole = None
    if any(key in scope for key in _PEEPHOLES):
        peephole = concatenate([scope.get(key, 1)[None] for key in _PEEPHOLES])
    params = CellParams(w_ih, w_hh, scope.get("bias", 1), None, w_hr, peephole)
    forget_bias = 0.0 if "cudnn_compatible_lstm_cell" in name else _FORGET_BIAS
    return [make_cell(name, 4, params, (0, 2, 1, 3), forget_bias=forget_bias)]


def _read_elman(name: str, scope: Scope) -> list[Cell]:
    scope.allow_only("kernel", "bias")
    params = CellParams(*split_kernel(scope, "kernel", 1), scope.get("bias", 1))
    cudnn = re.search(r"(?:^|/)cudnn_rnn_(tanh|relu)(_\d+)?/", name)
    return [make_cell(name, 1, params, nonlinearity=cudnn[1] if cudnn else NONLINEARITY)]


def _read_gru(name: str, scope: Scope) -> list[Cell]:
    cudnn = any(key in scope for key in _CUDNN_GRU[2:])
    block = any(key in scope for key in _BLOCK_GRU)
    keys: Sequence[str] = _CUDNN_GRU if cudnn else _BLOCK_GRU if block else _GRU
    scope.allow_only(*keys)
    gates = [*split_kernel(scope, keys[0], 2), scope.get(keys[1], 1)]
    b_hh = None
    if cudnn:
        candidate = [scope.get(keys[2], 2).T, scope.get(keys[4], 2).T, scope.get(keys[3], 1)]
        b_hh = candidate_bias(scope.get(keys[5], 1))
    else:
        candidate = [*split_kernel(scope, keys[2], 1), scope.get(keys[3], 1)]
    w_ih, w_hh, b_ih = map(concatenate, zip(gates, candidate, strict=True))
    return [make_cell(name, 3, CellParams(w_ih, w_hh, b_ih, b_hh), reset_after=cudnn)]


def _arrange(cells: list[SourceRNN]) -> list[SourceRNN]:
    """Links and pairs cells as their scopes say, and adds the bidirectional layers."""
    doubtful = [cell for cell in cells if cell.by_name_only]
    linked = _link([cell for cell in cells if not cell.by_name_only])
    sides: dict[str, dict[str, list[SourceRNN]]] = {}
    for cell in linked:
        if match := re.fullmatch(r"(?:(.*)/)?(fw|bw)(/.*)?", cell.name):
            sides.setdefault(match[1] or "", {}).setdefault(match[2], []).append(cell)
    layers = [
        pair(name, *(_half(join_name(name, key), side.get(key, [])) for key in ("fw", "bw")))
        for name, side in sides.items()
    ]
    return [*_link(layers), *linked, *doubtful]


def _half(name: str, cells: list[SourceRNN]) -> SourceRNN:
    stack = joined(name, cells)
    if not cells or any(cell.follows is None for cell in cells[1:]):
        return refused(name, f"must be one cell or stack, but holds {[c.name for c in cells]}.")
    return stack


def _link(rnns: list[SourceRNN]) -> list[SourceRNN]:
    """Orders and links the entries whose scopes run `cell_0`, `cell_1` and so on."""
    linked: list[SourceRNN] = []
    numbered: dict[str, dict[int, SourceRNN]] = {}
    for entry in rnns:
        match = re.fullmatch(r"(.*\bcell_)(\d+)((?:/(?!fw\b|bw\b)[^/]+)*)", entry.name)
        if match is None or int(match[2]) in numbered.get(match[1], {}):
            linked.append(entry)
        else:
            numbered.setdefault(match[1], {})[int(match[2])] = entry
    for stem, entries in numbered.items():
        if gaps := set(range(len(entries))) - set(entries):
            entries[min(gaps)] = refused(f"{stem}{min(gaps)}", "is missing from its stack.")
        chain = [entries[index] for index in sorted(entries)]
        for below, above in itertools.pairwise(chain):
            above.follows = below
        linked += chain
    return linked
