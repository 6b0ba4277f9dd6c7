"""Writes docs/api.md from the docstrings of every name in a public module's `__all__`.

The sources are read, never imported, so the page is the same whatever is installed.
"""

import argparse
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "api.md"
WIDTH = 100
HEADER = "# API reference\n\n`python tools/api_reference.py` writes this page from the docstrings."
LISTS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}
LISTS |= {"returns": "Returns", "warns": "Warns"}
STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def fill(text: str, first: str = "", rest: str = "") -> str:
    """Wraps text at its spaces only."""
    return textwrap.fill(
        " ".join(text.split()),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def link(text: str, heading: str) -> str:
    """A link to a heading of this page."""
    return f"[`{text}`](#{heading.replace('.', '').lower()})"


def defined(member: Any) -> Any:
    """What an imported or inherited name stands for."""
    return member.final_target if member.is_alias else member


def prose(item: Any) -> Iterator[str]:
    """The paragraphs of a Google-style docstring, as Markdown."""
    if item.docstring is None:
        return
    whole = {"returns_multiple_items": False, "returns_named_value": False}
    for section in item.docstring.parse("google", warnings=False, **whole):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "returns":
            yield fill(f"**Returns:** {section.value[0].description}")
        elif kind in LISTS:
            yield f"**{LISTS[kind]}:**"
            yield "\n".join(
                fill(f"`{getattr(e, 'name', e.annotation)}`: {e.description}", "- ", "  ")
                for e in section.value
            )
        else:
            raise ValueError(f"{item.path} has a docstring section, {kind}, that is not rendered.")


def with_default(name: str, default: Any) -> str:
    """An argument as it reads in a signature. A constant loses its module."""
    return name if default is None else name + "=" + re.sub(r"^\w+\.(?=[A-Z_]+$)", "", str(default))


def arguments_of(function: Any) -> list[str]:
    """A function's arguments, without `self`."""
    found: list[str] = []
    for parameter in function.parameters:
        starred = any(argument.startswith("*") for argument in found)
        if parameter.kind is griffe.ParameterKind.keyword_only and not starred:
            found.append("*")
        if parameter.kind in STARS:
            found.append(STARS[parameter.kind] + parameter.name)
        elif parameter.name not in ("self", "cls"):
            found.append(with_default(parameter.name, parameter.default))
    return found


def fields_of(cls: Any) -> list[str]:
    """The arguments of a class with fields but no constructor: a named tuple or Linen module."""
    fields: dict[str, tuple[bool, str]] = {}
    for owner in [*reversed(cls.mro()), cls]:
        by_keyword = False
        for name, member in owner.members.items():
            by_keyword |= name == "_"  # dataclasses.KW_ONLY
            if name[0] != "_" and member.is_attribute and "instance-attribute" in member.labels:
                fields[name] = by_keyword, with_default(name, member.value)
    positional = [text for by_keyword, text in fields.values() if not by_keyword]
    keywords = [text for by_keyword, text in fields.values() if by_keyword]
    return positional + (["*", *keywords] if keywords else [])


def signature(name: str, arguments: list[str], returns: Any = None) -> str:
    """A code block that shows a call."""
    result = "" if returns is None else f" -> {returns}".replace(" ", "\0")  # Kept on one line.
    text = fill(f"{name}({', '.join(arguments)}){result}", rest="    ")
    return "```text\n" + text.replace("\0", " ") + "\n```"


def describe_class(name: str, cls: Any, shown: dict[str, str]) -> Iterator[str]:
    """A class and its members. `shown` names the class under which a shared member first stood."""
    members = {key: defined(member) for key, member in cls.all_members.items()}
    constructor = members.get("__init__")
    yield signature(name, arguments_of(constructor) if constructor else fields_of(cls))
    yield from prose(cls)

    shared: dict[str, list[str]] = {}
    for key in sorted(members, key=lambda key: (members[key].is_function, key != "__init__", key)):
        member = members[key]
        if member.docstring is None or (key[0] == "_" and key not in ("__init__", "__call__")):
            continue
        if (owner := shown.setdefault(member.path, name)) != name:
            shared.setdefault(owner, []).append(f"`{key}`")
        elif key == "__init__":
            yield from prose(member)
        elif member.is_function:
            yield f"#### `{name}.{key}`"
            yield signature(key, arguments_of(member), member.returns)
            yield from prose(member)
        else:
            yield fill(f"**Property** `{key}`: {member.docstring.value}")
    for owner, keys in shared.items():
        yield fill(f"As in `{owner}`: {', '.join(keys)}.")


def describe_module(module: Any) -> Iterator[str]:
    """A module and what it exports: an index, then each name in the order of the sources."""
    yield f"## `{module.path}`"
    yield from prose(module)
    items = {name: defined(module[name]) for name in sorted(map(str, module.exports))}
    yield fill(", ".join(link(name, f"{module.path}.{name}") for name in items))
    shown: dict[str, str] = {}
    for name, item in sorted(items.items(), key=lambda pair: (pair[1].filepath, pair[1].lineno)):
        yield f"### `{module.path}.{name}`"
        if item.is_attribute:
            yield f"```text\n{name} = {item.value}\n```"
            yield from prose(item)
        elif item.docstring is None:
            raise ValueError(f"{module.path}.{name} is public, but has no docstring.")
        elif item.is_class:
            yield from describe_class(name, item, shown)
        else:
            yield signature(name, arguments_of(item), item.returns)
            yield from prose(item)


def render() -> str:
    """The whole page."""
    package: Any = griffe.load("jax_rnn", search_paths=[ROOT], allow_inspection=False)
    inner = [package[name] for name in sorted(package.members) if name[0] != "_"]
    modules = [package, *(each for each in inner if not each.is_alias and each.is_module)]
    contents = "\n".join(f"| {link(m.path, m.path)} | {m.docstring.lines[0]} |" for m in modules)
    paragraphs = [HEADER, f"| Module | Holds |\n|---|---|\n{contents}"]
    paragraphs += [paragraph for module in modules for paragraph in describe_module(module)]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(render(), encoding="utf-8")
