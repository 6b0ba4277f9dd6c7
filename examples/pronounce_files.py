"""The files of pronounce.py: the saved model and the picture of its alignments."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from pronounce_data import Symbols, UserError
from pronounce_model import Model, Params, build, init

FORMAT_VERSION = 1


class Trained(NamedTuple):
    """All that is needed to pronounce a word."""

    model: Model
    params: Params
    symbols: Symbols


def check_writable(path: Path) -> None:
    """Makes the folder of `path`, so that a wrong one shows before training and not after."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Pass another --model.") from None
    if path.is_dir():
        raise UserError(f"{path} is a folder. Pass another --model.")


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)


def _name(path: Any) -> str:
    return "params/" + jax.tree_util.keystr(path, simple=True, separator="/")


def save(path: Path, trained: Trained) -> None:
    """Writes plain arrays, without pickles."""
    arrays: dict[str, Any] = {_name(at): a for at, a in jax.tree.leaves_with_path(trained.params)}
    arrays.update(trained.symbols._asdict(), units=trained.model.encoder.hidden_size)
    with _replacing(path) as file:
        np.savez(file, version=FORMAT_VERSION, **arrays)


def load(path: Path) -> Trained:
    """Reads what `save` wrote."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            if file["version"] != FORMAT_VERSION:
                raise ValueError(f"its format is version {file['version']}")
            model = build(int(file["units"]))
            symbols = Symbols(*(tuple(map(str, file[name])) for name in Symbols._fields))

            def read(at: Any, like: Any) -> jax.Array:
                array = file[_name(at)]
                if (array.shape, array.dtype) != (like.shape, like.dtype):
                    raise ValueError(f"{_name(at)} is {array.dtype} of shape {array.shape}")
                return jax.device_put(array)

            shapes = init.eval_shape(jax.random.key(0), model, symbols)
            return Trained(model, jax.tree.map_with_path(read, shapes), symbols)
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a model from this example ({error}). Pass another --model, or remove "
            "it to train again."
        ) from None


def draw_alignments(
    path: Path, words: Sequence[str], rows: Sequence[Sequence[str]], alignments: np.ndarray
) -> None:
    """Draws, for each word, how much each of its phonemes `rows` attended to each letter."""
    widths = [len(word) for word in words]
    figure = Figure(figsize=(2 + 0.33 * sum(widths), 4.5), layout="constrained")
    panels = figure.subplots(1, len(words), width_ratios=widths, squeeze=False)[0]
    for panel, word, phonemes, weights in zip(panels, words, rows, alignments, strict=True):
        shown = weights[: max(len(phonemes), 1), : len(word)]
        image = panel.imshow(shown, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        panel.set_xticks(range(len(word)), list(word))
        panel.set_yticks(range(len(phonemes)), phonemes)
        panel.xaxis.tick_top()
    figure.colorbar(image, ax=panels, label="attention", shrink=0.7)
    figure.suptitle("The letters that the decoder attends to for each phoneme of held-out words")
    with _replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
