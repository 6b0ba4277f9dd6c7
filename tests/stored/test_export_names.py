"""Exported programs name the library's types, so no name in `export_names.txt` may ever go."""

import importlib
from pathlib import Path

from jax._src.export._export import deserialization_registry


def test_the_registered_names_are_the_listed_ones():
    for module in ("attention", "block", "cells", "decoding", "research"):
        importlib.import_module(f"jax_rnn.{module}")
    listed = set(Path(__file__).with_name("export_names.txt").read_text().split())
    registered = {name for name in deserialization_registry if name.startswith("jax_rnn.")}
    assert registered - {"jax_rnn.IndRNNSpec"} == listed  # The manual's example registers that.
