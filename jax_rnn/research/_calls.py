"""`rnn`, `step` and `explain` with the research options."""

from collections.abc import Sequence

import jax
from jax.typing import DTypeLike

from jax_rnn._api.layers import CarryLike, Features, ParamsLike, as_one_step, check_call
from jax_rnn._backends import stacks
from jax_rnn._base.types import ArrayOrList, Implementation, PyTree
from jax_rnn._cells.layer_norm import LayerNormParams, check_layer_norm
from jax_rnn._checks.scalars import as_flag, as_number, as_rate
from jax_rnn._engine.wrappers import ByWrapper, Wrapper
from jax_rnn._params import Carry
from jax_rnn._spec import GatedSpec, LSTMSpec, Spec, check_spec
from jax_rnn.research._wrappers import (
    InputDropout,
    LayerNorm,
    RecurrentDropout,
    ReturnCarries,
    Zoneout,
)


def rnn(
    spec: Spec,
    params: ParamsLike,
    inputs: Features,
    carry: CarryLike | None = None,
    *,
    layer_norm: Sequence[LayerNormParams] | None = None,
    epsilon: float = 1e-5,
    zoneout: float | tuple[float, float] = 0.0,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    return_carries: bool = False,
    seq_lengths: ArrayOrList | None = None,
    mask: ArrayOrList | None = None,
    resets: ArrayOrList | None = None,
    reset_carry: CarryLike | None = None,
    time_major: bool = False,
    dropout_key: jax.Array | None = None,
    checkpoint_every: int | None = None,
    product_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[PyTree, ...]:
    """Runs a stack as `jax_rnn.rnn` does, with any mix of the options below.

    The other arguments, and the rules for padding, resets and types, are those of `jax_rnn.rnn`.

    Args:
        layer_norm: From `init_layer_norm`. Makes each cell a layer-normalized LSTM or GRU.
        epsilon: Added to the variance in layer normalization.
        zoneout: The probability that a unit keeps its previous value at a step. An LSTM also takes
            a pair, for `(c, h)`. Without a `dropout_key`, each unit takes its expected value.
        input_dropout: Variational dropout on each layer's inputs: one mask for each row and layer.
        recurrent_dropout: Variational dropout on `h` where it enters the recurrent product: one
            mask for each row and cell.
        return_carries: Whether to return the carry after every step too.
        dropout_key: Turns on every kind of noise, the spec's dropout included. None evaluates.

    Returns:
        `(carry, outputs)`, or `(carry, outputs, carries)` with `return_carries`. `carries` is a
        carry whose arrays have the time axis of `outputs`. At a skipped step it holds the state
        that passes through.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import research
        >>> spec = jax_rnn.LSTMSpec(input_size=3, hidden_size=8)
        >>> params, norms = jax_rnn.init(jax.random.key(0), spec), research.init_layer_norm(spec)
        >>> research.rnn(spec, params, jnp.ones((2, 5, 3)), layer_norm=norms, zoneout=0.1)[1].shape
        (2, 5, 8)
    """
    wrappers, wrapper_weights = _as_wrappers(
        spec, layer_norm, epsilon, zoneout, input_dropout, recurrent_dropout, return_carries,
        dropout_key is not None,
    )  # fmt: skip
    return stacks.run_stack(*check_call(
        spec, params, inputs, carry, seq_lengths, mask, resets, reset_carry, time_major,
        dropout_key, checkpoint_every, implementation, wrappers, wrapper_weights, product_dtype,
    ))  # fmt: skip


def explain(
    spec: Spec,
    params: ParamsLike,
    inputs: Features,
    carry: CarryLike | None = None,
    *,
    layer_norm: Sequence[LayerNormParams] | None = None,
    epsilon: float = 1e-5,
    zoneout: float | tuple[float, float] = 0.0,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    return_carries: bool = False,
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
    """Says which implementation `research.rnn` runs for these arguments, as `jax_rnn.explain`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import research
        >>> spec = jax_rnn.GRUSpec(input_size=3, hidden_size=8)
        >>> params, inputs = jax_rnn.init(jax.random.key(0), spec), jnp.ones((2, 5, 3))
        >>> "zoneout" in research.explain(spec, params, inputs, zoneout=0.1)
        True
    """
    wrappers, wrapper_weights = _as_wrappers(
        spec, layer_norm, epsilon, zoneout, input_dropout, recurrent_dropout, return_carries,
        dropout_key is not None,
    )  # fmt: skip
    return stacks.explain_stack(*check_call(
        spec, params, inputs, carry, seq_lengths, mask, resets, reset_carry, time_major,
        dropout_key, checkpoint_every, implementation, wrappers, wrapper_weights, product_dtype,
    ), verbose=verbose)  # fmt: skip


def step(
    spec: Spec,
    params: ParamsLike,
    carry: CarryLike | None,
    x: Features,
    *,
    layer_norm: Sequence[LayerNormParams] | None = None,
    epsilon: float = 1e-5,
    zoneout: float | tuple[float, float] = 0.0,
    mask: ArrayOrList | None = None,
    reset: ArrayOrList | None = None,
    reset_carry: CarryLike | None = None,
    dropout_key: jax.Array | None = None,
    product_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[Carry, jax.Array]:
    """Runs one step as `jax_rnn.step` does, with the options of `research.rnn`.

    Variational dropout holds a mask for a whole sequence, so it is not an option of a step.

    Returns:
        The next carry, and the last layer's output.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import research
        >>> spec = jax_rnn.GRUSpec(input_size=3, hidden_size=8)
        >>> params, carry = jax_rnn.init(jax.random.key(0), spec), jax_rnn.zero_carry(spec, 2)
        >>> carry, y = research.step(spec, params, carry, jnp.ones((2, 3)), zoneout=1.0)
        >>> bool(y.any())  # Every unit kept its zero.
        False
    """
    inputs, mask, resets = as_one_step(spec, x, mask, reset)
    final, outputs = rnn(
        spec, params, inputs, carry, layer_norm=layer_norm, epsilon=epsilon, zoneout=zoneout,
        mask=mask, resets=resets, reset_carry=reset_carry, time_major=True,
        dropout_key=dropout_key, product_dtype=product_dtype, implementation=implementation,
    )  # fmt: skip
    return final, outputs[0]


def _as_wrappers(
    spec: Spec,
    layer_norm: Sequence[LayerNormParams] | None,
    epsilon: float,
    zoneout: float | tuple[float, float],
    input_dropout: float,
    recurrent_dropout: float,
    return_carries: bool,
    has_key: bool,
) -> tuple[tuple[Wrapper, ...], tuple[ByWrapper, ...]]:
    """Checks the options, and returns the wrappers of those in use, and their weights."""
    check_spec(spec)
    norms = () if layer_norm is None else check_layer_norm(spec, layer_norm)
    if (epsilon := as_number("epsilon", epsilon)) <= 0:
        raise ValueError(f"`epsilon` must be above 0, but got {epsilon}.")
    count = 2 if isinstance(spec, LSTMSpec) else 1
    is_pair = count == 2 and isinstance(zoneout, tuple | list) and len(zoneout) == 2
    rates = tuple(as_rate("zoneout", rate) for rate in (zoneout if is_pair else [zoneout] * count))  # type: ignore[union-attr]
    recurrent_dropout = as_rate("recurrent_dropout", recurrent_dropout)
    for name, rate in (("zoneout", max(rates)), ("recurrent_dropout", recurrent_dropout)):
        if rate and not isinstance(spec, GatedSpec):
            raise TypeError(
                f"`{name}` needs an LSTMSpec, GRUSpec or ElmanSpec, not a {type(spec).__name__}."
            )
    return_carries = as_flag("return_carries", return_carries)
    input_dropout = as_rate("input_dropout", input_dropout)

    wrappers: list[Wrapper] = []
    if norms:
        wrappers.append(LayerNorm(epsilon))
    if any(rates):
        wrappers.append(Zoneout(rates))
    if recurrent_dropout and has_key:
        wrappers.append(RecurrentDropout(recurrent_dropout))
    if input_dropout and has_key:
        wrappers.append(InputDropout(input_dropout))
    if return_carries:
        wrappers.append(ReturnCarries())
    return tuple(wrappers), tuple({LayerNorm.name: norm} for norm in norms)
