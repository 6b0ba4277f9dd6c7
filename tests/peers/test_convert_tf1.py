"""TensorFlow 1's checkpoints, through TensorFlow's reader and against its outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from convert_checks import assert_same, case_for, randomized, run, stacked_states
from rnn_cases import assert_close
from tf_keras.src.layers.rnn import legacy_cells as cells

from jax_rnn import GRUSpec, LSTMSpec
from jax_rnn.convert import from_tf1, from_torch

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:test_convert_tf1", "ignore:.*is deprecated"
)
CHECKPOINTS = Path(__file__).parents[1] / "golden" / "data" / "checkpoints"
NAMES = [
    *("basic_lstm_multi", "cudnn_gru_uni", "cudnn_lstm_bi", "cudnn_lstm_uni"),
    *("gru_block_cell", "gru_cell", "lstm_block_cell", "lstm_block_fused_cell"),
]


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_that_tensorflow_1_wrote(name):
    with np.load(CHECKPOINTS / f"{name}.npz") as file:
        case = dict(file)
    options = json.loads(str(case["options"]))
    given = {"forget_bias": options["forget_bias"]} if options.get("forget_bias") else {}
    converted = from_tf1(CHECKPOINTS / name, **given)
    final, outputs = run(*converted, case["in/x"].swapaxes(0, 1))
    expected = [case[key] for key in ("out/y", "out/h", "out/c") if key in case]
    assert_close([outputs.swapaxes(0, 1), *stacked_states(final)], expected)
    for ending in (".index", ".data-00000-of-00001", ".npz"):
        assert_same(from_tf1(CHECKPOINTS / f"{name}{ending}", **given), converted)


LSTM_OPTIONS = {"forget_bias": 0.5, "cell_clip": 0.8, "proj_clip": 0.3}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make, sizes, options",
    [
        (
            lambda: cells.LSTMCell(4, use_peepholes=True, num_proj=2, **LSTM_OPTIONS),
            LSTMSpec(3, 4, 2, bidirectional=True, proj_size=2),
            LSTM_OPTIONS,
        ),
        (lambda: cells.GRUCell(4), GRUSpec(3, 4, 2, bidirectional=True), {}),
        (
            lambda: cells.BasicRNNCell(4, tf.nn.relu, name="renamed"),
            GRUSpec(3, 4, 2, bidirectional=True),
            {"nonlinearity": "relu"},
        ),
    ],
)
def test_a_training_run_with_nonzero_states(make, sizes, options, tmp_path):
    inputs, carry = case_for(sizes)
    with tf.Graph().as_default(), v1.Session() as session:
        states = [
            cells.LSTMStateTuple(*map(tf.constant, s)) if isinstance(s, tuple) else tf.constant(s)
            for s in carry
        ]
        halves, _ = v1.nn.bidirectional_dynamic_rnn(
            *(cells.MultiRNNCell([make(), make()]) for _ in "fb"),
            tf.constant(inputs),
            initial_state_fw=tuple(states[::2]),
            initial_state_bw=tuple(states[1::2]),
        )
        saver = v1.train.Saver()
        for step in (9, 10):
            for index, variable in enumerate(v1.global_variables()):
                zeros = np.zeros(variable.shape, np.float32)
                variable.load(randomized(zeros, seed=(step, index)), session)
            saver.save(session, str(tmp_path / "run" / "model.ckpt"), step, write_meta_graph=False)
        expected = np.concatenate(session.run(halves), axis=-1)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert_close(run(*from_tf1(moved, **options), inputs, carry)[1], expected)
    (moved / "checkpoint").unlink()
    with pytest.raises(ValueError, match=r"model\.ckpt-10.*Pass the path of one"):
        from_tf1(moved, **options)


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_checkpoint(ending, kept, tmp_path):
    for file in CHECKPOINTS.glob("gru_cell.*"):
        shutil.copyfile(file, tmp_path / file.name)
    whole = (damaged := tmp_path / f"gru_cell{ending}").read_bytes()
    damaged.write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(ValueError, match=r"gru_cell.*truncated"):
        from_tf1(tmp_path / "gru_cell")


def test_another_converter_points_here():
    with pytest.raises(ValueError, match="from_tf1 reads"):
        from_torch(CHECKPOINTS / "gru_cell.index")


@pytest.mark.filterwarnings("ignore", "error::UserWarning:test_convert_tf1")
def test_a_frozen_graph_is_named_and_its_constants_convert(tmp_path):
    inputs, _ = case_for(GRUSpec(3, 4))
    with tf.Graph().as_default() as graph, v1.Session() as session:
        y, _ = v1.nn.dynamic_rnn(cells.GRUCell(4), tf.constant(inputs), dtype=tf.float32)
        session.run(v1.global_variables_initializer())
        expected, freeze = session.run(y), v1.graph_util.convert_variables_to_constants
        frozen = freeze(session, graph.as_graph_def(), [y.op.name])
    for as_text in (False, True):
        path = tf.io.write_graph(frozen, str(tmp_path), "frozen.pb", as_text)
        with pytest.raises(ValueError, match=r"frozen TensorFlow graph.*make_ndarray"):
            from_tf1(path)
    constants = {
        n.name: tf.make_ndarray(n.attr["value"].tensor) for n in frozen.node if n.op == "Const"
    }
    assert_close(run(*from_tf1(constants), inputs)[1], expected)
