"""`rnn`, `step` and `explain`: check once, then dispatch."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_rnn._api.pack import check_packed, check_product_dtype, without_derivatives
from jax_rnn._backends import choice, stacks
from jax_rnn._base.types import ArrayOrList, Implementation, PyTree, Shape
from jax_rnn._cells.mixing import MixingSpec
from jax_rnn._checks.arrays import as_features, as_flags, as_key, as_lengths, is_float
from jax_rnn._checks.named import named_like
from jax_rnn._checks.scalars import as_flag, as_interval
from jax_rnn._checks.trees import as_reset_carry
from jax_rnn._engine.call import Arguments, Call
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.wrappers import ByWrapper, Wrapper
from jax_rnn._params import Carry
from jax_rnn._spec import Spec, check_spec
from jax_rnn._weights.flat import check_flat, is_flat
from jax_rnn._weights.packed import is_packed
from jax_rnn._weights.trees import check_carry, check_cell_count, check_params, zero_carry

ParamsLike: TypeAlias = Sequence[PyTree] | jax.Array | np.ndarray  # One entry a cell, or flat.
CarryLike: TypeAlias = Sequence[PyTree]
Features: TypeAlias = jax.Array | np.ndarray | list[ArrayOrList]


def rnn(
    spec: Spec,
    params: ParamsLike,
    inputs: Features,
    carry: CarryLike | None = None,
    *,
    seq_lengths: ArrayOrList | None = None,
    mask: ArrayOrList | None = None,
    resets: ArrayOrList | None = None,
    reset_carry: CarryLike | None = None,
    time_major: bool = False,
    dropout_key: jax.Array | None = None,
    checkpoint_every: int | None = None,
    product_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Carry, jax.Array]:
    """Runs a stack of recurrent layers over sequences.

    Args:
        spec: The stack.
        params: Its parameters, from `init`, as one vector from `to_flat`, or from `pack`.
        inputs: `[*batch, time, features]`, with any number of batch axes. What a skipped step
            holds, NaN included, reaches no result and no gradient. Integers and booleans take the
            parameters' type.
        carry: The state before the first step. That of `zero_carry` by default.
        seq_lengths: Real steps in each row, `[*batch]`. Later steps are skipped.
        mask: False where a step is skipped, `[*batch, time]`. It may have holes.
        resets: True where a new sequence starts, `[*batch, time]`.
        reset_carry: The state that a reset restores, which is that of `zero_carry` by default. Its
            leaves broadcast to the carry's, and a None leaf is left alone.
        time_major: Whether time is the first axis of `inputs`, `mask`, `resets` and the outputs.
        dropout_key: Turns on the spec's dropout between layers.
        checkpoint_every: Keeps one carry every so many steps for gradients; recomputes the rest.
        product_dtype: With bfloat16, the factors of matrix products are rounded to it, and so may
            those of their gradients be. Sums and all arrays keep their types.
        implementation: None picks the fastest that serves the call. A named one runs or raises.

    Returns:
        The carry after the last step run, and the last layer's output at every step,
        `[*batch, time, spec.output_size]`, which is zero at skipped steps.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.LSTMSpec(input_size=3, hidden_size=8, num_layers=2)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> carry, outputs = jax_rnn.rnn(spec, params, jnp.ones((2, 5, 3)), seq_lengths=[5, 2])
        >>> outputs.shape, bool(outputs[1, 2:].any())
        ((2, 5, 8), False)
    """
    carry, outputs = stacks.run_stack(*check_call(
        spec, params, inputs, carry, seq_lengths, mask, resets, reset_carry, time_major,
        dropout_key, checkpoint_every, implementation, product_dtype=product_dtype,
    ))  # fmt: skip
    return carry, outputs


def step(
    spec: Spec,
    params: ParamsLike,
    carry: CarryLike | None,
    x: Features,
    *,
    mask: ArrayOrList | None = None,
    reset: ArrayOrList | None = None,
    reset_carry: CarryLike | None = None,
    dropout_key: jax.Array | None = None,
    product_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Carry, jax.Array]:
    """Runs one step of the stack, so that `partial(step, spec, params)` is a `lax.scan` body.

    Args:
        spec: The stack. It must run forward only.
        params: Its parameters, as a tuple, as one vector, or from `pack`.
        carry: The state before the step, from `zero_carry` or an earlier call.
        x: `[*batch, features]`.
        mask: False for rows that skip this step, `[*batch]`.
        reset: True for rows that start a new sequence here, `[*batch]`. A row that skips the step
            keeps its carry, so give the reset again at its next real step.
        reset_carry: The state that a reset restores, as in `rnn`.
        dropout_key: Turns on dropout between layers. Use a fresh key for each call.
        product_dtype: The type of the matrix products' factors, as in `rnn`.
        implementation: None picks the fastest that serves the call. A named one runs or raises.

    Returns:
        The next carry, and the last layer's output, `[*batch, spec.output_size]`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.GRUSpec(input_size=3, hidden_size=8)
        >>> params, carry = jax_rnn.init(jax.random.key(0), spec), jax_rnn.zero_carry(spec, 2)
        >>> carry, y = jax_rnn.step(spec, params, carry, jnp.ones((2, 3)), reset=[True, False])
        >>> y.shape
        (2, 8)
    """
    inputs, mask, resets = as_one_step(spec, x, mask, reset)
    carry, outputs = rnn(
        spec, params, inputs, carry, mask=mask, resets=resets, reset_carry=reset_carry,
        time_major=True, dropout_key=dropout_key, product_dtype=product_dtype,
        implementation=implementation,
    )  # fmt: skip
    return carry, outputs[0]


def explain(
    spec: Spec,
    params: ParamsLike,
    inputs: Features,
    carry: CarryLike | None = None,
    *,
    seq_lengths: ArrayOrList | None = None,
    mask: ArrayOrList | None = None,
    resets: ArrayOrList | None = None,
    reset_carry: CarryLike | None = None,
    time_major: bool = False,
    dropout_key: jax.Array | None = None,
    checkpoint_every: int | None = None,
    product_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    verbose: bool = False,
) -> str:
    """Says which implementation `rnn` runs for these arguments, and why not a faster one.

    Args:
        verbose: Whether to list a compiled cell's forward and backward passes below the line.

    Returns:
        One line that starts with the implementation's name. It speaks of the device that holds
        `inputs`, or of JAX's default device.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.GRUSpec(input_size=3, hidden_size=8)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> jax_rnn.explain(spec, params, jnp.ones((2, 5, 3)), implementation="xla")
        'xla: the scan, as asked'
    """
    return stacks.explain_stack(*check_call(
        spec, params, inputs, carry, seq_lengths, mask, resets, reset_carry, time_major,
        dropout_key, checkpoint_every, implementation, product_dtype=product_dtype,
    ), verbose=verbose)  # fmt: skip


def as_one_step(
    spec: Spec, x: Features, mask: ArrayOrList | None, reset: ArrayOrList | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """A step's arguments as the time-major inputs, mask and resets of a sequence."""
    check_spec(spec)
    if spec.bidirectional or spec.reverse:
        raise ValueError(
            f"`step` runs forward only, but a {'reverse' if spec.reverse else 'bidirectional'} "
            "`spec` needs the whole sequence. Use `rnn`."
        )
    array = as_features("x", x)
    if array.ndim == 0:
        raise ValueError("`x` has shape (), but must be [*batch, features].")
    _check_width("x", array.shape, spec)
    flags = (as_flags("mask", mask, array.shape[:-1]), as_flags("reset", reset, array.shape[:-1]))
    return jax.tree.map(lambda leaf: leaf[None], (array, *flags))


def _check_width(name: str, shape: Shape, spec: Spec) -> None:
    if shape[-1] != spec.input_size:
        raise ValueError(
            f"`{name}` has shape {shape}, so {shape[-1]} features, but the spec has "
            f"input_size={spec.input_size}. Put features on the last axis, or build the spec with "
            f"input_size={shape[-1]}."
        )


def check_call(
    spec: Spec,
    params: ParamsLike,
    inputs: Features,
    carry: CarryLike | None,
    seq_lengths: ArrayOrList | None,
    mask: ArrayOrList | None,
    resets: ArrayOrList | None,
    reset_carry: CarryLike | None,
    time_major: bool,
    dropout_key: jax.Array | None,
    checkpoint_every: int | None,
    implementation: Implementation,
    wrappers: tuple[Wrapper, ...] = (),
    wrapper_weights: tuple[ByWrapper, ...] = (),
    product_dtype: DTypeLike | None = None,
) -> tuple[Call, Arguments]:
    """Checks the arguments of `rnn`, and sorts them into what is static and what is not."""
    check_spec(spec)
    further = ["chunked"] if isinstance(spec, MixingSpec) else []
    choice.check_implementation(implementation, *further)
    weights: PyTree
    if packed := is_packed(params):
        weights = check_packed(spec, params)
    else:
        weights = (
            check_flat(spec, params, "params") if is_flat(params) else check_params(spec, params)
        )
    x, time_major = as_features("inputs", inputs), as_flag("time_major", time_major)
    if x.ndim < 2:
        raise ValueError(
            f"`inputs` has shape {x.shape}, but must be [*batch, time, features]. "
            "For a single step, use `step`."
        )
    _check_width("inputs", x.shape, spec)
    leading = x.shape[:-1]
    steps, batch_shape = (leading[0], leading[1:]) if time_major else (leading[-1], leading[:-1])
    state = None if carry is None else check_carry(spec, carry, batch_shape)
    typed_weights = np.zeros((), weights[0].layout.param_dtype) if packed else weights
    dtype = _promote(typed_weights, x, wrapper_weights)
    state_dtype = _promote(np.zeros((), dtype), np.float32(0), state)
    fresh, resets_partly = None, False
    if reset_carry is not None:
        types = state or jax.eval_shape(lambda: zero_carry(spec, batch_shape, state_dtype))
        entries = tuple(check_cell_count("reset_carry", reset_carry, spec, "zero_carry"))
        names = (f"reset_carry[{index}]" for index in range(spec.num_cells))
        fresh = as_reset_carry(tuple(map(named_like, names, entries, types)), types)
        resets_partly = len(jax.tree.leaves(fresh)) < len(jax.tree.leaves(types))
    key = None if dropout_key is None else as_key("dropout_key", dropout_key)
    arguments = Arguments(
        params=weights,
        inputs=x,
        carry=state,
        lengths=as_lengths(seq_lengths, batch_shape, steps),
        mask=as_flags("mask", mask, leading),
        resets=as_flags("resets", resets, leading),
        reset_carry=None if resets is None else fresh,
        dropout_key=key,
        wrapper_weights=wrapper_weights,
    )
    settings = Settings(
        batch_shape=batch_shape,
        steps=steps,
        time_major=time_major,
        reverse=spec.reverse,
        checkpoint_every=as_interval(checkpoint_every),
        precision=jax.default_matmul_precision.value,
        product_dtype=check_product_dtype(product_dtype, weights),
        implementation=implementation,
    )
    call = Call(
        spec=spec,
        settings=settings,
        dtype=dtype,
        state_dtype=state_dtype,
        has_lengths=seq_lengths is not None,
        has_mask=mask is not None,
        has_resets=resets is not None,
        resets_partly=resets_partly and resets is not None,
        is_packed=packed,
        wrappers=wrappers,
    )
    return call, without_derivatives(arguments) if packed else arguments


def _promote(*trees: PyTree) -> np.dtype:
    # Without x64, NumPy's float64 counts as float32, as it does everywhere in JAX.
    floats = filter(is_float, jax.tree.leaves(trees))
    dtypes = {jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in floats}
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes or [np.float32])
