"""examples/pronounce.py, on a dictionary small enough to learn in seconds."""

import contextlib
import io
import itertools
import re
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import pronounce
import pronounce_data as data
import pronounce_files as files

SOUNDS = {"a": ["AE1"], "b": ["B"], "e": ["EH0"], "x": ["K", "S"], "'": []}
ENTRIES = {
    "".join(word): [[phoneme for letter in word for phoneme in SOUNDS[letter]]]
    for length in (2, 3, 4)
    for word in itertools.product(SOUNDS, repeat=length)
    if word.count("x") < 3
}


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pronounce.main([str(argument) for argument in arguments])
    return output.getvalue()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The path of a model, and what its training printed."""
    path = tmp_path_factory.mktemp("pronounce") / "new folder" / "model.npz"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pronounce.cmudict, "dict", lambda: ENTRIES)
        return path, run("--quick", "--units", 12, "--epochs", 100, "--model", path, "abex")


def test_it_learns_reports_and_saves(trained):
    path, output = trained
    assert float(re.search(r"^word error rate: ([\d.]+)%$", output, re.MULTILINE)[1]) < 20
    assert output.endswith("abex  AE B EH K S\n")
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.npz", "model.png"]


def test_it_learns_in_bfloat16_and_pronounces_in_int8(tmp_path, monkeypatch):
    monkeypatch.setattr(pronounce.cmudict, "dict", lambda: ENTRIES)
    options = ["--quick", "--units=12", "--epochs=100", "--products=bfloat16", "--pack=int8"]
    output = run(*options, "--model", tmp_path / "model.npz", "abex")
    assert "products in bfloat16" in output and output.endswith("abex  AE B EH K S\n")
    assert float(re.search(r"packed in int8: ([\d.]+)%", output)[1]) < 20


def test_words_are_pronounced_without_training_again(trained, monkeypatch):
    monkeypatch.delattr(pronounce, "train")
    output = run("--model", trained[0], "ÁBE", "xa\u2019b be")
    assert output == "abe  AE B EH\nxa'b  K S AE B\nbe  B EH\n"


@pytest.mark.parametrize(
    "word, message", [("", "1 to 32 letters"), ("a" * 33, "1 to 32 letters"), ("a猫", "holds '猫'")]
)
def test_a_wrong_word_is_named(trained, word, message):
    with pytest.raises(SystemExit, match=message):
        run("--model", trained[0], word)


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_damaged_model_is_named_and_left_alone(trained, tmp_path, kept):
    path, damaged = tmp_path / "model.npz", trained[0].read_bytes()[:kept]
    path.write_bytes(damaged)
    with pytest.raises(SystemExit, match="is not a model from this example"):
        run("--model", path, "abe")
    assert path.read_bytes() == damaged


def test_a_failed_save_keeps_the_old_model(trained, tmp_path, monkeypatch):
    def full_disk(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.npz"
    path.write_bytes(b"old")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(data.UserError, match="No space left"):
        files.save(path, files.load(trained[0]))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_the_real_dictionary_is_split_and_scored_by_the_rules():
    dictionary = data.without_stress(pronounce.cmudict.dict())
    training, held_out = data.split(dictionary, None)
    assert set(held_out) == {word for word in dictionary if zlib.crc32(word.encode()) % 10 == 0}
    assert set(training) == set(dictionary) - set(held_out)
    assert len(data.symbols_of(dictionary).phonemes) == 39 + 1
    assert max(len(each) for listed in dictionary.values() for each in listed) < data.MAX_LENGTH
    guesses = {"read": ("R", "IY", "D"), "lead": ("L", "EH", "D"), "cat": ("K", "AE"), "a": ("EY",)}
    assert pronounce.word_error_rate(guesses, dictionary) == 25


def test_an_epoch_holds_each_row_once_in_a_batch_wide_enough():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, data.MAX_LENGTH + 1, 1000)
    plan = data.plan_epoch(lengths, 64, rng)
    assert sorted(row for rows, _ in plan for row in rows if row >= 0) == list(range(1000))
    assert all(lengths[rows[rows >= 0]].max() <= width for rows, width in plan)
