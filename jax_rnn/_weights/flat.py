"""All parameters as one vector, laid out as cuDNN's weight space, and one matrix a gate."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import PyTree
from jax_rnn._cells import cell_of
from jax_rnn._cells.shapes import cell_param_types
from jax_rnn._checks.arrays import as_float_array, is_float
from jax_rnn._params import CellParams, StackParams
from jax_rnn._spec import GatedSpec, Spec, check_spec
from jax_rnn._weights.trees import cell_shapes, check_params, param_types

# cuDNN's order for gated cells: the vector holds a section of every cell before it holds the next.
_SECTIONS = {"w_ih": 0, "w_hh": 0, "w_hr": 0, "b_ih": 1, "b_hh": 1, "peephole": 2}


def _layout(spec: Spec) -> list[tuple[int, jax.ShapeDtypeStruct]]:
    """For each block of the flat vector, the number and the type of the leaf that it holds."""
    leaves = list(enumerate(jax.tree.leaves_with_path(param_types(spec))))
    for _, (path, leaf) in leaves:
        if not is_float(leaf):
            raise TypeError(
                f"A flat vector holds real floats, but `params{jax.tree_util.keystr(path)}` has "
                f"type {leaf.dtype}. Keep the parameters as a tree."
            )
    if isinstance(spec, GatedSpec):
        sections = {number: _SECTIONS[path[-1].name] for number, (path, _) in leaves}
        leaves.sort(key=lambda item: sections[item[0]])
    return [(number, leaf) for number, (_, leaf) in leaves]


def params_size(spec: Spec) -> int:
    """The length of the flat vector. The spec's sizes may be symbolic ones from `jax.export`.

    Examples:
        >>> import jax_rnn
        >>> jax_rnn.params_size(jax_rnn.LSTMSpec(3, 5))  # 4 gates * 5 units * (3 + 5 + 2 biases)
        200
    """
    check_spec(spec, symbolic=True)

    def count(types: PyTree) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(types))

    if not jax.export.is_symbolic_dim(spec.num_layers):
        return count(param_types(spec))
    first = cell_param_types(cell_of(spec), spec.input_size)
    later = cell_param_types(cell_of(spec), spec.output_size)
    return spec.num_directions * (count(first) + (spec.num_layers - 1) * count(later))


def check_flat(spec: Spec, flat: object, name: str = "flat") -> jax.Array:
    """Returns `flat` as an array, or raises if it is not a vector of the right length."""
    array = as_float_array(name, flat)
    if array.shape != (params_size(spec),):
        came = f"length {array.shape[0]}" if array.ndim == 1 else f"shape {array.shape}"
        raise ValueError(
            f"`{name}` has {came}, but the spec needs a vector of length {params_size(spec)}. "
            "Use the spec that it was made for."
        )
    return array


def spec_of_flat(source: Spec | Callable[[int], Spec], flat: object, name: str) -> Spec:
    """The spec that `flat` fits: `source` itself, or `source(input_size)` for the right size."""
    size = as_float_array(name, flat).size
    if isinstance(source, Spec):
        spec = source
    else:
        # Only the first layer's `w_ih` depends on the input size, so the length is linear in it.
        smallest = params_size(source(1))
        per_feature = params_size(source(2)) - smallest
        if per_feature == 0:
            spec = source(1)
        elif size >= smallest and (size - smallest) % per_feature == 0:
            spec = source(1 + (size - smallest) // per_feature)
        else:
            raise ValueError(
                f"`{name}` has length {size}, which fits no input size: the layers need "
                f"length {smallest} for one input feature and {per_feature} more for each further "
                "one. Check their sizes and options."
            )
    check_flat(spec, flat, name)
    return spec


def to_flat(spec: Spec, params: Sequence[PyTree]) -> jax.Array:
    """Joins `params` into one vector: its leaves in order, cell by cell.

    LSTM, GRU and Elman stacks have cuDNN's order: all matrices, all biases, then the peepholes.

    Examples:
        >>> import jax, jax_rnn
        >>> spec = jax_rnn.LSTMSpec(3, 5)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> jax_rnn.to_flat(spec, params).shape
        (200,)
    """
    check_spec(spec)
    leaves = jax.tree.leaves(check_params(spec, params))
    return jnp.concatenate([leaves[n].ravel() for n, _ in _layout(spec)] or [jnp.zeros(0)])


def from_flat(spec: Spec, flat: jax.Array) -> StackParams:
    """Splits a flat vector into one entry a cell. The inverse of `to_flat`.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> (cell,) = jax_rnn.from_flat(jax_rnn.ElmanSpec(2, 1), jnp.arange(5.0))
        >>> cell.w_ih.tolist(), cell.w_hh.tolist(), cell.b_ih.tolist(), cell.b_hh.tolist()
        ([[0.0, 1.0]], [[2.0]], [3.0], [4.0])
    """
    check_spec(spec)
    flat, layout = check_flat(spec, flat), _layout(spec)
    # A split's gradient is one concatenation. That of many slices is a sum of padded vectors.
    blocks = jax.lax.split(flat, [leaf.size for _, leaf in layout]) if layout else []
    leaves = {n: block.reshape(leaf.shape) for (n, leaf), block in zip(layout, blocks, strict=True)}
    return jax.tree.unflatten(
        jax.tree.structure(param_types(spec)), map(leaves.get, sorted(leaves))
    )


def is_flat(params: object) -> bool:
    """Whether `params` is given as one array."""
    return isinstance(params, jax.Array | np.ndarray)


def as_params(spec: Spec, params: object) -> StackParams:
    """Returns checked parameters as a tuple, given a tuple or one vector."""
    if is_flat(params):
        return from_flat(spec, check_flat(spec, params, "params"))
    return check_params(spec, params)


def to_canonical(spec: GatedSpec, flat: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
    """Splits a flat vector into one matrix and one bias a gate, in cuDNN's order.

    Returns:
        `(weights, biases)`. Each cell gives `weights` its input matrices, its recurrent matrices,
        then its `w_hr` and its `[3, H]` peepholes if it has them. It gives `biases` its input
        biases, then its recurrent ones.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.GRUSpec(3, 5)
        >>> weights, biases = jax_rnn.to_canonical(spec, jnp.zeros(jax_rnn.params_size(spec)))
        >>> [matrix.shape for matrix in weights], len(biases)
        ([(5, 3), (5, 3), (5, 3), (5, 5), (5, 5), (5, 5)], 6)
    """
    _check_gated(spec)
    weights: list[jax.Array] = []
    biases: list[jax.Array] = []
    for cell in from_flat(spec, flat):
        weights += jnp.split(cell.w_ih, spec.num_gates) + jnp.split(cell.w_hh, spec.num_gates)
        weights += [block for block in (cell.w_hr, cell.peephole) if block is not None]
        for bias in (cell.b_ih, cell.b_hh):
            biases += [] if bias is None else jnp.split(bias, spec.num_gates)
    return weights, biases


def from_canonical(
    spec: GatedSpec, weights: Sequence[jax.Array], biases: Sequence[jax.Array]
) -> jax.Array:
    """Joins one matrix and one bias a gate into a flat vector. The inverse of `to_canonical`.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> weights = [jnp.array([[1.0, 2.0]]), jnp.array([[3.0]])]
        >>> biases = [jnp.array([4.0]), jnp.array([5.0])]
        >>> jax_rnn.from_canonical(jax_rnn.ElmanSpec(2, 1), weights, biases).tolist()
        [1.0, 2.0, 3.0, 4.0, 5.0]
    """
    _check_gated(spec)
    flat = jax.ShapeDtypeStruct((params_size(spec),), jnp.float32)
    wanted_weights, wanted_biases = jax.eval_shape(to_canonical, spec, flat)
    matrices = iter(_check_blocks("weights", weights, wanted_weights))
    vectors = iter(_check_blocks("biases", biases, wanted_biases))

    def take(field: str) -> jax.Array:
        if field in ("w_hr", "peephole"):
            return next(matrices)
        source = vectors if field in ("b_ih", "b_hh") else matrices
        return jnp.concatenate([next(source) for _ in range(spec.num_gates)])

    cells = [CellParams(**{field: take(field) for field in cell}) for cell in cell_shapes(spec)]
    return to_flat(spec, tuple(cells))


def _check_gated(spec: Spec) -> None:
    check_spec(spec)
    if not isinstance(spec, GatedSpec):
        raise TypeError(f"`spec` is a {type(spec).__name__}, which has no matrix for each gate.")


def _check_blocks(
    name: str, blocks: Sequence[jax.Array], wanted: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    if not isinstance(blocks, list | tuple) and not getattr(blocks, "ndim", 0):
        raise TypeError(f"`{name}` must be a list of arrays, but got {type(blocks).__name__}.")
    if len(blocks) != len(wanted):
        raise ValueError(f"`{name}` has {len(blocks)} entries, but the spec needs {len(wanted)}.")
    arrays = [as_float_array(f"{name}[{index}]", block) for index, block in enumerate(blocks)]
    for index, (array, want) in enumerate(zip(arrays, wanted, strict=True)):
        if array.shape != want.shape:
            raise ValueError(
                f"`{name}[{index}]` has shape {array.shape}, but the spec needs {want.shape}."
            )
    return arrays
