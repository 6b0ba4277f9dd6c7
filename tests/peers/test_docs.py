"""The manual's code runs, and whatever it points to exists."""

import functools
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHELLS = ("sh", "bash", "shell", "console")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [t for t in parse(page) if t.type == "fence" and t.info.strip() in languages]


def spans(page):
    return [span for token in parse(page) for span in token.children or ()]


def commands(page):
    """The shell blocks without their comments, and the code within sentences."""
    lines = [re.sub(r"(^|\s)#.*", "", block.content) for block in blocks(page, *SHELLS)]
    return "\n".join(lines + [span.content for span in spans(page) if span.type == "code_inline"])


@functools.cache
def anchors(page):
    """The names that GitHub gives the headings."""
    tokens = parse(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_the_python_blocks_run(page, tmp_path):
    """A page is one script in a process of its own, whose line numbers are the page's."""
    script = ""
    for block in blocks(page, "python"):
        script += "\n" * (block.map[0] + 1 - script.count("\n")) + block.content
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr


@each_page
def test_no_python_hides_under_another_name(page):
    assert [block.map for block in blocks(page, "py", "python3", "pycon", "Python")] == []


@each_page
def test_relative_links_resolve(page):
    targets = [span.attrs.get("href", span.attrs.get("src")) for span in spans(page)]
    for link in (urlsplit(target) for target in targets if target):
        if not link.scheme:
            path = page.parent / unquote(link.path) if link.path else page
            assert path.exists() and path.resolve().is_relative_to(ROOT), link.geturl()
            if link.fragment and path.suffix == ".md":
                assert unquote(link.fragment) in anchors(path), link.geturl()


@each_page
def test_make_targets_exist(page):
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    targets = set(re.findall(r"^([\w-]+):(?!=)", makefile, re.MULTILINE))
    for arguments in re.findall(r"(?<![\w-])make((?: +[a-z][\w-]*)+)", commands(page)):
        assert set(arguments.split()) <= targets


@each_page
def test_scripts_exist(page):
    in_repository = r"(?<![\w./-])(?:benchmarks|examples|tests|tools|\.ci)/[\w./*-]+"
    run_by_python = r"\bpython3? +([\w./-]+\.py)"
    for pattern in (in_repository, run_by_python):
        for name in re.findall(pattern, commands(page)):
            assert list(ROOT.glob(name)), name
    for module in re.findall(r"-m +(benchmarks[\w.]+)", commands(page)):
        assert (ROOT / f"{module.replace('.', '/')}.py").is_file(), module
