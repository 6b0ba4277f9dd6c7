"""A recurrence with a matrix for each head, under the layers' contract."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.matrix import native, primitives
from jax_rnn._backends.matrix.definition import Flags, MatrixImplementation, Operands, Options
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.sharding import explicit_axes, on_mesh_of, vary_like
from jax_rnn._base.types import ArrayOrList, PyTree, Shape
from jax_rnn._cells.matrix_step import MatrixInputs, repeat_heads
from jax_rnn._checks.arrays import as_features, as_flags, as_lengths, is_float
from jax_rnn._checks.flags import as_booleans, with_nan_rows, wrong_rows
from jax_rnn._checks.scalars import as_flag
from jax_rnn._engine import time
from jax_rnn._engine.devices import with_rows_in_place
from jax_rnn._transforms.kernel import cannot_run


def matrix_scan(
    query: ArrayOrList,
    key: ArrayOrList,
    value: ArrayOrList,
    carry: ArrayOrList | None = None,
    *,
    log_decay: ArrayOrList | None = None,
    beta: ArrayOrList | None = None,
    seq_lengths: ArrayOrList | None = None,
    mask: ArrayOrList | None = None,
    resets: ArrayOrList | None = None,
    time_major: bool = False,
    reverse: bool = False,
    implementation: MatrixImplementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs linear attention or the delta rule, with the padding and reset rules of `rnn`.

    Each head has a `[K, V]` state `S`. A step first decays it, `S = exp(log_decay) S`. It then adds
    `k v^T`, or with `beta` adds `beta k (v - S^T k)^T`, and outputs `S^T q`. Nothing is scaled or
    normalized. Half types are summed in float32.

    Args:
        query: `[*batch, time, heads, K]`. It may have fewer heads, which divide the value's. Each
            then serves a run of neighbouring heads.
        key: The same.
        value: `[*batch, time, heads, V]`.
        carry: The state before the first step, `[*batch, heads, K, V]`. Zeros by default.
        log_decay: From 0 down to `-inf`: `[*batch, time, heads]`, or `[*batch, time, heads, K]`
            for a decay of each row of the state. By default nothing decays.
        beta: The delta rule's rate, `[*batch, time, heads]`. The state is stable while `beta`
            times the key's squared length is from 0 to 2.
        seq_lengths: Real steps in each row, `[*batch]`.
        mask: False where a step is skipped, `[*batch, time]`.
        resets: True where a new sequence starts from zeros, `[*batch, time]`.
        time_major: Whether time is the first axis of all arrays that have it.
        reverse: Whether to run from the last real step to the first. Outputs stay in input order.
        implementation: `"cpu"` is a native kernel, `"chunked"` is matrix products in plain JAX, and
            `"xla"` is the step in a scan. None is the first where it can run, and else the second.

    Returns:
        The state after the last step run, which is at least float32 unless `carry` is given, and
        the outputs, `[*batch, time, heads, V]`, which are zero at skipped steps.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> ones, values = jnp.ones((3, 1, 1)), jnp.array([1.0, 2.0, 4.0]).reshape(3, 1, 1)
        >>> jax_rnn.matrix_scan(ones, ones, values, resets=[0, 0, 1])[1].ravel().tolist()
        [1.0, 3.0, 4.0]
        >>> jax_rnn.matrix_scan(ones, ones, values, beta=ones[..., 0] / 2)[1].ravel().tolist()
        [0.5, 1.25, 2.625]
    """
    _check_implementation(implementation)
    options = Options(
        implementation,
        as_flag("reverse", reverse),
        as_flag("time_major", time_major),
        jax.default_matmul_precision.value,
    )
    inputs = _check_inputs(query, key, value, log_decay, beta)
    *others, heads, value_size = inputs.value.shape
    leading = tuple(others)
    steps, batch_shape = (leading[0], leading[1:]) if time_major else (leading[-1], leading[:-1])
    state_shape = (*batch_shape, heads, inputs.key.shape[-1], value_size)
    rows = _Rows(
        inputs,
        _with_shape("carry", carry, {"[*batch, heads, K, V]": state_shape}),
        as_lengths(seq_lengths, batch_shape, steps),
        as_flags("mask", mask, leading),
        as_flags("resets", resets, leading),
    )
    with on_mesh_of(rows):
        return _run(options, rows)


class _Rows(NamedTuple):
    inputs: MatrixInputs
    carry: jax.Array | None
    lengths: jax.Array | None
    mask: jax.Array | None
    resets: jax.Array | None


def _check_implementation(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name in ("cpu", "chunked", "xla")):
        raise ValueError(
            f'`implementation` must be None or one of "cpu", "chunked", "xla", but got {name!r}.'
        )


def _check_inputs(
    query: object, key: object, value: object, log_decay: object, beta: object
) -> MatrixInputs:
    q, k, v = as_features("query", query), as_features("key", key), as_features("value", value)
    if v.ndim < 3:
        raise ValueError(
            f"`value` has shape {v.shape}, but must be [*batch, time, heads, V]. For one head, add "
            "an axis of size 1."
        )
    heads = v.shape[-2]
    for name, array in (("query", q), ("key", k)):
        if array.ndim != v.ndim or array.shape[:-2] != v.shape[:-2]:
            raise ValueError(
                f"`{name}` has shape {array.shape}, but must be [*batch, time, heads, K], with the "
                f"batch and time axes of `value`, {v.shape[:-2]}."
            )
        fewer = array.shape[-2]
        if fewer != heads and (0 in (fewer, heads) or heads % fewer != 0):
            raise ValueError(
                f"`{name}` has {fewer} heads (shape {array.shape}), which must divide the {heads} "
                "of `value`."
            )
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"`query` and `key` must have one last size, but have shapes {q.shape} and {k.shape}."
        )
    by_head = {"[*batch, time, heads]": v.shape[:-1]}
    by_key = {"[*batch, time, heads, K]": (*v.shape[:-1], k.shape[-1])}
    decay = _with_shape("log_decay", log_decay, by_head | by_key)
    return MatrixInputs(q, k, v, decay, _with_shape("beta", beta, by_head))


def _with_shape(name: str, value: object, shapes: dict[str, Shape]) -> jax.Array | None:
    if value is None:
        return None
    array = as_features(name, value)
    if array.shape not in shapes.values():
        needed = ", or ".join(f"{axes}, which is {shape}" for axes, shape in shapes.items())
        raise ValueError(f"`{name}` has shape {array.shape}, but must be {needed}.")
    return array


def _promote(*arrays: PyTree) -> np.dtype:
    floats = [leaf.dtype for leaf in jax.tree.leaves(arrays) if is_float(leaf)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*floats or [float])


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _run(options: Options, rows: _Rows) -> tuple[jax.Array, jax.Array]:
    # Gates are often kept in float32 beside half vectors, so they do not widen the outputs.
    dtype = _promote(rows.inputs[:3])
    wide = at_least_float32(_promote(np.zeros((), dtype), rows.inputs, rows.carry))
    carry_dtype = rows.carry.dtype if rows.carry is not None and is_float(rows.carry) else wide
    rank = rows.inputs.value.ndim
    axis, time_axis = rank - 3, 0 if options.time_major else rank - 3
    if options.implementation == "cpu":
        sizes = (*rows.inputs.value.shape, *rows.inputs.key.shape)
        if reason := native.refusal("cpu", wide, sizes, warn=False):
            raise cannot_run("cpu", reason)

    def widened(array: jax.Array) -> jax.Array:
        return (array if array.ndim == rank else array[..., None]).astype(wide)

    timed = jax.tree.map(widened, rows.inputs), rows.mask, rows.resets
    inputs, mask, resets = time.move_axis(timed, time_axis, axis)
    carry = None if rows.carry is None else rows.carry.astype(wide)
    rows = _Rows(inputs, carry, rows.lengths, mask, resets)
    with jax.named_scope("jax_rnn_matrix_scan"):
        final, outputs = _with_shards_in_place(options, rows)
    return final.astype(carry_dtype), time.move_axis(outputs.astype(dtype), axis, time_axis)


def _with_shards_in_place(options: Options, rows: _Rows) -> tuple[jax.Array, jax.Array]:
    """On an explicit mesh, each device runs the rows and heads that it holds of the values."""
    value = rows.inputs.value
    axis, heads = value.ndim - 3, value.shape[-2]
    if explicit_axes(value)[-2] is None:
        return with_rows_in_place(lambda _, a: _run_rows(options, a[1]), (), (value, rows), axis)

    def for_all_heads(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(
            jnp.expand_dims(array, axis), (*array.shape[:axis], heads, *array.shape[axis:])
        )

    def run_heads(_: PyTree, arrays: PyTree) -> tuple[jax.Array, jax.Array]:
        _, inputs, carry, flags = arrays
        flags = jax.tree.map(lambda a: jnp.take(a, 0, axis), flags)
        shard = _Rows(time.move_axis(inputs, axis, axis + 1), carry, *flags)
        final, outputs = _run_rows(options, shard)
        return final, jnp.moveaxis(outputs, axis + 1, axis)

    # The heads become one more batch axis. Each device needs a whole query and key of its own.
    shards = heads // jax.typeof(value).sharding.shard_shape(value.shape)[-2]
    query, key = (repeat_heads(a, math.lcm(a.shape[-2], shards)) for a in rows.inputs[:2])
    inputs = time.move_axis(rows.inputs._replace(query=query, key=key), axis + 1, axis)
    arrays = inputs.value, inputs, rows.carry, jax.tree.map(for_all_heads, rows[2:])
    final, outputs = with_rows_in_place(run_heads, (), arrays, axis + 1)
    return final, jnp.moveaxis(outputs, axis, axis + 1)


def _run_rows(options: Options, rows: _Rows) -> tuple[jax.Array, jax.Array]:
    query, key, value, *_ = rows.inputs
    *batch_shape, steps, heads, value_size = value.shape
    state_shape = (*batch_shape, heads, key.shape[-1], value_size)
    carry = jnp.zeros(state_shape, value.dtype) if rows.carry is None else rows.carry
    if 0 in (*value.shape, *key.shape):
        return vary_like((carry, jnp.zeros_like(value)), rows)
    if query.shape != key.shape:
        shared = math.lcm(query.shape[-2], key.shape[-2])
        query, key = repeat_heads(query, shared), repeat_heads(key, shared)
    inputs, carry, lengths, mask, resets = jax.tree.map(
        lambda a: a.reshape(math.prod(batch_shape), *a.shape[len(batch_shape) :]),
        rows._replace(inputs=rows.inputs._replace(query=query, key=key), carry=carry),
    )
    wrong, (mask, resets) = wrong_rows((mask, resets), 1), as_booleans((mask, resets))
    real = time.real_steps(lengths, mask, steps)
    restart = None if resets is None else time.restarts(resets, real, reverse=options.reverse)
    results = primitives.run(options, Operands(carry, inputs), Flags(real, restart))
    return jax.tree.map(
        lambda a: a.reshape(*batch_shape, *a.shape[1:]), tuple(with_nan_rows(wrong, results))
    )
