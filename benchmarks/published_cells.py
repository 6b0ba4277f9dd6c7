"""Cells from published models, written as their authors do: with integers, keys and inner loops.

Each function takes the rows, steps and width, and gives a `Case` with the batch first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

FEATURES = 16


class Case(NamedTuple):
    """`step(params, carry, x)`, which also takes the step's key if it `draws`."""

    step: Callable[..., Any]
    params: dict[str, np.ndarray]
    carry: Any
    inputs: Any
    draws: bool = False


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _weights(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {k: _normal(*s, seed=n) / s[-2] ** 0.5 for n, (k, s) in enumerate(shapes.items())}


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


def _join(*parts: Array) -> Array:
    return jnp.concatenate(parts, -1)


def _gru_shapes(features: int, width: int) -> dict[str, tuple[int, ...]]:
    return {"from_x": (features, 3 * width), "from_h": (width, 3 * width)}


def _gru(p: Any, h: Array, x: Array) -> Array:
    x_r, x_z, x_n = jnp.split(x @ p["from_x"], 3, -1)
    h_r, h_z, h_n = jnp.split(h @ p["from_h"], 3, -1)
    keep = nn.sigmoid(x_z + h_z)
    return keep * h + (1 - keep) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)


@jax.custom_gradient
def _spike(v: Array) -> Any:
    return jnp.where(v > 0, 1, 0).astype(v.dtype), lambda g: g / (1 + 5 * jnp.abs(v)) ** 2


def world_model(rows: int, steps: int, width: int) -> Case:
    """DreamerV3's: a block GRU, and categorical latents with straight-through gradients."""
    blocks, latents, classes, units = 8, 8, 8, 4 * width

    def layer(v: Array) -> Array:
        return nn.silu(v * lax.rsqrt(jnp.mean(v * v, -1, keepdims=True) + 1e-4))

    def by_block(v: Array, w: Array) -> Array:
        return jnp.einsum("bki,kio->bko", v.reshape(rows, blocks, -1), w)

    def step(p: Any, carry: Any, x: Array, key: Array) -> Any:
        h, latent = carry
        seen = _join(layer(h @ p["h"]), layer(latent.reshape(rows, -1) @ p["latent"]))
        v = _join(h.reshape(rows, blocks, -1), seen[:, None].repeat(blocks, 1))
        gates = by_block(layer(by_block(v, p["hidden"]).reshape(rows, -1)), p["gates"])
        reset, new, update = (g.reshape(rows, -1) for g in jnp.split(gates, 3, -1))
        h += nn.sigmoid(update - 1) * (jnp.tanh(nn.sigmoid(reset) * new) - h)
        logits = (layer(_join(h, x) @ p["observe"]) @ p["logits"]).reshape(rows, latents, classes)
        probs = 0.99 * nn.softmax(logits) + 0.01 / classes
        drawn = nn.one_hot(jax.random.categorical(key, jnp.log(probs)), classes)
        return (h, drawn + probs - lax.stop_gradient(probs)), (h, logits)

    part = units // blocks
    params = _weights(
        h=(units, width),
        latent=(latents * classes, width),
        hidden=(blocks, part + 2 * width, part),
        gates=(blocks, part, 3 * part),
        observe=(units + FEATURES, width),
        logits=(width, latents * classes),
    )
    carry = _zeros(rows, units), _zeros(rows, latents, classes)
    return Case(step, params, carry, _normal(rows, steps, FEATURES), draws=True)


def key_in_carry(rows: int, steps: int, width: int) -> Case:
    """A variational RNN that splits its own key."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        h, keys = carry[0], jax.vmap(jax.random.split)(carry[1])
        mean, scale = jnp.split(_join(h, x) @ p["latent"], 2, -1)
        noise = jax.vmap(lambda key: jax.random.normal(key, (8,)))(keys[:, 1])
        h = _gru(p, h, _join(x, mean + nn.softplus(scale) * noise))
        return (h, keys[:, 0]), h

    params = _weights(latent=(width + FEATURES, 16), **_gru_shapes(FEATURES + 8, width))
    carry = _zeros(rows, width), jax.random.split(jax.random.key(0), rows)
    return Case(step, params, carry, _normal(rows, steps, FEATURES))


def sampler(rows: int, steps: int, width: int) -> Case:
    """WaveRNN: it draws one of 256 classes, and reads its embedding at the next step."""

    def step(p: Any, carry: Any, x: Array, key: Array) -> Any:
        h = _gru(p, carry[0], _join(x, 16 * p["table"][carry[1]]))
        return (h, jax.random.categorical(key, h @ p["out"])), h

    params = _weights(table=(256, FEATURES), out=(width, 256), **_gru_shapes(2 * FEATURES, width))
    carry = _zeros(rows, width), np.zeros(rows, np.int32)
    return Case(step, params, carry, _normal(rows, steps, FEATURES), draws=True)


def adaptive_spikes(rows: int, steps: int, width: int) -> Case:
    """Leaky integrate-and-fire neurons whose thresholds adapt."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        v, raised = carry
        fired = _spike(v - 1 - raised)
        v = 0.8 * v + x @ p["x"] + 0.3 * fired @ p["fired"] - fired * (1 + raised)
        return (v, 0.9 * raised + 0.1 * fired), fired

    params = _weights(x=(FEATURES, width), fired=(width, width))
    return Case(step, params, (_zeros(rows, width),) * 2, _normal(rows, steps, FEATURES))


def refractory_spikes(rows: int, steps: int, width: int) -> Case:
    """Neurons that count down three steps of rest after they fire."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        v, fired, rest = carry
        v = 0.9 * v + x @ p["x"] + 0.3 * fired @ p["fired"] - lax.stop_gradient(fired)
        fired = jnp.where(rest > 0, 0.0, _spike(v - 1))
        return (v, fired, jnp.where(fired > 0, 3, jnp.maximum(rest - 1, 0))), fired

    params, zeros = _weights(x=(FEATURES, width), fired=(width, width)), _zeros(rows, width)
    return Case(step, params, (zeros, zeros, np.int32(zeros)), _normal(rows, steps, FEATURES))


def clockwork(rows: int, steps: int, width: int) -> Case:
    """Each quarter of the units is updated half as often as the last."""
    periods = 2 ** (4 * np.arange(width) // width)

    def step(p: Any, carry: Any, x: Array) -> Any:
        h, time = carry
        h = jnp.where(time % periods == 0, jnp.tanh(_join(x, h) @ p["w"]), h)
        return (h, time + 1), h

    carry = _zeros(rows, width), np.zeros((rows, 1), np.int32)
    return Case(step, _weights(w=(FEATURES + width, width)), carry, _normal(rows, steps, FEATURES))


def reservoir(rows: int, steps: int, width: int) -> Case:
    """An echo-state network on a list of six edges a unit."""
    sources, targets = np.random.default_rng(0).integers(width, size=(2, 6 * width))

    def step(p: Any, h: Array, x: Array) -> Any:
        arriving = jnp.zeros_like(h).at[:, targets].add(h[:, sources] * p["edges"])
        h = (h + jnp.tanh(x @ p["x"] + arriving)) / 2
        return h, h

    params = _weights(x=(FEATURES, width)) | {"edges": 0.3 * _normal(6 * width)}
    return Case(step, params, _zeros(rows, width), _normal(rows, steps, FEATURES))


def complex_diagonal(rows: int, steps: int, width: int) -> Case:
    """S5's state."""

    def step(p: Any, state: Array, x: Array) -> Any:
        decay = jnp.exp(-jnp.exp(p["poles"][0] - 2) + 1j * p["poles"][1])
        state = decay * state + x @ (p["x"][0] + 1j * p["x"][1])
        return state, state.real

    params = _weights(poles=(2, width), x=(2, FEATURES, width))
    return Case(step, params, np.complex64(_zeros(rows, width)), _normal(rows, steps, FEATURES))


def ode_rnn(rows: int, steps: int, width: int) -> Case:
    """Four Euler steps in a `fori_loop`, and then a GRU."""

    def step(p: Any, h: Array, x: Array) -> Any:
        def euler(_: Array, h: Array) -> Array:
            return h + jnp.abs(x[:, :1]) / 4 * jnp.tanh(jnp.tanh(0.3 * h @ p["a"]) @ p["b"])

        h = _gru(p, lax.fori_loop(0, 4, euler, h), x)
        return h, h

    params = _weights(a=(width, width), b=(width, width), **_gru_shapes(FEATURES, width))
    return Case(step, params, _zeros(rows, width), _normal(rows, steps, FEATURES))


def ordered_neurons(rows: int, steps: int, width: int) -> Case:
    """An LSTM with two more gates, which are cumulative softmaxes."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        i, f, g, o, *masters = jnp.split(_join(x, carry[1]) @ p["w"], 6, -1)
        keeps, skips = (nn.softmax(master).cumsum(-1) for master in masters)
        both = keeps * (1 - skips)
        c = (keeps - both * nn.sigmoid(-f)) * carry[0]
        c += (1 - skips - both * nn.sigmoid(-i)) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    params = _weights(w=(FEATURES + width, 6 * width))
    return Case(step, params, (_zeros(rows, width),) * 2, _normal(rows, steps, FEATURES))


def conv_lstm(rows: int, steps: int, width: int) -> Case:
    """On 8 by 8 images, with an eighth of the width for channels."""
    channels, layout = width // 8, ("NHWC", "HWIO", "NHWC")

    def step(p: Any, carry: Any, x: Array) -> Any:
        image = _join(x, carry[1])
        sums = lax.conv_general_dilated(image, p["kernel"] / 3, (1, 1), "SAME", None, None, layout)
        i, f, g, o = jnp.split(sums, 4, -1)
        c = nn.sigmoid(f) * carry[0] + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    params = _weights(kernel=(3, 3, channels + 4, 4 * channels))
    return Case(step, params, (_zeros(rows, 8, 8, channels),) * 2, _normal(rows, steps, 8, 8, 4))


def kalman(rows: int, steps: int, width: int) -> Case:
    """A Kalman filter of six states and three observations, whatever the width."""

    def one_row(p: Any, carry: Any, y: Array) -> Any:
        move, observe = 0.7 * p["move"], p["observe"]
        mean, spread = move @ carry[0], move @ carry[1] @ move.T + 0.1 * jnp.eye(6)
        surprise = observe @ spread @ observe.T + jnp.eye(3)
        gain = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(surprise), observe @ spread).T
        mean += gain @ (y - observe @ mean)
        return (mean, spread - gain @ surprise @ gain.T), mean

    carry = _zeros(rows, 6), np.tile(np.eye(6, dtype=np.float32), (rows, 1, 1))
    params = _weights(move=(6, 6), observe=(3, 6))
    return Case(jax.vmap(one_row, (None, 0, 0)), params, carry, _normal(rows, steps, 3))


CELLS = (
    *(world_model, key_in_carry, sampler, adaptive_spikes, refractory_spikes, clockwork),
    *(reservoir, complex_diagonal, ode_rnn, ordered_neurons, conv_lstm),
)


def own_scan(case: Case, params: Any, carry: Any, inputs: Any, key: Array) -> Any:
    """The cell in a `lax.scan`, with the keys that `unroll` would give it."""

    def step(carry: Any, now: Any) -> Any:
        keys = [jax.random.fold_in(key, now[1])] if case.draws else []
        return case.step(params, carry, now[0], *keys)

    outputs = lax.scan(step, carry, (inputs.swapaxes(0, 1), jnp.arange(inputs.shape[1])))[1]
    return jax.tree.map(lambda y: y.swapaxes(0, 1), outputs)
