"""A module's first parameters and carry, and the partitioning metadata that goes with them."""

import functools
from collections.abc import Mapping

import jax
from jax.typing import DTypeLike

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells.gated import DEFAULT_INITIALIZERS
from jax_rnn._checks.arrays import as_float_dtype, as_key, check_initializer, is_float
from jax_rnn._flax.boxes import AxisNames, Box, Boxing, transposed
from jax_rnn._flax.stored import Layout, Stored, paths_of, widened
from jax_rnn._params import Carry, Initializer
from jax_rnn._spec import Spec
from jax_rnn._weights.trees import init, param_types, zero_carry

KERNEL_INIT = DEFAULT_INITIALIZERS["kernel_init"]
RECURRENT_KERNEL_INIT = DEFAULT_INITIALIZERS["recurrent_kernel_init"]
BIAS_INIT = DEFAULT_INITIALIZERS["bias_init"]

_FIELDS = {
    "kernel_init": ("w_ih", "w_hr"),
    "recurrent_kernel_init": ("w_hh",),
    "bias_init": ("b_ih", "b_hh"),
}


def draw_params(
    key: jax.Array,
    spec: Spec,
    layout: Layout,
    param_dtype: DTypeLike,
    initializers: Mapping[str, Initializer],
    boxing: Boxing,
    partitioning: Mapping[str, AxisNames] | None = None,
) -> Stored:
    """The entries that hold the cells' parameters, each in its box if it has one."""
    boxes: dict[str, Box] = {}

    def unboxed(name: str, *arguments: object) -> jax.Array:
        array, box = boxing.open(initializers[name](*arguments), transposed)
        boxes.update(dict.fromkeys(_FIELDS[name], box) if box else {})
        return array

    given = {}
    for name, initializer in initializers.items():
        check_initializer(name, initializer)
        if initializer is not DEFAULT_INITIALIZERS[name]:
            given[name] = functools.partial(unboxed, name)
    params = init(key, spec, dtype=as_float_dtype("param_dtype", param_dtype), **given)
    boxes |= {path: boxing.with_names(n) for path, n in _checked(partitioning, spec).items()}
    stored = layout.write_params(spec, params)
    if boxes and layout.flat:
        raise ValueError(
            "Partitioning metadata names the axes of matrices, but `flat=True` stores one vector. "
            "Leave out one of the two."
        )

    def in_box(path: jax.tree_util.KeyPath, leaf: jax.Array) -> PyTree:
        inside = "/".join(key.key for key in path[1 + layout.numbered :])
        return boxes[inside](leaf) if inside in boxes else leaf

    return jax.tree.map_with_path(in_box, stored)


def _checked(partitioning: object, spec: Spec) -> Mapping[str, AxisNames]:
    if partitioning is None:
        return {}
    if not isinstance(partitioning, Mapping):
        raise TypeError(
            f"`partitioning` must map a cell's paths to axis names, but got {partitioning!r}."
        )
    types = param_types(spec)
    leaves = zip(paths_of(types), jax.tree.leaves(types), strict=True)
    ranks = {"/".join(path[1:]): leaf.ndim for path, leaf in leaves}
    for path, names in partitioning.items():
        if path not in ranks or isinstance(names, str) or len(names) != ranks[path]:
            raise ValueError(
                f"`partitioning` gives {path!r} the names {names!r}, but needs a tuple with a name "
                f"or None for each axis. A cell's arrays and their numbers of axes are {ranks}."
            )
    return partitioning


def new_carry(
    spec: Spec,
    batch_shape: Shape,
    dtype: DTypeLike,
    carry_init: Initializer | None,
    key: jax.Array | None,
) -> Carry:
    """The spec's first carry, or one whose floats are drawn by `carry_init`. At least float32."""
    dtype = as_float_dtype("param_dtype", dtype)
    if carry_init is None:
        return zero_carry(spec, batch_shape, at_least_float32(dtype))
    check_initializer("carry_init", carry_init)
    leaves, structure = jax.tree.flatten(zero_carry(spec, batch_shape, dtype))
    keys = jax.random.split(jax.random.key(0) if key is None else as_key("rng", key), len(leaves))
    drawn = [
        carry_init(key, leaf.shape, leaf.dtype) if is_float(leaf) else leaf
        for key, leaf in zip(keys, leaves, strict=True)
    ]
    return widened(jax.tree.unflatten(structure, drawn))


def batch_shape_of(input_shape: object) -> Shape:
    """The batch axes in the argument of `initialize_carry`."""
    if not isinstance(input_shape, tuple | list):
        raise TypeError(f"`input_shape` must be a tuple (*batch, features), not {input_shape!r}.")
    return tuple(input_shape[:-1])
