"""What cuDNN should compute, in NumPy float64, with gradients by hand.

It runs on the host because a scan's gradient takes seconds to compile for a GPU, far longer than
the call that it would check.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from jax_rnn._backends.cudnn.cells import Mode, cell_of
from jax_rnn._spec import GatedSpec
from jax_rnn._transforms.kernel import Operands, PerOperand, Results

Weights: TypeAlias = dict[str, np.ndarray]
# A step takes (c, h, from_x, from_h), where `c` is 0 wide unless the cell is an LSTM. It returns
# the new c and h, and the function from their cotangents to those of its four arguments.
_Pull: TypeAlias = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]
_Stepped: TypeAlias = tuple[np.ndarray, np.ndarray, _Pull]


def split_weights(spec: GatedSpec, flat: np.ndarray) -> list[Weights]:
    """For each cell, views of its parts of cuDNN's weight space."""
    rows, cells = spec.num_gates * spec.hidden_size, range(spec.num_cells)
    blocks: list[tuple[int, str, tuple[int, ...]]] = []
    for k in cells:
        width = spec.input_size if k < spec.num_directions else spec.output_size
        blocks += [(k, "w_ih", (rows, width)), (k, "w_hh", (rows, spec.carry_size))]
        if spec.carry_size != spec.hidden_size:
            blocks.append((k, "w_hr", (spec.carry_size, spec.hidden_size)))
    blocks += [(k, name, (rows,)) for k in cells for name in ("b_ih", "b_hh")]
    parts: list[Weights] = [{} for _ in cells]
    for k, name, shape in blocks:
        parts[k][name], flat = flat[: math.prod(shape)].reshape(shape), flat[math.prod(shape) :]
    return parts


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _relu(c: np.ndarray, h: np.ndarray, from_x: np.ndarray, from_h: np.ndarray) -> _Stepped:
    new = np.maximum(from_x + from_h, 0)
    return c, new, lambda dc, dh: (dc, np.zeros_like(h), *[dh * (new > 0)] * 2)


def _tanh(c: np.ndarray, h: np.ndarray, from_x: np.ndarray, from_h: np.ndarray) -> _Stepped:
    new = np.tanh(from_x + from_h)
    return c, new, lambda dc, dh: (dc, np.zeros_like(h), *[dh * (1 - new**2)] * 2)


def _lstm(c: np.ndarray, h: np.ndarray, from_x: np.ndarray, from_h: np.ndarray) -> _Stepped:
    i, f, g, o = np.split(from_x + from_h, 4, axis=1)
    i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
    new = f * c + i * g
    shown = np.tanh(new)

    def pull(dc: np.ndarray, dh: np.ndarray) -> tuple[np.ndarray, ...]:
        dc = dc + dh * o * (1 - shown**2)
        di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
        gates = np.hstack([di, df, dg, dh * shown * o * (1 - o)])
        return dc * f, np.zeros_like(h), gates, gates

    return new, o * shown, pull


def _gru(c: np.ndarray, h: np.ndarray, from_x: np.ndarray, from_h: np.ndarray) -> _Stepped:
    (xr, xz, xn), (hr, hz, hn) = np.split(from_x, 3, axis=1), np.split(from_h, 3, axis=1)
    r, z = _sigmoid(xr + hr), _sigmoid(xz + hz)
    n = np.tanh(xn + r * hn)

    def pull(dc: np.ndarray, dh: np.ndarray) -> tuple[np.ndarray, ...]:
        dn = dh * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), dh * (h - n) * z * (1 - z)
        return dc, dh * z, np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r])

    return c, (1 - z) * n + z * h, pull


_STEPS = {Mode.RELU: _relu, Mode.TANH: _tanh, Mode.LSTM: _lstm, Mode.GRU: _gru}


def _summed_outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.tensordot(left, right, ((0, 1), (0, 1)))


class _Run:
    """One cell's forward pass over `x`, `[time, rows, features]`, and what its gradient needs."""

    def __init__(
        self, mode: Mode, weights: Weights, x: np.ndarray, real: np.ndarray, state: list[np.ndarray]
    ) -> None:
        self._weights, self._x, self._real = weights, x, real
        c, h = self._with_c(state)
        self._pulls, seen, unprojected, outputs = [], [], [], []
        from_x = np.tensordot(x, weights["w_ih"], (2, 1)) + weights["b_ih"]
        for t in range(len(x)):
            from_h = h @ weights["w_hh"].T + weights["b_hh"]
            new_c, wide, pull = _STEPS[mode](c, h, from_x[t], from_h)
            self._pulls.append(pull)
            seen.append(h)
            unprojected.append(wide)
            new_h = wide @ weights["w_hr"].T if "w_hr" in weights else wide
            c, h = np.where(real[t], new_c, c), np.where(real[t], new_h, h)
            outputs.append(np.where(real[t], h, 0))
        self._seen, self._unprojected = np.stack(seen), np.stack(unprojected)
        self.outputs, self.final = np.stack(outputs), [c, h][-len(state) :]

    @staticmethod
    def _with_c(state: list[np.ndarray]) -> list[np.ndarray]:
        return [state[0][:, :0], *state][-2:]

    def pull_back(
        self, dy: np.ndarray, d_final: list[np.ndarray]
    ) -> tuple[Weights, np.ndarray, list[np.ndarray]]:
        """The gradients of the weights, of `x` and of the first state."""
        weights, (dc, dh), steps = self._weights, self._with_c(d_final), []
        for pull, real, d_output in zip(self._pulls[::-1], self._real[::-1], dy[::-1], strict=True):
            d_new = real * (dh + d_output)
            d_wide = d_new @ weights["w_hr"] if "w_hr" in weights else d_new
            old_dc, old_dh, d_from_x, d_from_h = pull(real * dc, d_wide)
            dc = np.where(real, old_dc, dc)
            dh = np.where(real, old_dh + d_from_h @ weights["w_hh"], dh)
            steps.append((d_new, d_from_x, d_from_h))
        d_new, d_from_x, d_from_h = (np.stack(each[::-1]) for each in zip(*steps, strict=True))
        gradients = {
            "w_ih": _summed_outer(d_from_x, self._x),
            "w_hh": _summed_outer(d_from_h, self._seen),
            "b_ih": d_from_x.sum((0, 1)),
            "b_hh": d_from_h.sum((0, 1)),
        }
        if "w_hr" in weights:
            gradients["w_hr"] = _summed_outer(d_new, self._unprojected)
        return gradients, np.tensordot(d_from_x, weights["w_ih"], 1), [dc, dh][-len(d_final) :]


def run(spec: GatedSpec, operands: Operands, cotangents: Results) -> tuple[Results, PerOperand]:
    """Both passes on one group's operands, for a spec with no `reverse` or change to the biases."""
    (flat, x, carry), (d_carry, dy) = jax.tree.map(
        lambda array: np.asarray(array).astype(np.float64), (operands[:3], cotangents)
    )
    real = np.ones(x.shape[:2], bool) if operands.mask is None else np.asarray(operands.mask)
    x, dy, real = x.swapaxes(0, 1), dy.swapaxes(0, 1), real.T[..., None]
    weights, ways = split_weights(spec, flat), spec.num_directions
    orders = [slice(None, None, -1 if k % ways else 1) for k in range(spec.num_cells)]
    layers = [range(first, first + ways) for first in range(0, spec.num_cells, ways)]

    runs: list[_Run] = []
    for layer in layers:
        for k in layer:
            state = jax.tree.leaves(carry[k])
            runs.append(_Run(cell_of(spec).mode, weights[k], x[orders[k]], real[orders[k]], state))
        x = np.concatenate([runs[k].outputs[orders[k]] for k in layer], axis=2)

    d_flat, d_states = np.zeros_like(flat), {}
    for layer in reversed(layers):
        below = []
        for k, half in zip(layer, np.split(dy, ways, axis=2), strict=True):
            d_weights, dx, d_states[k] = runs[k].pull_back(
                half[orders[k]], jax.tree.leaves(d_carry[k])
            )
            below.append(dx[orders[k]])
            for name, part in split_weights(spec, d_flat)[k].items():
                part[...] = d_weights[name]
        dy = sum(below)

    final, d_first = (
        jax.tree.unflatten(jax.tree.structure(carry), jax.tree.leaves(states))
        for states in ([each.final for each in runs], d_states)
    )
    return Results(final, x.swapaxes(0, 1)), PerOperand(d_flat, dy.swapaxes(0, 1), d_first)
