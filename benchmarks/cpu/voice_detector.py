"""How often Silero's voice detector decides the same with its LSTM in bfloat16 and int8.

The recordings are joined, with pauses, and heard at several levels of noise. ONNX Runtime makes the
LSTM's inputs, and the float32 decisions that ours are compared with.
"""

import argparse
import importlib.metadata
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
from scipy.io import wavfile

import jax_rnn
from benchmarks import timing
from jax_rnn import convert

RATE, FRAME, CONTEXT = 16_000, 512, 64  # In samples. A frame also hears the end of the one before.
SIGNAL_TO_NOISE_DECIBELS = (60, 30, 20, 15, 10, 5, 0, -5)


def _model_file(suffix: str) -> str:
    package = importlib.metadata.distribution("silero-vad")
    return str(package.locate_file(f"silero_vad/data/silero_vad_16k{suffix}"))


def _read(path: Path) -> np.ndarray:
    rate, samples = wavfile.read(path)
    if (rate, samples.ndim, samples.dtype) != (RATE, 1, np.int16):
        raise SystemExit(f"{path} must have one channel of 16 bits at {RATE} Hz.")
    return samples / 2**15


def _frames(recordings: list[np.ndarray]) -> np.ndarray:
    rng, parts = np.random.default_rng(0), []
    for decibels in SIGNAL_TO_NOISE_DECIBELS:
        for speech in recordings:
            padded = np.pad(speech, (0, int(rng.integers(RATE // 2, 3 * RATE))))
            parts.append(padded + rng.normal(0, speech.std() / 10 ** (decibels / 20), len(padded)))
    windows = np.lib.stride_tricks.sliding_window_view(np.concatenate(parts), FRAME + CONTEXT)
    return windows[::FRAME].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", type=Path, help="WAV files of speech, at 16 kHz")
    frames = _frames([_read(path) for path in parser.parse_args().recordings])

    model = onnx.load(_model_file("_sequence.onnx"))
    (lstm,) = (node for node in model.graph.node if node.op_type == "LSTM")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(lstm.input[0]))
    zeros = np.zeros((1, 1, 128), np.float32)
    features, expected = onnxruntime.InferenceSession(model.SerializeToString()).run(
        [lstm.input[0], "speech_probs"], {"input": frames, "h": zeros, "c": zeros}
    )
    spec, params = convert.from_onnx(_model_file("_sequence.onnx"))
    head = safetensors.numpy.load_file(_model_file(".safetensors"))

    title = f"{len(frames)} frames in one stream, {np.mean(expected > 0.5):.0%} of them speech:"
    timing.print_header(title, "Precision", "Same decisions", "Mean change in probability")
    for dtype in ("float32", "bfloat16", "int8"):
        h = jax_rnn.rnn(spec, jax_rnn.pack(spec, params, dtype=dtype), features[:, 0])[1]
        logits = jax.nn.relu(h) @ head["final_conv.weight"].ravel() + head["final_conv.bias"]
        found = np.asarray(jax.nn.sigmoid(logits))
        same = np.mean((found > 0.5) == (expected > 0.5))
        timing.print_row([dtype, f"{same:.2%}", float(np.mean(abs(found - expected)))])


if __name__ == "__main__":
    main()
