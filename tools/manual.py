"""Builds the manual as a site with Sphinx, and fails on any warning.

The pages keep their places in the repository, so the same links work there and on the site.
"""

import argparse
import html
import importlib
import inspect
import os
import pkgutil
import re
import shutil
import sys
from pathlib import Path

from sphinx.cmd.build import build_main

ROOT = Path(__file__).resolve().parents[1]
SOURCES, SITE = ROOT / "build" / "manual-sources", ROOT / "build" / "manual"
COPIED = ("CHANGELOG.md", "docs/*", "examples/*.ipynb", "tests/golden/README.md")
_SECTION = re.compile(r"^## Manual\n(.*?)(?=^## |\Z)", re.DOTALL | re.MULTILINE)


def navigation(readme: str) -> dict[str, list[str]]:
    """The README's list of pages: each item names a group in bold, and links to its pages."""
    (section,) = _SECTION.findall(readme)
    items = re.findall(r"^- \*\*(.*?):\*\*(.*(?:\n  .*)*)", section, re.MULTILINE)
    link = re.compile(r"\[(.*?)\]\((.*?)\.\w+\)")
    return {group: [f"{a} <{b}>" for a, b in link.findall(links)] for group, links in items}


def public_modules() -> list[str]:
    inner = (module.name for module in pkgutil.iter_modules([str(ROOT / "jax_rnn")]))
    return ["jax_rnn", *(f"jax_rnn.{name}" for name in inner if not name.startswith("_"))]


def reference_page(name: str) -> str:
    """A module's docstring, a table of what `__all__` lists, and then each of those."""
    module = importlib.import_module(name)
    names = sorted(module.__all__, key=str.lower)
    parts = [f"{name}\n{'=' * len(name)}", f".. automodule:: {name}"]
    parts.append(".. autosummary::\n   :signatures: none\n\n" + "\n".join(f"   {n}" for n in names))
    for each in names:
        value = getattr(module, each)
        if not inspect.getdoc(value):
            sys.exit(f"{name}.{each} is public, but has no docstring.")
        if inspect.isclass(value):
            # Members come from our own base classes, and not from those of other libraries.
            foreign = {c.__name__ for c in value.__mro__ if not c.__module__.startswith("jax_rnn")}
            options = [":members:", ":special-members: __call__"]
            options.append(f":inherited-members: {', '.join(sorted(foreign))}")
            parts.append("\n   ".join([f".. autoclass:: {each}", *options]))
        else:
            parts.append(f".. auto{'function' if callable(value) else 'data'}:: {each}")
    return "\n\n".join(parts) + "\n"


def gather_sources() -> None:
    shutil.rmtree(SOURCES, ignore_errors=True)
    for path in (path for pattern in COPIED for path in ROOT.glob(pattern) if path.is_file()):
        (copy := SOURCES / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    shutil.copy(ROOT / "LICENSE", SOURCES)
    (SOURCES / "reference").mkdir()
    for name in public_modules():
        (SOURCES / "reference" / f"{name}.rst").write_text(reference_page(name), encoding="utf-8")

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    *for_users, for_maintainers = navigation(readme).items()
    reference = "Reference", [f"reference/{name}" for name in public_modules()]
    trees = [
        "\n".join(["```{toctree}", f":caption: {title}", ":hidden:", *pages, "```"])
        for title, pages in (*for_users, reference, for_maintainers)
    ]
    (SOURCES / "index.md").write_text("\n\n".join([readme, *trees]), encoding="utf-8")


def private_names() -> list[str]:
    """Those that the reference shows."""
    found = []
    for page in sorted(SITE.glob("reference/*.html")):
        (article,) = re.findall("<article.*</article>", page.read_text(encoding="utf-8"), re.DOTALL)
        text = html.unescape(re.sub("<.*?>", "", article))
        found += [f"{page.stem}: {name}" for name in re.findall(r"(?<![\w*])_[A-Za-z]\w*", text)]
    return sorted(set(found))


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.path.insert(0, str(ROOT))
    os.environ["KERAS_BACKEND"] = "jax"
    gather_sources()
    shutil.rmtree(SITE, ignore_errors=True)
    strict = "--fail-on-warning", "--quiet"
    if status := build_main([*strict, "--conf-dir", str(ROOT / "docs"), str(SOURCES), str(SITE)]):
        return status
    if names := private_names():
        sys.exit("\n".join(["The reference shows private names:", *names]))
    print(f"Open {SITE / 'index.html'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
