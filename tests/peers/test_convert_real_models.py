"""Trained models, read as files from their makers' packages, which are never imported."""

import ast
import functools
import importlib.metadata
import string

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from convert_checks import assert_same, run, stacked_states
from PIL import Image, ImageDraw, ImageFont
from rnn_cases import assert_close, draw

import jax_rnn
from jax_rnn import decoding
from jax_rnn.convert import from_onnx, from_torch, load_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def packaged(distribution, name):
    return importlib.metadata.distribution(distribution).locate_file(name)


def silero(name):
    return packaged("silero-vad", f"silero_vad/data/silero_vad{name}")


def test_silero_has_one_lstm_in_all_of_its_files():
    converted = from_torch(silero("_16k.safetensors"))
    assert converted[0] == jax_rnn.LSTMSpec(128, 128)
    assert_same(from_onnx(silero("_16k_sequence.onnx")), converted)
    assert_same(from_onnx(silero("_16k_op15.onnx")), converted)
    with pytest.raises(ValueError, match=r"2 RNNs(?s:.*)8k/decoder.rnn"):
        from_onnx(silero(".onnx"))
    assert_same(from_onnx(silero(".onnx"), prefix="16k"), converted)


@pytest.mark.parametrize(
    "importer, name", [(from_torch, "_16k.safetensors"), (from_onnx, "_16k_sequence.onnx")]
)
def test_silero_runs_as_in_onnx_runtime_whole_and_streamed(importer, name):
    spec, params = importer(silero(name))
    carry = draw(spec, batch=1).carry
    # The model's own encoder makes the features, from a rising tone in noise.
    model = onnx.load(silero("_16k_sequence.onnx"))
    (lstm,) = (node for node in model.graph.node if node.op_type == "LSTM")
    taps = [lstm.input[0], *lstm.output]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, taps[:2]))
    time = np.arange(40 * 576) / 16000
    audio = 0.3 * np.sin(600 * time + 900 * time**2) + np.random.default_rng(0).normal(
        0, 0.02, time.size
    )
    feeds = dict(zip("hc", stacked_states(carry), strict=True))
    feeds["input"] = audio.reshape(40, 576).astype(np.float32)
    features, y, *states = onnxruntime.InferenceSession(model.SerializeToString()).run(taps, feeds)

    final, outputs = run(spec, params, features.swapaxes(0, 1), carry)
    assert_close([outputs[0], *stacked_states(final)], [y[:, 0, 0], *states])
    step = jax.jit(jax_rnn.step)
    for x, expected in zip(features, y[:, 0], strict=True):
        carry, output = step(spec, params, carry, x)
        assert_close(output, expected)
    assert_close(stacked_states(carry), states)


WORDS = ["cat", "recurrent", "activationist", "a", "knight"]
END_OF_WORD, START, END, MAX_STEPS = 2, 2, 3, 20


@functools.cache
def g2p_path():
    return packaged("g2p-en", "g2p_en/checkpoint20.npz")


@functools.cache
def g2p_arrays():
    with np.load(g2p_path()) as file:
        return dict(file)


def spelled(word):
    return [3 + string.ascii_lowercase.index(letter) for letter in word] + [END_OF_WORD]


def numpy_gru(half, token, h):
    arrays = {k[4:]: v for k, v in g2p_arrays().items() if k.startswith(half)}
    from_x = (arrays["w_ih"] @ arrays["emb"][token] + arrays["b_ih"]).reshape(3, -1)
    from_h = (arrays["w_hh"] @ h + arrays["b_hh"]).reshape(3, -1)
    reset, update = 0.5 + 0.5 * np.tanh(0.5 * (from_x[:2] + from_h[:2]))
    return update * h + (1 - update) * np.tanh(from_x[2] + reset * from_h[2])


def numpy_decode(word, forced=None):
    """The greedy tokens, or the forced ones, and their log-probability."""
    h = np.zeros(256)
    for letter in spelled(word):
        h = numpy_gru("enc", letter, h)
    tokens, log_prob = [START], 0.0
    while tokens[-1] != END and len(tokens) <= MAX_STEPS:
        h = numpy_gru("dec", tokens[-1], h)
        logits = g2p_arrays()["fc_w"] @ h + g2p_arrays()["fc_b"]
        tokens.append(int(logits.argmax() if forced is None else forced[len(tokens) - 1]))
        log_prob += logits[tokens[-1]] - np.logaddexp.reduce(logits)
    return tokens[1:], log_prob


def decode(search, **options):
    encoder, decoder = (from_torch(g2p_path(), prefix=half) for half in ("enc", "dec"))
    lengths = np.int32([len(word) + 1 for word in WORDS])
    letters = np.int32([np.pad(spelled(word), (0, max(lengths) - len(word) - 1)) for word in WORDS])

    @jax.jit
    def transcribe(arrays, encoder, decoder):
        def step(carry, tokens):
            carry, y = jax_rnn.step(*decoder, carry, arrays["dec_emb"][tokens])
            return carry, y @ arrays["fc_w"].T + arrays["fc_b"]

        carry, _ = jax_rnn.rnn(*encoder, arrays["enc_emb"][letters], seq_lengths=lengths)
        start = np.full(len(WORDS), START)
        return search(step, carry, start, end_token=END, max_steps=MAX_STEPS, **options)

    return jax.device_get(transcribe(g2p_arrays(), encoder, decoder))


def test_g2p_lists_its_encoder_and_decoder():
    with pytest.raises(ValueError, match=r"prefix='enc': GRU(?s:.*)prefix='dec': GRU"):
        from_torch(g2p_path())
    assert list(load_all(g2p_path())) == ["enc", "dec"]


def test_g2p_greedy_decoding_matches_a_numpy_loop():
    result = decode(decoding.greedy)
    ours = [
        row[:length].tolist() for row, length in zip(result.tokens, result.lengths, strict=True)
    ]
    assert ours == [numpy_decode(word)[0] for word in WORDS]
    assert ours[0] == [45, 8, 60, END]  # K AE1 T


def test_g2p_beam_search_scores_its_hypotheses_as_the_numpy_loop_does():
    result = decode(decoding.beam_search, beam_size=3)
    for word, hypotheses, log_probs in zip(WORDS, result.tokens, result.log_probs, strict=True):
        assert len(set(map(tuple, hypotheses))) == 3
        assert_close(log_probs, np.array([numpy_decode(word, row)[1] for row in hypotheses]))
        assert log_probs[0] == max(log_probs) >= numpy_decode(word)[1] - 1e-4


def rendered(word):
    image = Image.new("L", (32 * len(word) + 32, 64), 255)
    ImageDraw.Draw(image).text((12, 4), word, font=ImageFont.load_default(44), fill=0)
    return np.float32(image)[None, None] / 255


def test_ddddocr_reads_a_rendered_word_through_its_quantized_lstm():
    path = packaged("ddddocr", "ddddocr/common_old.onnx")
    with pytest.warns(UserWarning, match="quantized"):
        spec, params = from_onnx(path)
    assert spec == jax_rnn.LSTMSpec(512, 512, bidirectional=True)

    # The model's own convolutions make the features.
    model = onnx.load(path)
    (lstm,) = (node for node in model.graph.node if node.op_type == "DynamicQuantizeLSTM")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(lstm.input[0]))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # The file declares a wrong shape for its output.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (features,) = session.run([lstm.input[0]], {"input1": rendered("letters")})

    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    kernel = (np.float32(arrays["135_quantized"]) - arrays["135_zero_point"]) * arrays["135_scale"]
    logits = run(spec, params, features.swapaxes(0, 1))[1] @ kernel + arrays["136"]
    source = packaged("ddddocr", "ddddocr/charsets.py").read_text(encoding="utf-8")
    alphabet = ast.literal_eval(ast.parse(source).body[0].value)

    greedy, beams = decoding.ctc_greedy(logits), decoding.ctc_beam_search(logits, beam_size=4)
    for tokens in (greedy.tokens[0], beams.tokens[0, 0]):
        assert "".join(alphabet[token] for token in tokens.tolist()).lower() == "letters"
