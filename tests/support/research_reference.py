"""The research cells in plain NumPy, one row and one step at a time, from their papers."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standardize(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def cell_step(spec, params, norm, state, x, h_mask=1.0):
    """The next state, `[c, h]` or `[h]`. `h_mask` multiplies `h` where it meets `w_hh`."""
    h, units = state[-1] * h_mask, spec.hidden_size

    def product(side, vector, rows=slice(None)):
        result = getattr(params, f"w_{side}")[rows] @ vector
        if norm is not None:
            result = standardize(result) * getattr(norm, f"scale_{side}")[rows]
        return result + (getattr(params, f"b_{side}")[rows] if spec.bias else 0)

    if spec.num_gates == 1:
        return [np.tanh(product("ih", x) + product("hh", h))]
    if spec.num_gates == 3:
        rz, last = slice(2 * units), slice(2 * units, None)
        r, z = sigmoid(product("ih", x, rz) + product("hh", h, rz)).reshape(2, -1)
        from_h = r * product("hh", h, last) if spec.reset_after else product("hh", r * h, last)
        return [z * state[0] + (1 - z) * np.tanh(product("ih", x, last) + from_h)]

    i, f, g, o = (product("ih", x) + product("hh", h)).reshape(4, -1)
    peep_i, peep_f, peep_o = params.peephole if spec.peephole else (0, 0, 0)
    c = state[0]
    c = sigmoid(f + peep_f * c + spec.forget_bias) * c + sigmoid(i + peep_i * c) * np.tanh(g)
    c = shown = np.clip(c, -(spec.cell_clip or np.inf), spec.cell_clip)
    if norm is not None:
        shown = standardize(c) * norm.scale_c + (norm.bias_c if spec.bias else 0)
    h = sigmoid(o + peep_o * c) * np.tanh(shown)
    if spec.proj_size:
        h = np.clip(params.w_hr @ h, -(spec.proj_clip or np.inf), spec.proj_clip)
    return [c, h]


def as_state(carry):
    return [np.array(part, np.float64) for part in (carry if isinstance(carry, tuple) else [carry])]


def rnn(case, norms=None, zoneout=(0.0, 0.0)):
    """`(carry, outputs, carries)` in evaluation, for a case from `rnn_cases`."""
    spec, inputs, real = case.spec, case.inputs.astype(np.float64), case.real_steps()
    batch, time = real.shape
    sequence = np.cumsum(case.steps.get("resets", np.zeros_like(real)), axis=1)
    directions = [False, True] if spec.bidirectional else [spec.reverse]
    finals, histories = [], []
    for _ in range(spec.num_layers):
        halves = []
        for backward in directions:
            index = len(finals)
            final = as_state(case.carry[index])
            history = [np.zeros((batch, time, part.shape[-1])) for part in final]
            for b in range(batch):
                state = [part[b] for part in final]
                current = sequence[b][real[b]].max(initial=0) if backward else 0
                for t in reversed(range(time)) if backward else range(time):
                    if real[b, t]:
                        if sequence[b, t] != current:
                            state, current = [0 * part for part in state], sequence[b, t]
                        norm = norms and norms[index]
                        new = cell_step(spec, case.params[index], norm, state, inputs[b, t])
                        rates = zoneout[: len(state)]
                        state = [
                            p * s + (1 - p) * n for p, s, n in zip(rates, state, new, strict=True)
                        ]
                    for whole, part in zip(history, state, strict=True):
                        whole[b, t] = part
                for whole, part in zip(final, state, strict=True):
                    whole[b] = part
            finals.append(final)
            histories.append(history)
            halves.append(history[-1] * real[..., None])
        inputs = np.concatenate(halves, axis=-1)
    return finals, inputs, histories
