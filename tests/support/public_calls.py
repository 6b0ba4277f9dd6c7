"""One valid call of everything public.

The arguments switch on every option that would otherwise leave another one unread.
"""

import functools
import inspect

import jax
import numpy as np
import optax
import rnn_cases as cases
from flax import nnx as flax_nnx
from wrong_arguments import Call, call

import jax_rnn
from jax_rnn import attention, block, cells, convert, decoding, linen, nnx, optim, research

KEY = np.uint32([0, 0])
LSTM = cases.draw(jax_rnn.LSTMSpec(3, 5, 2, dropout=0.5, peephole=True), 2, 4)
GRU, ELMAN = (cases.draw(cases.SPECS[kind](3, 5), 2, 4) for kind in ("gru", "elman"))
X = LSTM.inputs[:, 0]


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def filled(function, *args, **kwargs):
    """Ones in the shape of a function's result, so that nothing is compiled."""
    shapes = jax.eval_shape(lambda: function(*args, **kwargs))
    return jax.tree.map(lambda leaf: ones(*leaf.shape, dtype=leaf.dtype), shapes)


def cell(state, x):
    """A cell with five outputs, for any input."""
    return state, state


def layer_calls():
    spec, params, flat = LSTM.spec, LSTM.params, ones(jax_rnn.params_size(LSTM.spec))
    step = spec, params, LSTM.carry, X
    yield from (call(kind, 3, 5) for kind in (jax_rnn.Spec, jax_rnn.GRUSpec, jax_rnn.ElmanSpec))
    yield from (call(k, 3, 5) for k in (jax_rnn.MinGRUSpec, jax_rnn.LRUSpec, jax_rnn.SLSTMSpec))
    yield call(jax_rnn.linear_scan, 0.5, GRU.inputs)
    for kind in (jax_rnn.GatedDeltaNetSpec, jax_rnn.Mamba2Spec, jax_rnn.MLSTMSpec):
        yield call(kind, 3, 4, num_heads=2)
    yield call(jax_rnn.matrix_scan, ones(2, 4, 2, 3), ones(2, 4, 2, 3), ones(2, 4, 2, 5))
    yield call(jax_rnn.CustomSpec, 3, 5, init_fn=lambda *_: (), step_fn=lambda _, h, x: (h, h))
    yield call(jax_rnn.LSTMSpec, 3, 5, proj_size=2)
    yield call(jax_rnn.init, KEY, ELMAN.spec)
    yield call(jax_rnn.zero_carry, spec)
    yield from (call(f, spec, params, LSTM.inputs) for f in (jax_rnn.rnn, jax_rnn.explain))
    yield call(jax_rnn.step, *step)
    for function in (jax_rnn.unroll, jax_rnn.explain_unroll):
        yield call(function, cell, GRU.carry[0], GRU.inputs, resets=ones(2, 4))
    yield call(jax_rnn.params_size, spec)
    yield from (call(f, spec, params) for f in (jax_rnn.to_flat, jax_rnn.pack))
    yield from (call(f, spec, flat) for f in (jax_rnn.from_flat, jax_rnn.to_canonical))
    yield call(jax_rnn.from_canonical, spec, *filled(jax_rnn.to_canonical, spec, flat))
    yield call(optim.as_tree, optax.sgd(0.1), spec)

    for function, case in [
        (cells.lstm_step, LSTM),
        (cells.gru_step, GRU),
        (cells.elman_step, ELMAN),
    ]:
        yield call(function, case.spec, case.params[0], case.carry[0], X)
    yield call(cells.lstm_gates, spec, ones(2, 20), ones(2, 5))
    yield call(cells.gru_gates, GRU.spec, GRU.params[0], ones(2, 5), ones(2, 15))

    norm = filled(research.init_layer_norm, GRU.spec)
    yield call(research.init_layer_norm, spec)
    for function in (research.rnn, research.explain):
        yield call(function, GRU.spec, GRU.params, GRU.inputs, layer_norm=norm)
    yield call(research.step, GRU.spec, GRU.params, GRU.carry, X, layer_norm=norm)
    yield call(research.drop_connect, KEY, spec, params, 0.5)
    yield call(research.variational_dropout, KEY, LSTM.inputs, 0.5)

    h, weights = ones(2, 5), (ones(8, 20), ones(20))
    peepholes = {"wci": ones(5), "wcf": ones(5), "wco": ones(5), "use_peephole": True}
    yield call(block.lstm_block_cell, X, h, h, *weights, **peepholes)
    yield call(block.block_lstm, 4, ones(4, 2, 3), *weights, **peepholes)
    yield call(block.gru_block_cell, X, h, ones(8, 10), ones(8, 5), ones(10), ones(5))


def attention_calls():
    spec, values = attention.Bahdanau(5, 3, 6, alignment=attention.Monotonic(1.0)), ones(2, 4, 3)
    params = filled(attention.init, KEY, spec)
    memory = filled(attention.prepare, spec, params, values)
    wrapper = attention.AttentionWrapper(spec, attention_layer_size=3)
    yield call(attention.Bahdanau, 5, 3, 6)
    yield call(attention.Luong, 5, 3)
    yield call(attention.LocationSensitive, 5, 3, 6)
    yield call(attention.Monotonic)
    yield call(attention.AttentionWrapper, spec)
    yield call(attention.init, KEY, spec)
    yield call(attention.prepare, spec, params, values)
    yield call(attention.attend, spec, params, memory, ones(2, 5), ones(2, 4), key=KEY)
    yield call(attention.wrap, wrapper, filled(attention.init, KEY, wrapper), memory, cell, key=KEY)
    yield call(attention.zero_state, wrapper, memory, ones(2, 5))
    yield call(attention.hardmax, ones(2, 4))
    yield call(attention.safe_cumprod, ones(2, 4))
    yield call(attention.monotonic_alignments, ones(2, 4), ones(2, 4))


def decoding_calls():
    state, tokens, beams = ones(2, 5), ones(2, 4, dtype=np.int32), ones(2, 3, 3, dtype=np.int32)
    search = {"step": cell, "state": state, "start_tokens": tokens[:, 0]}
    search |= {"end_token": 0, "max_steps": 4}
    yield call(decoding.greedy, **search)
    yield call(decoding.sample, KEY, **search)
    yield call(decoding.beam_search, **search, beam_size=2)
    yield call(decoding.penalized_score, 0.5, 0.5, coverage_fn=abs)
    yield call(decoding.gather_tree, beams, beams, ones(3, dtype=np.int32), 0)
    yield call(decoding.teacher_force, cell, state, tokens)
    yield call(decoding.scheduled_sample, KEY, cell, state, tokens, probability=0.5)
    yield call(decoding.rollout, KEY, cell, state, state, max_steps=4, feed_fn=lambda _, y, c: y)
    yield call(decoding.sequence_loss, ones(2, 4, 5), tokens)
    yield call(decoding.ctc_greedy, ones(2, 4, 5))
    yield call(decoding.ctc_beam_search, ones(2, 4, 5), beam_size=2)
    yield call(decoding.transducer_loss, ones(2, 3, 5, 6), tokens)
    networks = cell, lambda frame, features: features
    yield call(decoding.transducer_greedy, ones(2, 4, 5), *networks, state, max_tokens=3)


def converter_calls():
    w_ih, w_hh, joined, bias = ones(3, 20), ones(5, 20), ones(8, 20), ones(20)
    dense = {f"i{gate}": {"kernel": ones(3, 5)} for gate in "ifgo"}
    dense |= {f"h{gate}": {"kernel": ones(5, 5), "bias": ones(5)} for gate in "ifgo"}
    yield call(convert.to_torch, GRU.spec, GRU.params)
    yield call(convert.to_flax, GRU.spec, GRU.params)
    yield call(convert.load_all, {"weight_ih_l0": w_ih.T, "weight_hh_l0": w_hh.T}, dropout=0.0)
    yield call(convert.keras2_hard_sigmoid, X)
    yield call(convert.from_torch, {"weight_ih_l0": w_ih.T, "weight_hh_l0": w_hh.T}, dropout=0.0)
    yield call(convert.from_equinox, {"weight_ih": w_ih.T, "weight_hh": w_hh.T, "bias": bias})
    yield call(convert.from_keras, [w_ih, w_hh], gate_fn="sigmoid")
    yield call(convert.from_tf1, {"kernel": joined, "bias": bias}, forget_bias=1.0)
    yield call(convert.from_haiku, {"lstm/linear": {"w": joined, "b": bias}})
    yield call(convert.from_flax, {"params": dense}, gate_fn=None, activation_fn=None)


def run_method(module, name, /, **arguments):
    if isinstance(module, flax_nnx.Module):
        return getattr(module, name)(**arguments)
    return module.init_with_output(KEY, method=name, **arguments)


def module_calls(kind, options, methods):
    """The constructor followed by the methods, since Linen checks late; then each method alone.

    `options()` gives the constructor's arguments, so that each call has modules of its own.
    """

    def construct_and_use(**changes):
        module = kind(**(options() | changes))
        for name, arguments in methods.items():
            run_method(module, name, **arguments)

    def use(name, /, **arguments):
        return run_method(kind(**options()), name, **arguments)

    # An NNX module takes its Linen twin's options.
    twin, label = getattr(linen, kind.__name__), f"{kind.__module__.split('.')[1]}.{kind.__name__}"
    skipped = {"parent", "name", *(() if kind is twin else ("features", "carry_init"))}
    names = {**options(), **inspect.signature(twin).parameters}
    yield Call(kind, label, construct_and_use, {}, [n for n in names if n not in skipped])
    for name, arguments in methods.items():
        names = list(inspect.signature(getattr(kind, name)).parameters)[1:]
        yield Call(kind, f"{label}.{name}", functools.partial(use, name), arguments, names)


def flax_calls(package):
    def options(**given):
        return lambda: given if package is linen else {**given, "rngs": flax_nnx.Rngs(0)}

    plain = jax.nn.initializers.ones  # which traces faster than the defaults
    sizes = {"features": 5} if package is linen else {"in_features": 3, "hidden_features": 5}
    layer = {**sizes, "kernel_init": plain, "recurrent_kernel_init": plain}
    if package is linen:
        layer["carry_init"], start = plain, {"input_shape": (2, 3), "rng": KEY}
    else:
        start = {"input_shape": (2, 3), "rngs": KEY, "carry_init": plain}
    for name, case in [("LSTM", LSTM), ("GRU", GRU), ("Elman", ELMAN)]:
        stack = options(**layer, num_layers=case.spec.num_layers, dropout=0.5, deterministic=False)
        methods = {"__call__": {"inputs": case.inputs}}
        cell_methods = {"__call__": {"carry": case.carry[0], "inputs": X}}
        cell_methods["initialize_carry"] = start
        if name == "GRU":  # The three kinds share these.
            methods |= {"step": {"carry": case.carry, "x": X}, "initialize_carry": start}
        yield from module_calls(getattr(package, name), stack, methods)
        yield from module_calls(getattr(package, f"{name}Cell"), options(**layer), cell_methods)

    drawn = {name: plain for name in layer if name.endswith("_init")}
    any_spec = options(spec=GRU.spec, zoneout=0.5, deterministic=False, **drawn)
    yield from module_calls(package.Stack, any_spec, {"__call__": {"inputs": GRU.inputs}})

    def any_cell(**changes):  # The other arguments of its constructor are Flax's to check.
        return package.RNN(**{"cell": package.GRUCell(**options(**layer)())} | changes)

    def run_rnn(**changes):
        return run_method(any_cell(**changes), "__call__", inputs=GRU.inputs)

    def call_rnn(**arguments):
        return run_method(any_cell(), "__call__", **arguments)

    label, names = f"{package.__name__.split('.')[1]}.RNN", inspect.signature(package.RNN.__call__)
    yield Call(package.RNN, label, run_rnn, {}, ["cell", "implementation", "checkpoint_every"])
    given = {"inputs": GRU.inputs, "resets": ones(2, 4)}
    yield Call(package.RNN, f"{label}.__call__", call_rnn, given, list(names.parameters)[1:])

    def from_params(**arguments):
        return package.GRU.from_params(**options(**arguments)())

    given, label = {"spec": GRU.spec, "params": GRU.params}, package.__name__.split(".")[1]
    yield Call(package.GRU, f"{label}.GRU.from_params", from_params, given, list(given))

    values, luong = ones(2, 4, 3), options(query_size=5, memory_size=3, kernel_init=plain)
    memory = attention.Memory(ones(2, 4, 5), values, ones(2, 4, dtype=bool))
    methods = {"prepare": {"values": values}, "__call__": {"memory": memory, "query": ones(2, 5)}}
    yield from module_calls(package.LuongAttention, luong, methods)
    yield from module_calls(package.BahdanauAttention, lambda: luong() | {"num_units": 5}, methods)
    located = package.LocationSensitiveAttention
    yield from module_calls(located, lambda: luong() | {"num_units": 5}, methods)

    def wrapper():
        mechanisms = package.LuongAttention(**luong())
        return options(cell=cell, mechanisms=mechanisms, attention_layer_size=3)()

    spec = attention.AttentionWrapper(attention.Luong(5, 3), attention_layer_size=3)
    state = filled(attention.zero_state, spec, memory, ones(2, 5))
    methods = {
        "prepare": {"values": values},
        "zero_state": {"memory": memory, "cell_state": ones(2, 5)},
        "__call__": {"state": state, "x": X, "memory": memory},
    }
    yield from module_calls(package.AttentionWrapper, wrapper, methods)


CALLS = [
    *layer_calls(),
    *attention_calls(),
    *decoding_calls(),
    *converter_calls(),
    *flax_calls(linen),
    *flax_calls(nnx),
]
