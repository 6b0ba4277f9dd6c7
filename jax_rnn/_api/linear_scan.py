"""`h[t] = a[t] * h[t - 1] + b[t]` under the layers' contract, as a loop or parallel over time."""

import functools
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._api.parallel_scan import parallel_scan
from jax_rnn._api.unroll import unroll
from jax_rnn._backends import choice, cuda
from jax_rnn._base.types import ArrayOrList, Implementation, PyTree, Shape
from jax_rnn._checks.arrays import as_array, as_flags, as_lengths
from jax_rnn._checks.flags import as_booleans, with_nan_rows, wrong_rows
from jax_rnn._checks.scalars import as_flag
from jax_rnn._engine import time
from jax_rnn._engine.devices import with_rows_in_place

LinearImplementation: TypeAlias = Literal["associative"] | Implementation

# With fewer numbers in a step, XLA's complex arithmetic beats compiled code on the two parts.
_SMALL_COMPLEX_STEP = 1024


def linear_scan(
    a: ArrayOrList,
    b: ArrayOrList,
    carry: ArrayOrList | None = None,
    *,
    seq_lengths: ArrayOrList | None = None,
    mask: ArrayOrList | None = None,
    resets: ArrayOrList | None = None,
    time_major: bool = False,
    reverse: bool = False,
    implementation: LinearImplementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Computes `h[t] = a[t] * h[t - 1] + b[t]`, with the padding and reset rules of `rnn`.

    Args:
        a: The decay, real or complex. It broadcasts to `b`.
        b: What each step adds, real or complex, `[*batch, time, features]`.
        carry: `h` before the first step. It broadcasts to `[*batch, features]`. Zeros by default.
        seq_lengths: Real steps in each row, `[*batch]`.
        mask: False where a step is skipped, `[*batch, time]`.
        resets: True where a new sequence starts from zeros, `[*batch, time]`.
        time_major: Whether time is the first axis of `b`, `mask`, `resets` and the outputs.
        reverse: Whether to run from the last real step to the first. Outputs stay in input order.
        implementation: None is a loop on a CPU and wherever `"cuda"` is a default, and elsewhere
            `"associative"`, which is parallel over time. The other names are those of `unroll`.

    Returns:
        `h` after the last step run, and `h` at every step, which is zero at skipped steps.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> jax_rnn.linear_scan(0.5, jnp.ones((4, 1)), resets=[0, 0, 0, 1])[1].tolist()
        [[1.0], [1.5], [1.75], [1.0]]
    """
    choice.check_implementation(implementation, "associative")
    time_major, b = as_flag("time_major", time_major), _as_numbers("b", b)
    if b.ndim < 2:
        raise ValueError(
            f"`b` has shape {b.shape}, but must be [*batch, time, features]. For one feature, add "
            "a last axis of size 1."
        )
    leading = b.shape[:-1]
    steps, batch_shape = (leading[0], leading[1:]) if time_major else (leading[-1], leading[:-1])
    arrays = _Arrays(
        b,
        _as_numbers("a", a, b.shape),
        None if carry is None else _as_numbers("carry", carry, (*batch_shape, b.shape[-1])),
        as_lengths(seq_lengths, batch_shape, steps),
        as_flags("mask", mask, leading),
        as_flags("resets", resets, leading),
    )
    with_a_loop = ("cpu", "cuda") if cuda.is_a_default() else ("cpu",)
    return _run(arrays, time_major, as_flag("reverse", reverse), implementation, with_a_loop)


class _Arrays(NamedTuple):
    b: jax.Array
    a: jax.Array
    carry: PyTree
    lengths: jax.Array | None
    mask: jax.Array | None
    resets: jax.Array | None


def _as_numbers(name: str, value: object, shape: Shape | None = None) -> jax.Array:
    """A Python number stays weakly typed, so that it takes the type of the arrays."""
    array = jnp.asarray(value if type(value) in (int, float, complex) else as_array(name, value))
    if shape is not None:
        sizes = zip(array.shape[::-1], shape[::-1], strict=False)
        if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"`{name}` has shape {array.shape}, which does not broadcast to {shape}."
            )
    return array


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def _run(
    arrays: _Arrays,
    time_major: bool,
    reverse: bool,
    implementation: LinearImplementation,
    with_a_loop: tuple[str, ...],
) -> tuple[jax.Array, jax.Array]:
    b, a, carry, lengths, mask, resets = arrays
    dtype, carry_dtype, wide = _types(a, b, carry)
    axis = b.ndim - 2
    time_axis = 0 if time_major else axis
    timed = b.astype(wide), lax.broadcast_to_rank(a.astype(wide), b.ndim), mask, resets
    b, a, mask, resets = time.move_axis(timed, time_axis, axis)

    def run_rows(shared: PyTree, rows: PyTree) -> tuple[jax.Array, jax.Array]:
        b, by_row, lengths, mask, resets, wrong = rows
        a, carry = (x if y is None else y for x, y in zip(shared, by_row, strict=True))
        start = b[..., :0, :].sum(-2)  # Zeros, on the devices that hold the rows.
        if carry is not None:
            start += lax.broadcast_to_rank(carry.astype(wide), start.ndim)
        arguments = a, b, start, time.real_steps(lengths, mask, b.shape[-2]), resets
        return with_nan_rows(wrong, run_steps(*arguments))

    def run_steps(a: jax.Array, b: jax.Array, *rest: PyTree) -> tuple[jax.Array, jax.Array]:
        parallel = functools.partial(_in_parallel, reverse)
        if implementation == "associative":
            return parallel(a, b, *rest)
        loop = functools.partial(_in_a_loop, reverse, time_axis, implementation)
        if implementation is not None or jax.export.is_symbolic_dim(b.shape[-2]):
            return loop("cpu", a, b, *rest)
        loops = {platform: functools.partial(loop, platform) for platform in with_a_loop}
        return lax.platform_dependent(a, b, *rest, **loops, default=parallel)

    if carry is not None:
        carry = lax.broadcast_to_rank(carry, axis + 1)
    shared, by_row = zip(*(_shared_or_by_row(x, b.shape[:axis]) for x in (a, carry)), strict=True)
    rows = b, by_row, lengths, *as_booleans((mask, resets)), wrong_rows((mask, resets), axis)
    final, outputs = with_rows_in_place(run_rows, shared, rows, axis)
    return final.astype(carry_dtype), time.move_axis(outputs.astype(dtype), axis, time_axis)


def _types(a: jax.Array, b: jax.Array, carry: jax.Array | None) -> tuple[np.dtype, ...]:
    """The types of the outputs, of the final carry and of the sums."""
    with jax.numpy_dtype_promotion("standard"):
        kind = complex if any(map(jnp.iscomplexobj, jax.tree.leaves((a, b, carry)))) else float
        dtype = jnp.result_type(a, b, kind)
        wide = jnp.result_type(dtype, jnp.float32, 0 if carry is None else carry)
        if carry is None or jax.typeof(carry).weak_type:
            return dtype, wide, wide
        return dtype, jnp.result_type(carry, kind), wide


def _shared_or_by_row(array: jax.Array | None, batch_shape: Shape) -> PyTree:
    if array is None or all(size == 1 for size in array.shape[: len(batch_shape)]):
        return array, None
    return None, jnp.broadcast_to(array, (*batch_shape, *array.shape[len(batch_shape) :]))


def _in_a_loop(
    reverse: bool,
    time_axis: int,
    implementation: Implementation,
    platform: str,
    a: jax.Array,
    b: jax.Array,
    start: jax.Array,
    mask: jax.Array | None,
    resets: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    is_small = jax.export.is_symbolic_dim(start.size) or start.size < _SMALL_COMPLEX_STEP
    if implementation is None and jnp.iscomplexobj(start) and is_small and platform == "cpu":
        implementation = "xla"

    def parts(z: jax.Array) -> list[jax.Array]:  # Only real arithmetic is compiled.
        return [z.real, z.imag] if jnp.iscomplexobj(z) and implementation != "xla" else [z]

    def cell(h: list[jax.Array], x: PyTree) -> PyTree:
        a, b = x[0] or steady, x[1]
        if len(h) == 1:
            h = [a[0] * h[0] + b[0]]
        else:
            h = [a[0] * h[0] - a[1] * h[1] + b[0], a[0] * h[1] + a[1] * h[0] + b[1]]
        return h, h

    # A decay that does not change over time is never spread over it.
    is_steady = a.shape[-2] == 1 != b.shape[-2]
    if is_steady and mask is not None and a.shape[:-2] == mask.shape[:-1]:
        a = jnp.where(mask.any(-1)[..., None, None], a, 0)  # That of an empty row may be NaN.
    steady = parts(a[..., 0, :]) if is_steady else []
    inputs = [] if steady else parts(jnp.broadcast_to(a, b.shape)), parts(b)
    axis = b.ndim - 2
    # Back in the caller's layout, XLA cancels both moves and copies nothing.
    inputs, mask, resets = time.move_axis((inputs, mask, resets), axis, time_axis)
    results = unroll(
        cell, parts(start), inputs, mask=mask, resets=resets, batch_ndim=axis,
        time_major=time_axis == 0, reverse=reverse, implementation=implementation,
    )  # fmt: skip
    final, outputs = (lax.complex(*h) if len(h) == 2 else h[0] for h in results)
    return final, time.move_axis(outputs, time_axis, axis)


def _in_parallel(
    reverse: bool,
    a: jax.Array,
    b: jax.Array,
    start: jax.Array,
    mask: jax.Array | None,
    resets: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    axis = b.ndim - 2
    a = jnp.broadcast_to(a, (*a.shape[:axis], b.shape[axis], a.shape[-1]))
    if mask is not None:
        a, b = jnp.where(mask[..., None], a, 1), jnp.where(mask[..., None], b, 0)
    cut = None if resets is None else time.restarts(resets, mask, reverse=reverse)[..., None]
    if cut is not None:
        a = jnp.broadcast_to(a, (*cut.shape[:-1], a.shape[-1]))

    def after(first: jax.Array | None, rest: jax.Array) -> jax.Array:
        first = rest[..., :0, :].any(axis).astype(rest.dtype) if first is None else first
        return jnp.concatenate([first[..., None, :], rest][:: -1 if reverse else 1], axis)

    # The carry is one more step, before the others.
    steps = after(None, a), after(start, b), None if cut is None else after(None, cut)
    h = parallel_scan(reverse, *steps)
    final, outputs = (h[..., 0, :], h[..., :-1, :]) if reverse else (h[..., -1, :], h[..., 1:, :])
    return final, outputs if mask is None else jnp.where(mask[..., None], outputs, 0)
