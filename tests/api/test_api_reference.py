"""docs/api.md is what the docstrings give, and it agrees with the imported package."""

import ast
import importlib
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import jax_rnn

ROOT = Path(__file__).resolve().parents[2]
INNER = [module.name for module in pkgutil.iter_modules(jax_rnn.__path__)]
MODULES = ["jax_rnn", *(f"jax_rnn.{name}" for name in INNER if not name.startswith("_"))]


@pytest.fixture(scope="module")
def page():
    return (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_the_page_is_current(page):
    is_current = page == runpy.run_path(str(ROOT / "tools" / "api_reference.py"))["render"]()
    assert is_current, "docs/api.md is out of date. Run `python tools/api_reference.py`."


def real_arguments(value):
    """The names in a signature, with `*` before the first that is keyword-only."""
    has_init = inspect.isclass(value) and not issubclass(value, tuple)
    parameters = inspect.signature(value.__init__ if has_init else value).parameters.values()
    implicit = ("self", "parent", "name") if has_init else ()  # Linen adds the last two.
    names = []
    for parameter in (each for each in parameters if each.name not in implicit):
        if parameter.kind is parameter.KEYWORD_ONLY and not any(n[0] == "*" for n in names):
            names.append("*")
        names.append(re.match(r"\**\w+", str(parameter))[0])
    return names


def shown_arguments(arguments):
    """The same, for a signature on the page. Each argument there must have a type."""
    stars = {arguments.vararg: "*", arguments.kwarg: "**"}
    groups = [*arguments.args, arguments.vararg], [*arguments.kwonlyargs, arguments.kwarg]
    assert all(each.annotation for group in groups for each in group if each)
    first, last = ([stars.get(a, "") + a.arg for a in group if a] for group in groups)
    return first + ["*"] * bool(arguments.kwonlyargs and not arguments.vararg) + last


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_stands_with_its_real_arguments(page, module):
    members = importlib.import_module(module)
    for name in members.__all__:
        entry = re.search(rf"### `{module}\.{name}`\n\n```text\n(.*?)```", page, re.DOTALL)
        assert entry, f"{module}.{name} is missing"
        if inspect.isfunction(value := getattr(members, name)) or inspect.isclass(value):
            (function,) = ast.parse(f"def {entry[1].strip()}: ...").body
            assert shown_arguments(function.args) == real_arguments(value), name
