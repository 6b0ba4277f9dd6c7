"""examples/language_model.py: reading text, the baseline, and a short run."""

import codecs
import importlib.util
import math
import pathlib
import re
import unicodedata

import numpy as np
import pytest

_source = importlib.util.spec_from_file_location(
    "language_model", pathlib.Path(__file__).parents[2] / "examples" / "language_model.py"
)
example = importlib.util.module_from_spec(_source)
_source.loader.exec_module(example)

LINES = ["café au lait", "Привет, мир", "こんにちは 🌍", "שלום"]
TEXT = "\n".join(LINES) + "\n"
SAVED_AS = {
    "utf-8": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no_final_newline": TEXT.strip().encode(),
    "blank_lines_and_spaces": TEXT.replace("\n", " \t\n\n").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "joined_files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    **{
        name: f"\ufeff{TEXT}".encode(name)
        for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "text.txt"


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_usual_form_reads_the_same(path, form):
    path.write_bytes(SAVED_AS[form])
    assert example.read_lines(path) == LINES


def test_a_named_encoding(path):
    path.write_bytes("café".encode("cp1252"))
    assert example.read_lines(path, "cp1252") == ["café"]
    path.write_bytes("café".encode("utf-8-sig"))
    assert example.read_lines(path, "cp1252") == ["café"]


def test_a_long_line_is_cut_and_nothing_is_lost(path):
    path.write_text("abcdefg" * 25)
    pieces = example.read_lines(path)
    assert list(map(len, pieces)) == [80, 80, 15] and "".join(pieces) == "abcdefg" * 25


@pytest.mark.parametrize(
    "data, options, message",
    [
        (None, [], "cannot read .*text.txt"),
        (b"", [], "text.txt is empty"),
        (codecs.BOM_UTF8 + b" \r\n\r\n", [], "text.txt is empty"),
        ("café au lait".encode("cp1252"), [], "not utf-8 text.*position 3.*--encoding"),
        ("plain".encode("utf-16-le"), [], "NUL.*--encoding"),
        (TEXT.encode("utf-16")[:-1], [], "not utf-16 text"),
        (b"text", ["--encoding", "hex"], "'hex' is not a text encoding"),
        (b"same\nsame\nother\n", [], "at least 3 different lines, but the text has 2"),
    ],
    ids=["missing", "empty", "blank", "cp1252", "no_bom", "cut_off", "codec", "too_short"],
)
def test_unusable_text_gets_a_message(path, data, options, message):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        example.main(["--text", str(path), *options])


def test_a_huge_file_is_refused(path):
    with path.open("wb") as file:
        file.truncate(example.MAX_BYTES + 1)
    with pytest.raises(example.TextError, match="larger than 64 MiB"):
        example.read_lines(path)


def test_no_held_out_line_is_trained_on():
    lines = [str(n % 100) for n in range(300)]
    parts = example.split_lines(lines, np.random.default_rng(0))
    assert list(map(len, parts)) == [90, 5, 5]
    assert set().union(*parts) == set(lines)


def test_unknown_characters_share_a_token():
    lines = example.encode(["ab", "zy\ufffd"], example.choose_alphabet(["bab\ufffd"]), 4)
    assert lines.tokens.tolist() == [[3, 2, 0, 0], [1, 1, 1, 0]]
    assert lines.lengths.tolist() == [3, 4]


def test_trigram_by_hand():
    """After "a" alone, P(a) = P(END) = (1 + 2/3) / 4, and each longer context halves the rest."""
    lines = example.encode(["a"], "\n\ufffda", 5)
    assert example.trigram_bits(lines, lines, 3) == pytest.approx(-math.log2(1 - 7 / 12 / 4))


def test_a_short_run_learns_what_a_trigram_cannot(path, capsys):
    """Each line ends with its first letter, which lies beyond a trigram's sight."""
    path.write_text(
        "\r\n".join(f"{c}{n:04}{c}" for c in "αβγδ" for n in range(10_000)), "utf-8-sig"
    )
    example.main(["--text", str(path), "--steps", "300", "--hidden-size", "32"])
    report = capsys.readouterr().out
    model, baseline = map(float, re.findall(r"(?:LSTM|trigram) +([\d.]+)", report))
    entropy = math.log2(40_000) / 7
    assert entropy - 0.01 < model < entropy + 0.1 < baseline
    assert re.search(r"Implementation: .*(cpu|cudnn)", report)
    assert len(re.findall(r"^  (.)\d{4}\1$", report, re.MULTILINE)) >= 7
