"""The CMU dictionary as tokens and batches, for pronounce.py."""

import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

END = 0  # The token that stands before a pronunciation, ends it and pads it.
MAX_LENGTH = 32  # The most letters in a word, and the most phonemes with their END.
WIDTHS = (7, 9, 12, MAX_LENGTH)  # Each training batch is padded to one of these.

Phonemes = tuple[str, ...]
Dictionary = dict[str, list[Phonemes]]


class UserError(Exception):
    """Something that the user can put right. The message says what, and how."""


class Symbols(NamedTuple):
    """What each token stands for."""

    letters: tuple[str, ...]
    phonemes: tuple[str, ...]


class Padded(NamedTuple):
    """Sequences as tokens `[rows, width]`, and their lengths."""

    tokens: Any
    lengths: Any

    def take(self, rows: np.ndarray, width: int) -> "Padded":
        """The given rows, cut to `width`. Row -1 is an empty sequence, to fill a batch with."""
        return Padded(self.tokens[rows, :width], np.where(rows < 0, 0, self.lengths[rows]))


def without_stress(entries: dict[str, list[list[str]]]) -> Dictionary:
    """Drops the stress marks, and the pronunciations that differed in nothing else."""
    return {
        word: sorted({tuple(phoneme.rstrip("012") for phoneme in each) for each in listed})
        for word, listed in entries.items()
    }


def split(dictionary: Dictionary, max_words: int | None) -> tuple[Dictionary, Dictionary]:
    """The words to train on, and those held out: the ones whose CRC-32 is a multiple of 10."""
    checksums = {word: zlib.crc32(word.encode()) for word in dictionary}
    words = sorted(dictionary, key=checksums.__getitem__)[:max_words]
    return (
        {word: dictionary[word] for word in words if checksums[word] % 10 != 0},
        {word: dictionary[word] for word in words if checksums[word] % 10 == 0},
    )


def symbols_of(dictionary: Dictionary) -> Symbols:
    """Every letter and phoneme in the dictionary."""
    phonemes = {phoneme for listed in dictionary.values() for each in listed for phoneme in each}
    return Symbols(tuple(sorted(set("".join(dictionary)))), ("end", *sorted(phonemes)))


def as_spelling(word: str, symbols: Symbols) -> str:
    """Spells a word as the dictionary does: in lower case, without accents."""
    plain = unicodedata.normalize("NFKD", word.strip().casefold().replace("\u2019", "'"))
    spelling = "".join(char for char in plain if not unicodedata.combining(char))
    if not 1 <= len(spelling) <= MAX_LENGTH:
        raise UserError(f"a word needs 1 to {MAX_LENGTH} letters, but one has {len(spelling)}.")
    if unknown := sorted(set(spelling) - set(symbols.letters)):
        raise UserError(
            f"{word!r} holds {''.join(unknown)!r}, but the model reads only the characters "
            f"{''.join(symbols.letters)}."
        )
    return spelling


def _pad(sequences: Sequence[Sequence[str]], symbols: Sequence[str], extra: int) -> Padded:
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    tokens = np.full((len(sequences), MAX_LENGTH), END, np.int32)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = [ids[symbol] for symbol in sequence]
    return Padded(tokens, np.array([len(sequence) + extra for sequence in sequences], np.int32))


def encode_words(words: Sequence[str], symbols: Symbols) -> Padded:
    """Turns spellings into tokens."""
    return _pad(words, symbols.letters, extra=0)


def encode_pairs(dictionary: Dictionary, symbols: Symbols) -> tuple[Padded, Padded]:
    """A row for each pronunciation: the word's letters, and the phonemes with their END."""
    words = [word for word, listed in dictionary.items() for _ in listed]
    pronunciations = [each for listed in dictionary.values() for each in listed]
    return encode_words(words, symbols), _pad(pronunciations, symbols.phonemes, extra=1)


def in_batches(rows: np.ndarray, size: int) -> np.ndarray:
    """Cuts row numbers into `[batches, size]`, and fills the last batch with -1."""
    return np.pad(rows, (0, -len(rows) % size), constant_values=-1).reshape(-1, size)


def plan_epoch(
    lengths: np.ndarray, batch_size: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, int]]:
    """Shuffled batches of rows of similar length, each with the width that holds them."""
    buckets = np.searchsorted(WIDTHS, lengths)
    rows = rng.permutation(len(lengths))
    rows = rows[np.argsort(buckets[rows], kind="stable")]
    batches = rng.permutation(in_batches(rows, batch_size))
    return [(batch, WIDTHS[buckets[batch[batch >= 0]].max()]) for batch in batches]
