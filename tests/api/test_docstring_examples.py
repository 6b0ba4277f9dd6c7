"""Every example in a docstring runs by itself, and prints what it shows."""

import ast
import doctest
from pathlib import Path

import pytest

import jax_rnn

PACKAGE = Path(jax_rnn.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))


def examples_in(path):
    """Reading the source finds private and wrapped definitions too, and imports no framework."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text = ast.get_docstring(node, clean=False) or ""
            if ">>>" in text:
                name = f"{path.relative_to(PACKAGE)}:{getattr(node, 'name', 'module')}"
                line = node.body[0].lineno - 1
                yield doctest.DocTestParser().get_doctest(text, {}, name, str(path), line)


EXAMPLES = [example for path in FILES for example in examples_in(path)]


def test_no_example_is_overlooked():
    lines = [line for path in FILES for line in path.read_text(encoding="utf-8").splitlines()]
    prompts = sum(line.lstrip().startswith(">>> ") and "#" not in line.split()[1] for line in lines)
    assert sum(len(each.examples) for each in EXAMPLES) == prompts > 0


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_the_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example, out=report.append).failed == 0, "".join(report)
