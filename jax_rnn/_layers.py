"""`rnn`, `step` and `explain`: check once, then dispatch."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends import choice
from jax_rnn._backends.kernel import Call
from jax_rnn._checks import as_flags, as_float_array, as_interval, as_key, as_lengths
from jax_rnn._engine import dispatch
from jax_rnn._flat import check_flat, is_flat
from jax_rnn._params import Carry, Params, check_carry, check_params
from jax_rnn._spec import Spec, as_flag, check_spec

Implementation: TypeAlias = Literal["xla", "cpu", "cudnn"] | None


def rnn(
    spec: Spec,
    params: Params | jax.Array,
    inputs: Any,
    carry: Carry | None = None,
    *,
    seq_lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    time_major: bool = False,
    dropout_key: jax.Array | None = None,
    checkpoint_every: int | None = None,
    implementation: Implementation = None,
) -> tuple[Carry, jax.Array]:
    """Runs a stack of LSTM, GRU or Elman layers over sequences.

    Args:
        spec: The stack.
        params: Its parameters, from `init`, or as one vector from `to_flat`.
        inputs: `[*batch, time, features]`, with any number of batch axes. What a skipped step
            holds, NaN included, reaches no result and no gradient.
        carry: The state before the first step. Zeros by default.
        seq_lengths: Real steps in each row, `[*batch]`. Later steps are skipped.
        mask: False where a step is skipped, `[*batch, time]`. It may have holes.
        resets: True where a new sequence starts from a zero carry, `[*batch, time]`.
        time_major: Whether time is the first axis of `inputs`, `mask`, `resets` and the outputs.
        dropout_key: Turns on the spec's dropout between layers.
        checkpoint_every: Keeps one carry every so many steps for gradients; recomputes the rest.
        implementation: None picks the fastest that serves the call. A named one runs or raises.

    Returns:
        The carry after the last step run, and the last layer's output at every step,
        `[*batch, time, spec.output_size]`, which is zero at skipped steps.
    """
    call, arguments = _check_sequence_call(
        spec, params, inputs, carry, seq_lengths, mask, resets, time_major, dropout_key,
        checkpoint_every, implementation,
    )  # fmt: skip
    return dispatch.run(choice.choose(call), call, arguments)


def step(
    spec: Spec,
    params: Params | jax.Array,
    carry: Carry | None,
    x: Any,
    *,
    mask: Any = None,
    reset: Any = None,
    dropout_key: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[Carry, jax.Array]:
    """Runs one step of the stack, so that `partial(step, spec, params)` is a `lax.scan` body.

    Args:
        spec: The stack. It must run forward only.
        params: Its parameters, as a tuple or as one vector.
        carry: The state before the step, from `zero_carry` or an earlier call.
        x: `[*batch, features]`.
        mask: False for rows that skip this step, `[*batch]`.
        reset: True for rows that start a new sequence here, `[*batch]`. A row that skips the step
            keeps its carry, so give the reset again at its next real step.
        dropout_key: Turns on dropout between layers. Use a fresh key for each call.
        implementation: None picks the fastest that serves the call. A named one runs or raises.

    Returns:
        The next carry, and the last layer's output, `[*batch, spec.output_size]`.
    """
    check_spec(spec)
    if spec.bidirectional or spec.reverse:
        raise ValueError(
            f"`step` cannot run a {'reverse' if spec.reverse else 'bidirectional'} spec, which "
            "needs the whole sequence. Use `rnn`."
        )
    x = as_float_array("x", x)
    if x.ndim == 0:
        raise ValueError("`x` has shape (), but must be [*batch, features].")
    _check_features("x", x, spec)
    flags = (as_flags("mask", mask, x.shape[:-1]), as_flags("reset", reset, x.shape[:-1]))
    mask, resets = (None if flag is None else flag[None] for flag in flags)
    carry, outputs = rnn(
        spec, params, x[None], carry, mask=mask, resets=resets, time_major=True,
        dropout_key=dropout_key, implementation=implementation,
    )  # fmt: skip
    return carry, outputs[0]


def explain(
    spec: Spec,
    params: Params | jax.Array,
    inputs: Any,
    carry: Carry | None = None,
    *,
    seq_lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    time_major: bool = False,
    dropout_key: jax.Array | None = None,
    checkpoint_every: int | None = None,
    implementation: Implementation = None,
) -> str:
    """Says which implementation `rnn` runs for these arguments, and why not a faster one.

    Returns:
        One line that starts with the implementation's name. It speaks of the device that holds
        `inputs`, or of JAX's default device.
    """
    call, arguments = _check_sequence_call(
        spec, params, inputs, carry, seq_lengths, mask, resets, time_major, dropout_key,
        checkpoint_every, implementation,
    )  # fmt: skip
    return choice.explain(call, arguments.inputs)


def _check_features(name: str, inputs: Any, spec: Spec) -> None:
    if inputs.shape[-1] != spec.input_size:
        raise ValueError(
            f"`{name}` has {inputs.shape[-1]} features (shape {inputs.shape}), but the spec has "
            f"input_size={spec.input_size}. Put features on the last axis, or build the spec with "
            f"input_size={inputs.shape[-1]}."
        )


def _check_sequence_call(
    spec: Spec,
    params: Any,
    inputs: Any,
    carry: Any,
    seq_lengths: Any,
    mask: Any,
    resets: Any,
    time_major: bool,
    dropout_key: Any,
    checkpoint_every: Any,
    implementation: Any,
) -> tuple[Call, dispatch.Arguments]:
    check_spec(spec)
    names = ("xla", "cpu", "cudnn")
    if not (
        implementation is None or (isinstance(implementation, str) and implementation in names)
    ):
        raise ValueError(
            f'`implementation` must be None, "xla", "cpu" or "cudnn", but got {implementation!r}.'
        )
    params = check_flat(spec, params, "params") if is_flat(params) else check_params(spec, params)
    inputs, time_major = as_float_array("inputs", inputs), as_flag("time_major", time_major)
    if inputs.ndim < 2:
        raise ValueError(
            f"`inputs` has shape {inputs.shape}, but must be [*batch, time, features]. "
            "For a single step, use `step`."
        )
    _check_features("inputs", inputs, spec)
    leading = inputs.shape[:-1]
    steps, batch_shape = (leading[0], leading[1:]) if time_major else (leading[-1], leading[:-1])
    key = None if dropout_key is None else as_key("dropout_key", dropout_key)
    arguments = dispatch.Arguments(
        params=params,
        inputs=inputs,
        carry=None if carry is None else check_carry(spec, carry, batch_shape),
        lengths=as_lengths(seq_lengths, batch_shape, steps),
        mask=as_flags("mask", mask, leading),
        resets=as_flags("resets", resets, leading),
        dropout_key=key if spec.dropout > 0 and spec.num_layers > 1 else None,
    )
    dtype = _promote(params, inputs)
    call = Call(
        spec=spec,
        batch_shape=batch_shape,
        steps=steps,
        dtype=dtype,
        state_dtype=_promote(np.zeros((), dtype), np.float32(0), arguments.carry),
        has_lengths=seq_lengths is not None,
        has_mask=mask is not None,
        has_resets=resets is not None,
        time_major=time_major,
        checkpoint_every=as_interval(checkpoint_every),
        precision=jax.default_matmul_precision.value,
        implementation=implementation,
    )
    return call, arguments


def _promote(*trees: Any) -> np.dtype:
    # Without x64, NumPy's float64 counts as float32, as it does everywhere in JAX.
    dtypes = {jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(trees)}
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)
