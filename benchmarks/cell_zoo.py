"""Cells as researchers write them, in several styles. None knows of jax_rnn."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax.nn import sigmoid

Step: TypeAlias = Callable[[Any, jax.Array], tuple[Any, jax.Array]]  # (carry, x) -> (carry, y)


class Cell(NamedTuple):
    """`step(params, carry, x) -> (carry, y)`, with parameters and a carry for it."""

    step: Callable[[Any, Any, jax.Array], tuple[Any, jax.Array]]
    params: Any
    carry: Any


def _weights(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, shape[-2] ** -0.5 if shape[1:] else 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def _zeros(rows: int, units: int, count: int) -> tuple[np.ndarray, ...]:
    return (np.zeros((rows, units), np.float32),) * count


def normalize(x: jax.Array, gain: jax.Array) -> jax.Array:
    return (
        (x - x.mean(-1, keepdims=True))
        * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        * (1 + gain)
    )


def _of_flax(cell: linen.RNNCellBase, rows: int, inputs: int) -> Cell:
    carry = cell.initialize_carry(jax.random.key(0), (rows, inputs))
    params = jax.jit(cell.init)(jax.random.key(0), carry, jnp.zeros((rows, inputs)))
    return Cell(cell.apply, params, carry)  # type: ignore[arg-type]


def flax_gru(rows: int, inputs: int, units: int) -> Cell:
    """Flax's own, with one product for each gate."""
    return _of_flax(linen.GRUCell(units), rows, inputs)


def flax_lstm(rows: int, inputs: int, units: int) -> Cell:
    """Flax's own, which joins its matrices at each step."""
    return _of_flax(linen.OptimizedLSTMCell(units), rows, inputs)


def layer_norm_lstm(rows: int, inputs: int, units: int) -> Cell:
    """Ba, Kiros and Hinton (2016)."""

    def step(p: Any, carry: Any, x: jax.Array) -> Any:
        c, h = carry
        sums = normalize(x @ p["w"], p["gx"]) + normalize(h @ p["u"], p["gh"]) + p["b"]
        i, f, g, o = jnp.split(sums, 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(normalize(c, p["gc"]) + p["bc"])
        return (c, h), h

    wide, own = (4 * units,), (units,)
    params = _weights(w=(inputs, *wide), u=(units, *wide), gx=wide, gh=wide, b=wide, gc=own, bc=own)
    return Cell(step, params, _zeros(rows, units, 2))


def dreamer_gru(rows: int, inputs: int, units: int) -> Cell:
    """A GRU that normalizes one product of `[h, x]`."""

    def step(p: Any, h: jax.Array, x: jax.Array) -> Any:
        sums = normalize(jnp.concatenate([h, x], -1) @ p["w"], p["gain"]) + p["b"]
        reset, candidate, update = jnp.split(sums, 3, axis=-1)
        update = sigmoid(update - 1)
        h = update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h
        return h, h

    params = _weights(w=(units + inputs, 3 * units), gain=(3 * units,), b=(3 * units,))
    return Cell(step, params, *_zeros(rows, units, 1))


def exponential_lstm(rows: int, inputs: int, units: int) -> Cell:
    """Exponential gates, with a normalizer and a stabilizer."""

    def step(p: Any, carry: Any, x: jax.Array) -> Any:
        c, n, m, h = carry
        i, f, z, o = jnp.split(x @ p["w"] + h @ p["u"] + p["b"], 4, axis=-1)
        new_m = jnp.maximum(f + m, i)
        i, f = jnp.exp(i - new_m), jnp.exp(f + m - new_m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / jnp.maximum(n, 1e-6)
        return (c, n, new_m, h), h

    params = _weights(w=(inputs, 4 * units), u=(units, 4 * units), b=(4 * units,))
    return Cell(step, params, _zeros(rows, units, 4))


def mapped_mgu(rows: int, inputs: int, units: int) -> Cell:
    """A minimal gated unit for one example, under `vmap`, with `[out, in]` matrices."""

    def one(p: Any, h: jax.Array, x: jax.Array) -> Any:
        forget = sigmoid(p["wf"] @ x + p["uf"] @ h + p["bf"])
        h = (1 - forget) * h + forget * jnp.tanh(p["wh"] @ x + p["uh"] @ (forget * h) + p["bh"])
        return h, h

    of_x, of_h, own = (units, inputs), (units, units), (units,)
    params = _weights(wf=of_x, uf=of_h, bf=own, wh=of_x, uh=of_h, bh=own)
    return Cell(jax.vmap(one, (None, 0, 0)), params, *_zeros(rows, units, 1))


def block_gru(rows: int, inputs: int, units: int) -> Cell:
    """Four heads, a block-diagonal `einsum`, and a norm for each head."""

    def step(p: Any, h: jax.Array, x: jax.Array) -> Any:
        heads = h.reshape(len(h), 4, -1)
        sums = jnp.einsum("bhi,hio->bho", heads, p["u"]) + (x @ p["w"]).reshape(len(h), 4, -1)
        sums = sums * jax.lax.rsqrt(jnp.mean(sums**2, -1, keepdims=True) + 1e-4)
        reset, candidate, update = jnp.split(sums, 3, axis=-1)
        heads += sigmoid(update) * (jnp.tanh(sigmoid(reset) * candidate) - heads)
        return (heads.reshape(h.shape),) * 2

    params = _weights(w=(inputs, 3 * units), u=(4, units // 4, 3 * units // 4))
    return Cell(step, params, *_zeros(rows, units, 1))


def oscillator(rows: int, inputs: int, units: int) -> Cell:
    """Coupled oscillators with a learned time step: Rusch and Mishra (2021)."""

    def step(p: Any, carry: Any, x: jax.Array) -> Any:
        y, z = carry
        force = jnp.tanh(jnp.concatenate([x, z, y], -1) @ p["w"] + p["b"])
        dt = 0.1 * jax.nn.softplus(p["dt"])
        z = z + dt * (force - 1.3 * y - 0.9 * z)
        y = y + dt * z
        return (y, z), y

    params = _weights(w=(inputs + 2 * units, units), b=(units,), dt=(units,))
    return Cell(step, params, _zeros(rows, units, 2))


def deep_transition(rows: int, inputs: int, units: int) -> Cell:
    """Two stages of products with a GELU between, and a highway gate."""

    def step(p: Any, h: jax.Array, x: jax.Array) -> Any:
        inner = jax.nn.gelu(x @ p["w"] + h @ p["u"] + p["b"])
        gate, candidate = jnp.split(inner @ p["v"], 2, axis=-1)
        h = h + sigmoid(gate) * (jnp.sin(candidate) - h)
        return h, h

    wide = 2 * units
    params = _weights(w=(inputs, wide), u=(units, wide), b=(wide,), v=(wide, wide))
    return Cell(step, params, *_zeros(rows, units, 1))


@jax.custom_vjp
def spike(v: jax.Array) -> jax.Array:
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + 5 * jnp.abs(v)) ** 2,))


def spiking(rows: int, inputs: int, units: int) -> Cell:
    """Leaky integrate-and-fire units, with a surrogate gradient and a detached reset."""

    def step(p: Any, carry: Any, x: jax.Array) -> Any:
        current, voltage, spikes = carry
        current = 0.8 * current + x @ p["w"] + spikes @ p["u"]
        voltage = sigmoid(2 + p["leak"]) * voltage * (1 - jax.lax.stop_gradient(spikes)) + current
        spikes = spike(voltage - 1)
        return (current, voltage, spikes), spikes

    params = _weights(w=(inputs, units), u=(units, units), leak=(units,))
    return Cell(step, params, _zeros(rows, units, 3))


CELLS = (
    *(flax_gru, flax_lstm, layer_norm_lstm, dreamer_gru, exponential_lstm),
    *(mapped_mgu, block_gru, oscillator, deep_transition, spiking),
)
# For each cell whose step jumps, how far each unit of a new carry was from doing so.
DISTANCE_TO_JUMP: dict[Callable[..., Cell], Callable[[Any], jax.Array]] = {
    spiking: lambda carry: jnp.abs(carry[1] - 1)
}


def scan_with_resets(
    step: Step, carry: Any, inputs: jax.Array, resets: jax.Array, unroll: int = 1
) -> jax.Array:
    """The outputs of a `lax.scan` that zeroes a row's carry at each reset. Time is first."""

    def body(carry: Any, x_and_reset: Any) -> Any:
        x, reset = x_and_reset
        return step(jax.tree.map(lambda leaf: jnp.where(reset[:, None], 0, leaf), carry), x)

    return jax.lax.scan(body, carry, (inputs, resets), unroll=unroll)[1]


def own_scan(
    cell: Cell, params: Any, inputs: jax.Array, resets: jax.Array, unroll: int = 1
) -> jax.Array:
    """The cell's outputs by a plain scan, as its author would first write it."""
    step = functools.partial(cell.step, params)
    return scan_with_resets(step, cell.carry, inputs, resets, unroll)
