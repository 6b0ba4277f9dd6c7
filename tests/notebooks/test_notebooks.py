"""Every example runs at a reduced size, and is stored with small, clean outputs."""

from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
NOTEBOOKS = sorted(EXAMPLES.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_there_are_notebooks():
    assert NOTEBOOKS


@each_notebook
def test_runs_at_reduced_size(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_RNN_QUICK", "1")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling is most of a short run.
    monkeypatch.delenv("MPLBACKEND", raising=False)  # Any other backend would hide the pictures.
    notebook = nbformat.read(path, as_version=4)
    stored_pictures = count_pictures(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    assert count_pictures(notebook) == stored_pictures


@each_notebook
def test_is_stored_as_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert count_pictures(notebook) > 0
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text
    assert path.stat().st_size < 300_000
