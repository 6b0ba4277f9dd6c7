"""The cases that decode: teacher forcing through attention, greedy decoding and beam search."""

import functools

import jax
import jax.numpy as jnp
from golden.case import under
from golden.layers import lstm_params, require

import jax_rnn
from jax_rnn import attention, decoding


def _mechanism(settings, v, query_size):
    """One mechanism's spec and parameters."""
    alignment = "hardmax" if settings.get("hardmax") else "softmax"
    if "mode" in settings:  # One formula stands for both "parallel" and "recursive".
        alignment = attention.Monotonic(hard=settings["mode"] == "hard")
    memory_size, num_units = v["memory_layer/kernel"].shape
    if settings["kind"].startswith("luong"):
        scale = settings.get("scale", False)
        spec = attention.Luong(query_size, memory_size, scale=scale, alignment=alignment)
    else:
        options = {"normalize": settings.get("normalize", False), "alignment": alignment}
        spec = attention.Bahdanau(query_size, memory_size, num_units, **options)
    return spec, attention.AttentionParams(
        memory_kernel=v["memory_layer/kernel"],
        query_kernel=v.get("query_layer/kernel"),
        v=v.get("attention_v"),
        bias=v.get("attention_b"),
        gain=v.get("attention_g"),
        score_bias=v.get("attention_score_bias"),
    )


def _decoder(case, v, implementation, history_length):
    """An LSTM cell, wrapped if the case has mechanisms, and its first state."""
    options, units = case.options, v["h0"].shape[-1]
    params = lstm_params(under("cell/", v))
    lstm = jax_rnn.LSTMSpec(params.w_ih.shape[1], units, forget_bias=options["forget_bias"])
    require(implementation, lstm, case.dtype)
    cell = functools.partial(jax_rnn.step, lstm, (params,), implementation=implementation)
    carry = (jax_rnn.LSTMCarry(v["c0"], v["h0"]),)
    if not options["mechanisms"]:
        return cell, carry
    heads = [under(f"attn{n}/", v) for n in range(len(options["mechanisms"]))]
    built = [_mechanism(*pair, units) for pair in zip(options["mechanisms"], heads, strict=True)]
    specs, weights = zip(*built, strict=True)
    spec = attention.AttentionWrapper(
        specs,
        attention_layer_size=options["attention_layer_size"],
        output_attention=options["output_attention"],
        history_length=history_length,
    )
    kernels = tuple(head.get("attention_layer/kernel") for head in heads)
    params = attention.AttentionWrapperParams(weights, kernels)
    lengths = [head.get("memory_length") for head in heads]
    memory = attention.prepare(spec, params, [h["memory"] for h in heads], seq_lengths=lengths)
    return attention.wrap(spec, params, memory, cell), attention.zero_state(spec, memory, carry)


def _token_decoder(case, v, implementation):
    cell, state = _decoder(case, v, implementation, case.options["maximum_iterations"])

    def step(state, tokens):
        state, y = cell(state, v["embedding"][tokens])
        return state, y @ v["output/kernel"] + v["output/bias"]

    return step, state


def _state_outputs(state):
    if not isinstance(state, attention.AttentionWrapperState):
        return state[0]._asdict()
    outputs = {**state.cell_state[0]._asdict(), "attention": state.attention}
    for n, history in enumerate(state.alignment_history):
        outputs[f"attn{n}/alignments"] = state.alignments[n]
        outputs[f"attn{n}/alignment_history"] = history.swapaxes(0, 1)
    return outputs


def _with_discarded_alignments(step, state, inputs):
    """Fills the history past each row's end, where ours holds zeros, as TensorFlow does.

    It imputes everything but the history, which keeps what each discarded step computed from the
    row's final state and its padding.
    """
    if not isinstance(state, attention.AttentionWrapperState):
        return state
    discarded = jax.lax.map(lambda x: step(state, x)[0].alignments, inputs.swapaxes(0, 1))
    ended = (jnp.arange(inputs.shape[1]) >= state.time[:, None])[..., None]
    history = jax.tree.map(
        lambda kept, new: kept + ended * new.swapaxes(0, 1), state.alignment_history, discarded
    )
    return state.clone(alignment_history=history)


def teacher_forcing(case, implementation):
    steps, impute = int(case.inputs["sequence_length"].max()), case.options["impute_finished"]

    def forward(v):
        cell, state = _decoder(case, v, implementation, steps)
        outputs, lengths, state = decoding.teacher_force(
            cell, state, v["x"], seq_lengths=v["sequence_length"], impute_finished=impute
        )
        state, outputs = (
            _with_discarded_alignments(cell, state, v["x"][:, :steps]),
            outputs[:, :steps],
        )
        return _state_outputs(state) | {
            "rnn_output": outputs,
            "sample_id": outputs.argmax(-1),
            "lengths": lengths,
            "time": state.time.max(),
        }

    case.check(forward)


def greedy(case, implementation):
    end, limit = case.options["end_token"], case.options["maximum_iterations"]

    @jax.jit
    def run(v):
        step, state = _token_decoder(case, v, implementation)
        start, vocabulary = v["start_tokens"], len(v["embedding"])

        def logging_step(state, tokens):
            """Keeps the logits in the state, and has one more token, which is never chosen."""
            inner, log, time = state
            inner, logits = step(inner, tokens)
            log = log.at[jnp.arange(len(time)), time].set(logits)
            return (inner, log, time + 1), jnp.pad(logits, [(0, 0), (0, 1)], constant_values=-1e9)

        state = (state, jnp.zeros((len(start), limit, vocabulary)), jnp.zeros_like(start))
        decode = functools.partial(decoding.greedy, logging_step, state, start)
        result = decode(end_token=end, max_steps=limit)
        if not case.options["impute_finished"]:
            # TensorFlow then runs every row until the last one ends, as if none had an end.
            steps = case.outputs["sample_id"].shape[1]
            return result, decode(end_token=vocabulary, max_steps=steps).state
        inner, log, time = result.state
        # After its end token a row is fed the argmax of discarded steps, from its final state.
        fed = [start]
        for t in range(limit - 1):
            discarded = step(inner, fed[-1])[1].argmax(-1)
            fed.append(jnp.where(t < result.lengths, result.tokens[:, t], discarded))
        return result, (_with_discarded_alignments(step, inner, jnp.stack(fed, 1)), log, time)

    result, (state, logits, _) = jax.device_get(run(case.inputs))
    steps = result.lengths.max()
    logits, tokens = logits[:, :steps], result.tokens[:, :steps]
    real = jnp.arange(steps) < result.lengths[:, None]
    assert (tokens[~real] == end).all()
    outputs = _cropped(_state_outputs(state), steps)
    case.check_outputs(
        outputs
        | {
            "rnn_output": logits,
            "sample_id": jnp.where(real, tokens, logits.argmax(-1)),
            "lengths": result.lengths,
        }
    )


def beam_search(case, implementation):
    options = case.options
    end, limit, beams = options["end_token"], options["maximum_iterations"], options["beam_width"]
    penalties = options["length_penalty_weight"], options["coverage_penalty_weight"]

    @jax.jit
    def run(v):
        step, state = _token_decoder(case, v, implementation)
        result = decoding.beam_search(
            step,
            state,
            v["start_tokens"],
            end_token=end,
            max_steps=limit,
            beam_size=beams,
            score_fn=decoding.penalized_score(*penalties, delayed=True),
            keep_finished=False,
        )
        # Our hypotheses keep the state that they ended with. TensorFlow feeds them end tokens on.
        remaining = (result.trace.num_steps - result.lengths).ravel()
        state = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), result.state)
        ends = jnp.full((len(remaining), limit), end)
        state = decoding.teacher_force(step, state, ends, seq_lengths=remaining).state

        def read(lengths):
            return decoding.gather_tree(result.trace.ids, result.trace.parents, lengths, end)

        # TensorFlow reads its tokens from the step at which a row's last hypothesis ended. If a
        # delayed penalty reorders the beam after that, they are out of step with its other outputs.
        last = jnp.full_like(v["start_tokens"], result.trace.num_steps)
        return result, state, read(last), read(result.lengths.max(1))

    result, state, tokens, predicted_ids = jax.device_get(run(case.inputs))
    trace, steps = result.trace, result.trace.num_steps
    assert (result.tokens == tokens.transpose(1, 2, 0)).all()
    outputs = {
        name: a if name.endswith("history") else a.reshape(-1, beams, a.shape[-1])
        for name, a in _cropped(_state_outputs(state), steps).items()
    }
    outputs |= {
        "predicted_ids": predicted_ids[:steps].swapaxes(0, 1),
        "scores": trace.scores[:steps].swapaxes(0, 1),
        "step_ids": trace.ids[:steps].swapaxes(0, 1),
        "parent_ids": trace.parents[:steps].swapaxes(0, 1),
        "log_probs": result.log_probs,
        "finished": result.finished,
        "lengths": result.lengths,
    }
    if options["mechanisms"]:
        outputs["accumulated_attention_probs"] = result.state.coverage[0]
    del case.outputs["dynamic_decode_lengths"]  # A fault of TensorFlow's; `lengths` is right.
    case.check_outputs(outputs)


def _cropped(outputs, steps):
    return {name: a[:steps] if name.endswith("history") else a for name, a in outputs.items()}
