"""The cells of `cell_zoo` with the input product hoisted by hand, as their authors would do it.

Each takes the cell's parameters and all inputs. It returns a step, and what that step reads in
place of the inputs. Separate matrices for the gates are joined once, before the loop.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from benchmarks import cell_zoo
from benchmarks.cell_zoo import Step, normalize, spike

Hoist: TypeAlias = Callable[[Any, jax.Array], tuple[Step, jax.Array]]


def _joined(variables: Any, kind: str, *layers: str) -> jax.Array:
    return jnp.concatenate([variables["params"][layer][kind] for layer in layers], axis=-1)


def flax_gru(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    w, b = _joined(p, "kernel", "ir", "iz", "in"), _joined(p, "bias", "ir", "iz", "in")
    u = _joined(p, "kernel", "hr", "hz", "hn")

    def step(h: jax.Array, from_x: jax.Array) -> Any:
        xr, xz, xn = jnp.split(from_x, 3, axis=-1)
        hr, hz, hn = jnp.split(h @ u, 3, axis=-1)
        reset, update = sigmoid(xr + hr), sigmoid(xz + hz)
        h = (1 - update) * jnp.tanh(xn + reset * (hn + p["params"]["hn"]["bias"])) + update * h
        return h, h

    return step, inputs @ w + b


def flax_lstm(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    w = _joined(p, "kernel", "ii", "if", "ig", "io")
    u, b = _joined(p, "kernel", "hi", "hf", "hg", "ho"), _joined(p, "bias", "hi", "hf", "hg", "ho")

    def step(carry: Any, from_x: jax.Array) -> Any:
        c, h = carry
        i, f, g, o = jnp.split(from_x + h @ u, 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    return step, inputs @ w + b


def layer_norm_lstm(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    def step(carry: Any, from_x: jax.Array) -> Any:
        c, h = carry
        i, f, g, o = jnp.split(from_x + normalize(h @ p["u"], p["gh"]), 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(normalize(c, p["gc"]) + p["bc"])
        return (c, h), h

    return step, normalize(inputs @ p["w"], p["gx"]) + p["b"]


def dreamer_gru(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    u, w = jnp.split(p["w"], [len(p["w"]) - inputs.shape[-1]])

    def step(h: jax.Array, from_x: jax.Array) -> Any:
        sums = normalize(from_x + h @ u, p["gain"]) + p["b"]
        reset, candidate, update = jnp.split(sums, 3, axis=-1)
        update = sigmoid(update - 1)
        h = update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h
        return h, h

    return step, inputs @ w


def exponential_lstm(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    def step(carry: Any, from_x: jax.Array) -> Any:
        c, n, m, h = carry
        i, f, z, o = jnp.split(from_x + h @ p["u"], 4, axis=-1)
        new_m = jnp.maximum(f + m, i)
        i, f = jnp.exp(i - new_m), jnp.exp(f + m - new_m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / jnp.maximum(n, 1e-6)
        return (c, n, new_m, h), h

    return step, inputs @ p["w"] + p["b"]


def mapped_mgu(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    w, b = jnp.concatenate([p["wf"], p["wh"]]).T, jnp.concatenate([p["bf"], p["bh"]])
    uf, uh = p["uf"].T, p["uh"].T

    def step(h: jax.Array, from_x: jax.Array) -> Any:
        xf, xh = jnp.split(from_x, 2, axis=-1)
        forget = sigmoid(xf + h @ uf)
        h = (1 - forget) * h + forget * jnp.tanh(xh + (forget * h) @ uh)
        return h, h

    return step, inputs @ w + b


def block_gru(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    def step(h: jax.Array, from_x: jax.Array) -> Any:
        heads = h.reshape(len(h), 4, -1)
        sums = jnp.einsum("bhi,hio->bho", heads, p["u"]) + from_x.reshape(len(h), 4, -1)
        sums = sums * jax.lax.rsqrt(jnp.mean(sums**2, -1, keepdims=True) + 1e-4)
        reset, candidate, update = jnp.split(sums, 3, axis=-1)
        heads += sigmoid(update) * (jnp.tanh(sigmoid(reset) * candidate) - heads)
        return (heads.reshape(h.shape),) * 2

    return step, inputs @ p["w"]


def oscillator(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    w, u = jnp.split(p["w"], [inputs.shape[-1]])
    dt = 0.1 * jax.nn.softplus(p["dt"])

    def step(carry: Any, from_x: jax.Array) -> Any:
        y, z = carry
        force = jnp.tanh(from_x + jnp.concatenate([z, y], -1) @ u)
        z = z + dt * (force - 1.3 * y - 0.9 * z)
        y = y + dt * z
        return (y, z), y

    return step, inputs @ w + p["b"]


def deep_transition(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    def step(h: jax.Array, from_x: jax.Array) -> Any:
        inner = jax.nn.gelu(from_x + h @ p["u"])
        gate, candidate = jnp.split(inner @ p["v"], 2, axis=-1)
        h = h + sigmoid(gate) * (jnp.sin(candidate) - h)
        return h, h

    return step, inputs @ p["w"] + p["b"]


def spiking(p: Any, inputs: jax.Array) -> tuple[Step, jax.Array]:
    decay = sigmoid(2 + p["leak"])

    def step(carry: Any, from_x: jax.Array) -> Any:
        current, voltage, spikes = carry
        current = 0.8 * current + from_x + spikes @ p["u"]
        voltage = decay * voltage * (1 - jax.lax.stop_gradient(spikes)) + current
        spikes = spike(voltage - 1)
        return (current, voltage, spikes), spikes

    return step, inputs @ p["w"]


BY_CELL: dict[Callable[..., cell_zoo.Cell], Hoist] = {
    cell_zoo.flax_gru: flax_gru,
    cell_zoo.flax_lstm: flax_lstm,
    cell_zoo.layer_norm_lstm: layer_norm_lstm,
    cell_zoo.dreamer_gru: dreamer_gru,
    cell_zoo.exponential_lstm: exponential_lstm,
    cell_zoo.mapped_mgu: mapped_mgu,
    cell_zoo.block_gru: block_gru,
    cell_zoo.oscillator: oscillator,
    cell_zoo.deep_transition: deep_transition,
    cell_zoo.spiking: spiking,
}


def hoisted_scan(
    hoist: Hoist, carry: Any, params: Any, inputs: jax.Array, resets: jax.Array, unroll: int = 1
) -> jax.Array:
    """`cell_zoo.own_scan`, for a cell in one of these forms."""
    step, from_inputs = hoist(params, inputs)
    return cell_zoo.scan_with_resets(step, carry, from_inputs, resets, unroll)
