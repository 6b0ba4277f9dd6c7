"""The cases that are stacks of recurrent layers."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from golden.case import TOLERANCES, assert_close, under
from rnn_cases import serves

import jax_rnn
from jax_rnn import convert


def require(implementation, spec, dtype="float32"):
    if not serves(implementation, spec, ("seq_lengths",), dtype):
        pytest.skip(f"{implementation} does not serve this cell")


def lstm_params(v):
    """TensorFlow's variables as CellParams. Unlike `from_tf1`, this can be differentiated."""

    def reordered(columns):
        i, g, f, o = jnp.split(columns, 4, -1)
        return jnp.concatenate([i, f, g, o], -1)

    w_hr = v["projection/kernel"].T if "projection/kernel" in v else None
    kernel, bias = reordered(v["kernel"]).T, reordered(v["bias"])
    carried = len(bias) // 4 if w_hr is None else len(w_hr)
    peephole = jnp.stack([v[f"w_{gate}_diag"] for gate in "ifo"]) if "w_i_diag" in v else None
    return jax_rnn.CellParams(
        kernel[:, :-carried], kernel[:, -carried:], bias, jnp.zeros_like(bias), w_hr, peephole
    )


def _gru_params(v):
    from_x, from_h = (
        under("candidate/input_projection/", v),
        under("candidate/hidden_projection/", v),
    )
    gates_x, gates_h = jnp.split(v["gates/kernel"], [len(from_x["kernel"])])
    return jax_rnn.CellParams(
        jnp.concatenate([gates_x, from_x["kernel"]], 1).T,
        jnp.concatenate([gates_h, from_h["kernel"]], 1).T,
        jnp.concatenate([v["gates/bias"], from_x["bias"]]),
        jnp.concatenate([jnp.zeros_like(v["gates/bias"]), from_h["bias"]]),
    )


def _elman_params(v):
    kernel, units = v["kernel"].T, len(v["bias"])
    return jax_rnn.CellParams(
        kernel[:, :-units], kernel[:, -units:], v["bias"], jnp.zeros_like(v["bias"])
    )


def _cudnn_spec(case, units):
    mode, options = case.options["rnn_mode"], case.options
    sizes = case.inputs["x"].shape[-1], units, options["num_layers"]
    bidirectional = options["direction"] == "bidirectional"
    if mode.startswith("rnn_"):
        return jax_rnn.ElmanSpec(*sizes, bidirectional=bidirectional, nonlinearity=mode[4:])
    spec_type = jax_rnn.LSTMSpec if mode == "lstm" else jax_rnn.GRUSpec
    return spec_type(*sizes, bidirectional=bidirectional)


def _run_stack(spec, params, v, implementation):
    """Runs a time-major stack whose states are stacked by cell, as cuDNN's are."""
    require(implementation, spec)
    lstm, carry = isinstance(spec, jax_rnn.LSTMSpec), None
    if "h0" in v:
        carry = tuple(map(jax_rnn.LSTMCarry, v["c0"], v["h0"]) if lstm else v["h0"])
    options = {"seq_lengths": v.get("sequence_length"), "implementation": implementation}
    carry, y = jax_rnn.rnn(spec, params, v["x"], carry, time_major=True, **options)
    if not lstm:
        return {"y": y, "h": jnp.stack(carry)}
    c, h = map(jnp.stack, zip(*carry, strict=True))
    return {"y": y, "c": c, "h": h}


def dynamic_rnn(case, implementation):
    options = case.options
    sides = ("fw/", "bw/") if options.get("bidirectional") else ("",)
    spec = jax_rnn.LSTMSpec(
        case.inputs["x"].shape[-1],
        case.inputs[sides[0] + "c0"].shape[-1],
        bidirectional=len(sides) == 2,
        proj_size=options.get("num_proj"),
        peephole=options.get("use_peepholes") or options.get("use_peephole", False),
        forget_bias=options["forget_bias"],
        cell_clip=options.get("cell_clip"),
        proj_clip=options.get("proj_clip"),
    )
    require(implementation, spec)

    def forward(v):
        carry, y = jax_rnn.rnn(
            spec,
            tuple(lstm_params(under(side, v)) for side in sides),
            v["x"],
            tuple(jax_rnn.LSTMCarry(v[side + "c0"], v[side + "h0"]) for side in sides),
            seq_lengths=v["sequence_length"],
            time_major=case.family == "fused_cell",
            implementation=implementation,
        )
        outputs = {}
        for side, (c, h), half in zip(sides, carry, jnp.split(y, len(sides), -1), strict=True):
            outputs |= {side + "c": c, side + "h": h, side + "y": half}
        return outputs

    case.check(forward)


def cudnn_stack(case, implementation):
    spec = _cudnn_spec(case, case.inputs["h0"].shape[-1])
    read = {"lstm": lstm_params, "gru": _gru_params}.get(case.options["rnn_mode"], _elman_params)
    sides = ("fw", "bw")[: spec.num_directions]
    scopes = [f"layer{layer}/{side}/" for layer in range(spec.num_layers) for side in sides]
    case.check(
        lambda v: _run_stack(spec, tuple(read(under(s, v)) for s in scopes), v, implementation)
    )


def cudnn_canonical(case, implementation):
    """Runs cuDNN's lists, and converts TensorFlow's version of them back into the same lists."""

    def numbered(prefix, arrays):
        return [array for _, array in sorted(under(prefix, arrays).items())]

    spec = _cudnn_spec(case, case.inputs["cu_biases"].shape[-1])
    weights = numbered("cu_weights/", case.inputs)
    names = case.options["tf_weight_names"] + case.options["tf_bias_names"]
    converted = numbered("tf_weights/", case.outputs) + numbered("tf_biases/", case.outputs)
    told = {"nonlinearity": spec.nonlinearity} if isinstance(spec, jax_rnn.ElmanSpec) else {}
    spec_back, params = convert.from_tf1(dict(zip(names, converted, strict=True)), **told)
    assert dataclasses.asdict(spec_back) == dataclasses.asdict(spec)
    weights_back, biases_back = jax_rnn.to_canonical(spec, jax_rnn.to_flat(spec, params))
    for got, want in zip(weights_back, weights, strict=True):
        np.testing.assert_array_equal(got, want)

    # TensorFlow shares each sum of two biases out evenly; only the GRU's `n` keeps them apart.
    pairs = np.reshape(biases_back, (spec.num_cells, 2, spec.num_gates, -1))
    halves = np.broadcast_to(pairs.mean(1, keepdims=True), pairs.shape).copy()
    if isinstance(spec, jax_rnn.GRUSpec):
        halves[:, :, 2] = pairs[:, :, 2]
    expected = {"biases": case.outputs.pop("cu_biases_back")}
    assert_close(
        {"biases": halves.reshape(len(biases_back), -1)}, expected, TOLERANCES["float32"][0]
    )

    def forward(v):
        flat = jax_rnn.from_canonical(spec, numbered("cu_weights/", v), list(v["cu_biases"]))
        return _run_stack(spec, flat, v, implementation)

    case.outputs = {name: a for name, a in case.outputs.items() if not name.startswith("tf_")}
    case.check(forward)


def checkpoint(case, implementation):
    told = {name: case.options[name] for name in ["forget_bias"] if name in case.options}
    spec, params = convert.from_tf1(case.variables, **told)
    case.check(lambda v: _run_stack(spec, params, v, implementation))
