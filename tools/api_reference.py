"""Writes docs/api.md with griffe2md, from every name in a public module's `__all__`.

The sources are read, never imported, so the page is the same whatever is installed.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import black  # noqa: F401  Without it griffe2md would quietly leave long signatures unwrapped.
import griffe
import griffe2md

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "api.md"
HEADER = "# API reference\n\n`python tools/api_reference.py` writes this page from the docstrings."
TEMPLATES = griffe2md.prepare_env()  # Compiled once, which takes most of the time.
STYLE: Any = {
    "filters": ["!^_", "^__call__$"],
    "heading_level": 3,
    "line_length": 100,
    "show_bases": False,
    "show_signature_annotations": True,
    "summary": False,
}


class ImplicitDataclasses(griffe.Extension):
    """Named tuples and Linen modules get their constructors as dataclasses do."""

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        if "NamedTuple" in map(str, cls.bases) or cls.path.startswith("jax_rnn.linen."):
            name = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(name, lineno=None, endlineno=None))


def link(text: str, heading: str) -> str:
    """A link to a heading of this page, as GitHub names those."""
    return f"[`{text}`](#{heading.replace('.', '').lower()})"


def describe(item: Any, owners: dict[str, str]) -> Iterator[str]:
    """A public name. `owners` has the class under which each inherited member first stood."""
    if item.docstring is None and not item.is_attribute:
        raise ValueError(f"{item.path} is public, but has no docstring.")
    members, elsewhere = list[str](), dict[str, list[str]]()
    for name, member in sorted(item.all_members.items()):
        target = member.final_target if member.is_alias else member
        if name == "__init__":  # griffe2md overlooks one that is inherited.
            (item.final_target if item.is_alias else item).members[name] = target
        elif target.docstring and (name == "__call__" or name[0] != "_"):
            owner = owners.setdefault(target.path, item.path)
            (members if owner == item.path else elsewhere.setdefault(owner, [])).append(name)
    context = griffe2md.prepare_context(item, STYLE | {"members": members})
    text = TEMPLATES.get_template(f"{item.kind.value}.md.jinja").render(context)
    # Its links need a site generator's anchors, and its blocks are not scripts to run.
    text = re.sub(r"\[([\w.*]+)\]\(#[\w.*]+\)", r"\1", text)
    text = re.sub(r"</?code>", "`", text)
    text = re.sub(r"(?m)^- \*\*([*\w]+)\*\*", r"- `\1`", text)  # Bold would swallow a name's stars.
    yield re.sub(r"```(python|pycon)", "```text", text).strip()
    for owner, names in elsewhere.items():
        yield f"As in {link(owner, owner)}: `{'`, `'.join(names)}`."


def describe_module(module: Any) -> Iterator[str]:
    """A module, an index of what it exports, and then each of those."""
    names, owners = sorted(map(str, module.exports)), dict[str, str]()
    yield f"## `{module.path}`\n\n{module.docstring.value}"
    yield ",\n".join(link(name, f"{module.path}.{name}") for name in names)
    for name in names:
        yield from describe(module[name], owners)


def type_aliases(module: Any) -> Iterator[Any]:
    """Those that are defined in a module, or in any below it."""
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from type_aliases(member)
        elif not member.is_alias and member.is_attribute and str(member.annotation) == "TypeAlias":
            yield member


def render() -> str:
    """The whole page."""
    package: Any = griffe.load(
        "jax_rnn",
        search_paths=[ROOT],
        allow_inspection=False,
        extensions=griffe.load_extensions(ImplicitDataclasses),
        docstring_parser="google",
        docstring_options={
            "returns_multiple_items": False,
            "returns_named_value": False,
            "warnings": False,
        },
    )
    inner = [package[name] for name in sorted(package.members) if name[0] != "_"]
    modules = [package, *(each for each in inner if not each.is_alias and each.is_module)]
    contents = "\n".join(f"| {link(m.path, m.path)} | {m.docstring.lines[0]} |" for m in modules)
    paragraphs = [HEADER, f"| Module | Holds |\n|---|---|\n{contents}"]
    paragraphs += [paragraph for module in modules for paragraph in describe_module(module)]

    used = set(re.findall(r"\w+", " ".join(re.findall(r"(?:: |-> ).*", "\n".join(paragraphs)))))
    aliases = {f"- `{a.name} = {a.value}`" for a in type_aliases(package) if a.name in used}
    paragraphs += ["## Types", "The signatures use these names.", "\n".join(sorted(aliases))]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(paragraphs)) + "\n"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(render(), encoding="utf-8")
