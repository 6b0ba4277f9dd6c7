"""Compiled kernels are kept on disk, and a damaged cache only costs time."""

from unittest import mock

import pytest

from jax_rnn._backends.cuda.cache import cached
from jax_rnn._backends.cuda.nvrtc import Binary

BINARY = Binary(b"\0an image", 12)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_RNN_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compilations(*keys):
    compile_kernel = mock.Mock(return_value=BINARY)
    assert all(cached(key, compile_kernel) == BINARY for key in keys)
    return compile_kernel.call_count


def test_each_key_is_compiled_once(folder):
    assert compilations(("a", "sm_90"), ("a", "sm_80"), ("a", "sm_90")) == 2
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_a_damaged_file_is_made_again(folder, damage):
    compilations("a")
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert compilations("a", "a") == 1


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("a file")
    assert compilations("a", "a") == 2
