"""The layers in plain NumPy float64, with gradients by hand. It shares no code with the library.

Nothing is masked here. Each row is cut into its separate sequences of real steps, and each of
those runs alone, which is what the contract promises that masks and resets amount to.
A spec is read for its fields only. A cell's parameters are any sequence
`(w_ih, w_hh, b_ih, b_hh, w_hr, peephole)`, and its carry is `(c, h)` or a bare `h`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

FIELDS = ("w_ih", "w_hh", "b_ih", "b_hh", "w_hr", "peephole")


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


# Each function with its slope, under the name that JAX gives it.
FUNCTIONS = {
    "sigmoid": (_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "relu": (lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0)),
    "soft_sign": (lambda x: x / (1 + abs(x)), lambda x: (1 + abs(x)) ** -2),
    "hard_sigmoid": (lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda x: (abs(x) < 3) / 6),
}


class Result(NamedTuple):
    carry: tuple
    outputs: np.ndarray
    # (carry's cotangent, outputs' cotangent) -> gradients of (params, inputs, carry)
    pullback: Callable
    # How near a ReLU or a clip came to its corner, where rounding can flip the gradient.
    margin: float


def rnn(
    spec,
    params,
    inputs,
    carry=None,
    *,
    seq_lengths=None,
    mask=None,
    resets=None,
    rounding=None,
    follow=None,
):
    """Runs `spec` over `inputs` of shape [batch, time, features].

    `rounding` acts on both factors of each product. For `follow`, see rounding.py.
    """
    inputs = np.asarray(inputs, np.float64)
    batch, time, _ = inputs.shape
    rows = _cut_into_sequences(batch, time, seq_lengths, mask, resets)
    cells = [_CELLS[type(spec).__name__](spec, weights, rounding) for weights in params]
    directions = (False, True) if spec.bidirectional else (spec.reverse,)
    if carry is None:
        states = [[np.zeros((batch, size)) for size in cell.state_sizes] for cell in cells]
    else:
        states = [_as_state(entry) for entry in carry]

    finals, pullbacks = [], []
    for layer in range(spec.num_layers):
        halves = []
        for k, backward in enumerate(directions, start=layer * len(directions)):
            seen = None if follow is None else np.split(np.asarray(follow), len(cells), -1)[k]
            final, half, pull = _run_cell(cells[k], inputs, states[k], rows, backward, seen)
            finals.append(final)
            halves.append(half)
            pullbacks.append(pull)
        inputs = np.concatenate(halves, axis=-1)

    def pullback(d_carry, d_outputs):
        for cell in cells:
            cell.grads = {name: np.zeros_like(w) for name, w in cell.weights.items()}
        d_states = [_as_state(entry) for entry in d_carry]
        d_outputs = np.asarray(d_outputs, np.float64)
        for layer in reversed(range(spec.num_layers)):
            halves, d_outputs = np.split(d_outputs, len(directions), axis=-1), 0
            for k, half in enumerate(halves, start=layer * len(directions)):
                d_states[k], d_inputs = pullbacks[k](d_states[k], half)
                d_outputs = d_outputs + d_inputs
        d_params = tuple(tuple(cell.grads.get(name) for name in FIELDS) for cell in cells)
        return d_params, d_outputs, _as_carry(d_states)

    return Result(_as_carry(finals), inputs, pullback, min(cell.margin for cell in cells))


def _as_state(entry):
    return [np.array(part, np.float64) for part in (entry if isinstance(entry, tuple) else [entry])]


def _as_carry(states):
    return tuple(tuple(state) if len(state) == 2 else state[0] for state in states)


def _cut_into_sequences(batch, time, seq_lengths, mask, resets):
    """Lists each row's sequences of real steps. The first is empty if a reset opens the row."""
    rows = []
    for b in range(batch):
        sequences, pending = [[]], False
        for t in range(time):
            pending = pending or (resets is not None and bool(resets[b][t]))
            if (seq_lengths is None or t < seq_lengths[b]) and (mask is None or mask[b][t]):
                if pending:
                    sequences.append([])
                sequences[-1].append(t)
                pending = False
        rows.append(sequences)
    return rows


def _run_cell(cell, inputs, initial, rows, backward, follow):
    outputs = np.zeros((*inputs.shape[:2], cell.state_sizes[-1]))
    final = [part.copy() for part in initial]
    tapes = []
    for b, sequences in enumerate(rows):
        if backward:
            sequences = [steps[::-1] for steps in reversed(sequences) if steps]
        state, tape = [part[b] for part in initial], []
        for n, steps in enumerate(sequences):
            if n:
                state = [np.zeros_like(part) for part in state]
            tape.append([])
            for t in steps:
                state, pull = cell.step(state, inputs[b, t])
                outputs[b, t] = state[-1]
                if follow is not None:
                    state = [*state[:-1], np.float64(follow[b, t])]
                tape[-1].append((t, pull))
        for whole, part in zip(final, state, strict=True):
            whole[b] = part
        tapes.append(tape)

    def pullback(d_final, d_outputs):
        d_initial, d_inputs = [part.copy() for part in d_final], np.zeros_like(inputs)
        for b, tape in enumerate(tapes):
            d_state = [part[b] for part in d_final]
            for n, sequence in enumerate(reversed(tape)):
                if n:
                    d_state = [np.zeros_like(part) for part in d_state]
                for t, pull in reversed(sequence):
                    d_state, d_inputs[b, t] = pull(*d_state[:-1], d_state[-1] + d_outputs[b, t])
            for whole, part in zip(d_initial, d_state, strict=True):
                whole[b] = part
        return d_initial, d_inputs

    return final, outputs, pullback


class _Cell:
    """`step(state, x)` returns the new state and `pull(*d_state) -> (d_old_state, d_x)`."""

    def __init__(self, spec, weights, rounding):
        self.spec, self.rounding = spec, rounding
        self.weights = {
            name: np.asarray(w, np.float64)
            for name, w in zip(FIELDS, weights, strict=True)
            if w is not None
        }
        if rounding:
            self.weights |= {k: rounding(w) for k, w in self.weights.items() if k.startswith("w_")}
        self.state_sizes = [spec.hidden_size]
        self.grads = {}
        self.margin = np.inf

    def function(self, field, default):
        given = getattr(self.spec, field)
        return FUNCTIONS[default if given is None else given.__name__]

    def affine(self, side, x, rows=slice(None)):
        """`w x + b` for the side "ih", "hh" or "hr", and the function from its cotangent to x's."""
        w, bias = self.weights[f"w_{side}"][rows], self.weights.get(f"b_{side}")
        x = self.rounding(x) if self.rounding else x

        def pull(d):
            self.grads[f"w_{side}"][rows] += d[:, None] * x
            if bias is not None:
                self.grads[f"b_{side}"][rows] += d
            return d @ w

        return w @ x + (0 if bias is None else bias[rows]), pull

    def clip(self, x, bound):
        """The clipped value and its slope."""
        if bound is None:
            return x, 1.0
        self.margin = min(self.margin, abs(abs(x) - bound).min())
        return np.clip(x, -bound, bound), abs(x) < bound


class _Elman(_Cell):
    def step(self, state, x):
        function, slope = FUNCTIONS[self.spec.nonlinearity]
        (from_x, to_x), (from_h, to_h) = self.affine("ih", x), self.affine("hh", state[0])
        a = from_x + from_h
        if self.spec.nonlinearity == "relu":
            self.margin = min(self.margin, abs(a[a != 0]).min(initial=np.inf))

        def pull(dh):
            da = dh * slope(a)
            return [to_h(da)], to_x(da)

        return [function(a)], pull


class _GRU(_Cell):
    def step(self, state, x):
        gate, gate_slope = self.function("gate_fn", "sigmoid")
        squash, squash_slope = self.function("activation_fn", "tanh")
        (h,), after = state, self.spec.reset_after
        rz, candidate = slice(0, 2 * len(h)), slice(2 * len(h), None)
        from_x, to_x = self.affine("ih", x)
        rz_from_h, rz_to_h = self.affine("hh", h, rz)
        ar, az = (from_x[rz] + rz_from_h).reshape(2, -1)
        r, z = gate(ar), gate(az)
        product, to_factor = self.affine("hh", h if after else r * h, candidate)
        an = from_x[candidate] + (r * product if after else product)
        n = squash(an)

        def pull(dh):
            dan = dh * (1 - z) * squash_slope(an)
            if after:
                dr, dh_by_candidate = dan * product, to_factor(dan * r)
            else:
                d_factor = to_factor(dan)
                dr, dh_by_candidate = d_factor * h, d_factor * r
            drz = np.concatenate([dr * gate_slope(ar), dh * (h - n) * gate_slope(az)])
            return [dh * z + dh_by_candidate + rz_to_h(drz)], to_x(np.concatenate([drz, dan]))

        return [(1 - z) * n + z * h], pull


class _LSTM(_Cell):
    def __init__(self, spec, weights, rounding):
        super().__init__(spec, weights, rounding)
        self.state_sizes = [spec.hidden_size, spec.proj_size or spec.hidden_size]

    def step(self, state, x):
        gate, gate_slope = self.function("gate_fn", "sigmoid")
        squash, squash_slope = self.function("activation_fn", "tanh")
        spec, (old_c, old_h) = self.spec, state
        pi, pf, po = self.weights["peephole"] if spec.peephole else (0, 0, 0)
        (from_x, to_x), (from_h, to_h) = self.affine("ih", x), self.affine("hh", old_h)
        ai, af, ag, ao = (from_x + from_h).reshape(4, -1)
        ai, af = ai + pi * old_c, af + pf * old_c + spec.forget_bias
        i, f, g = gate(ai), gate(af), squash(ag)
        c, c_slope = self.clip(f * old_c + i * g, spec.cell_clip)
        ao = ao + po * c
        h = gate(ao) * squash(c)
        if spec.proj_size:
            projected, to_hidden = self.affine("hr", h)
            h, h_slope = self.clip(projected, spec.proj_clip)

        def pull(dc, dh):
            if spec.proj_size:
                dh = to_hidden(dh * h_slope)
            dao = dh * squash(c) * gate_slope(ao)
            dc = (dc + dh * gate(ao) * squash_slope(c) + dao * po) * c_slope
            dai, daf = dc * g * gate_slope(ai), dc * old_c * gate_slope(af)
            da = np.concatenate([dai, daf, dc * i * squash_slope(ag), dao])
            if spec.peephole:
                self.grads["peephole"] += [dai * old_c, daf * old_c, dao * c]
            return [dc * f + dai * pi + daf * pf, to_h(da)], to_x(da)

        return [c, h], pull


_CELLS = {"LSTMSpec": _LSTM, "GRUSpec": _GRU, "ElmanSpec": _Elman}
