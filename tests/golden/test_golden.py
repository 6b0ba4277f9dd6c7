"""Outputs and gradients against those recorded from TensorFlow 1.15. See golden/README.md."""

import jax
import pytest

pytest.register_assert_rewrite("golden")

from golden import functions, layers, seq2seq  # noqa: E402
from golden.case import FOLDER, Case  # noqa: E402

WITH_CELLS = {
    "dynamic_rnn": layers.dynamic_rnn,
    "fused_cell": layers.dynamic_rnn,
    "cudnn_stack": layers.cudnn_stack,
    "cudnn_canonical": layers.cudnn_canonical,
    "checkpoint": layers.checkpoint,
    "attention": seq2seq.teacher_forcing,
    "greedy": seq2seq.greedy,
    "beam_search": seq2seq.beam_search,
}
PATHS = sorted(FOLDER.rglob("*.npz"))
CELL_PATHS = [path for path in PATHS if Case(path).family in WITH_CELLS]


def cases(paths):
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


def test_the_folder_holds_cases():
    assert PATHS, f"There is no .npz file under {FOLDER}."


@cases(CELL_PATHS)
def test_cells(path, implementation):
    case = Case(path)
    with jax.enable_x64(case.dtype == "float64"):
        WITH_CELLS[case.family](case, implementation)


@cases([path for path in PATHS if path not in CELL_PATHS])
def test_functions(path):
    case = Case(path)
    with jax.default_matmul_precision("highest"):
        getattr(functions, case.family.replace("block_lstm_cell", "block_lstm"))(case)
