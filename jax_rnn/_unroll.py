"""The layers' contract for a cell of the user's own."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn._checks import Shape, as_array, as_flags, as_interval, as_lengths
from jax_rnn._spec import as_flag, as_size
from jax_rnn._time import Cell, in_chunks, real_steps, restarts, scan_steps


def unroll(
    cell: Cell,
    carry: Any,
    inputs: Any,
    *,
    seq_lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    reset_carry: Any = None,
    batch_ndim: int = 1,
    time_major: bool = False,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> tuple[Any, Any]:
    """Runs your own cell over time, with the padding and reset rules of `rnn`.

    Args:
        cell: `cell(carry, x) -> (carry, y)` over any pytrees whose leaves have the batch first.
            A skipped step shows it zeros for `x`, so it must be finite there.
        carry: The state before the first step.
        inputs: A pytree of `[*batch, time, ...]` arrays.
        seq_lengths: Real steps in each row, `[*batch]`.
        mask: False where a step is skipped, `[*batch, time]`.
        resets: True where a new sequence starts, `[*batch, time]`.
        reset_carry: The state that a reset restores. Its leaves broadcast to the carry's.
            Zeros by default.
        batch_ndim: How many batch axes there are.
        time_major: Whether time is the first axis of `inputs`, `mask`, `resets` and the outputs.
        reverse: Whether to run from the last real step to the first. Outputs stay in input order.
        checkpoint_every: Keeps one carry every so many steps for gradients; recomputes the rest.

    Returns:
        The carry after the last step run, and every step's `y`, which is zero at skipped steps.
    """
    if not callable(cell):
        raise TypeError(f"`cell` must be a function (carry, x) -> (carry, y), but got {cell!r}.")
    batch_ndim = as_size("batch_ndim", batch_ndim, least=0)
    time_axis = 0 if as_flag("time_major", time_major) else batch_ndim
    reverse, checkpoint_every = as_flag("reverse", reverse), as_interval(checkpoint_every)
    inputs, carry = _as_arrays("inputs", inputs), _as_arrays("carry", carry)
    if not jax.tree.leaves(inputs):
        raise ValueError("`inputs` holds no array, so there is no time axis to run over.")
    leading = jax.tree.leaves(inputs)[0].shape[: batch_ndim + 1]
    if len(leading) <= batch_ndim:
        raise ValueError(
            f"`inputs` has shape {leading}, but needs {batch_ndim} batch axes and a time axis. "
            "Set `batch_ndim` to the number of batch axes."
        )
    steps, batch_shape = leading[time_axis], leading[:time_axis] + leading[time_axis + 1 :]
    _check_leading("inputs", inputs, leading)
    _check_leading("carry", carry, batch_shape)
    if reset_carry is not None:
        reset_carry = _like_carry(_as_arrays("reset_carry", reset_carry), carry)

    def move(tree: Any, source: int, destination: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)

    mask = move(as_flags("mask", mask, leading), time_axis, -1)
    resets = move(as_flags("resets", resets, leading), time_axis, -1)
    real = real_steps(as_lengths(seq_lengths, batch_shape, steps), mask, steps)
    restart = None if resets is None else restarts(resets, real, backward=reverse)

    def checked_cell(state: Any, x: Any) -> tuple[Any, Any]:
        result = cell(state, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"`cell` must return (carry, y), but gave {type(result).__name__}.")
        y = _as_arrays("y", result[1])
        _check_leading("y", y, batch_shape)
        return _as_next_carry(result[0], state), y

    def run(state: Any, chunk: Any) -> tuple[Any, Any]:
        xs, real, restart = chunk
        return scan_steps(checked_cell, state, xs, real, restart, reset_carry, backward=reverse)

    xs = (move(inputs, time_axis, 0), move(real, -1, 0), move(restart, -1, 0))
    carry, outputs = in_chunks(run, carry, xs, size=checkpoint_every, backward=reverse)
    return carry, move(outputs, 0, time_axis)


def _as_arrays(name: str, tree: Any) -> Any:
    def convert(path: Any, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):  # PRNG keys among them.
            return leaf
        return jnp.asarray(as_array(name + jax.tree_util.keystr(path), leaf))

    return jax.tree.map_with_path(convert, tree)


def _check_leading(name: str, tree: Any, leading: Shape) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(leading)] != leading:
            raise ValueError(
                f"`{name}{jax.tree_util.keystr(path)}` has shape {leaf.shape}, but must start with "
                f"{leading}, as the inputs do. Check `batch_ndim` and `time_major`."
            )


def _check_structure(name: str, tree: Any, carry: Any) -> None:
    structure: Any = jax.tree.structure(tree)
    if structure != jax.tree.structure(carry):
        raise TypeError(
            f"{name} has the structure {structure}, but `carry` has {jax.tree.structure(carry)}."
        )


def _like_carry(reset_carry: Any, carry: Any) -> Any:
    _check_structure("`reset_carry`", reset_carry, carry)

    def broadcast(path: Any, leaf: jax.Array, like: jax.Array) -> jax.Array:
        if leaf.dtype != like.dtype:
            if not _widens_or_rounds(leaf.dtype, like.dtype):
                raise TypeError(
                    f"`reset_carry{jax.tree_util.keystr(path)}` has type {leaf.dtype}, which the "
                    f"carry's {like.dtype} cannot hold. Give both the same type."
                )
            leaf = leaf.astype(like.dtype)
        try:
            return jnp.broadcast_to(leaf, like.shape)
        except ValueError:
            raise ValueError(
                f"`reset_carry{jax.tree_util.keystr(path)}` has shape {leaf.shape}, which does not "
                f"broadcast to the carry's {like.shape}."
            ) from None

    return jax.tree.map_with_path(broadcast, reset_carry, carry)


def _widens_or_rounds(source: Any, target: Any) -> bool:
    """Whether a cast stays within its kind of number, or goes up to a more general one."""
    kinds = (jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating)
    return any(
        jnp.issubdtype(source, kind) and jnp.issubdtype(target, wider)
        for index, kind in enumerate(kinds)
        for wider in kinds[index:]
    )


def _as_next_carry(new: Any, old: Any) -> Any:
    """Returns the cell's new carry in the types of the old one."""
    _check_structure("The carry that `cell` returns", new, old)

    def convert(path: Any, leaf: jax.Array, like: jax.Array) -> jax.Array:
        floats = all(jnp.issubdtype(a.dtype, jnp.floating) for a in (leaf, like))
        if leaf.shape != like.shape or not (floats or leaf.dtype == like.dtype):
            raise ValueError(
                f"`cell` turned `carry{jax.tree_util.keystr(path)}` from {like.dtype} {like.shape} "
                f"into {leaf.dtype} {leaf.shape}. A carry must keep its shape and kind of type."
            )
        return leaf.astype(like.dtype) if floats else leaf

    return jax.tree.map_with_path(convert, _as_arrays("carry", new), old)
