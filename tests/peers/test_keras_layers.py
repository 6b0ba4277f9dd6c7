"""Keras fixes its backend when it is imported, so each backend has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None"


def python(backend, *arguments):
    environment = {**os.environ, "KERAS_BACKEND": backend}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )


def test_on_the_jax_backend():
    program = f"{WITHOUT_TENSORFLOW}; import pytest; sys.exit(pytest.main())"
    done = python("jax", "-c", program, "-q", Path(__file__).with_name("keras_on_jax.py"))
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_default_backend_that_is_not_installed_is_named():
    program = f"{WITHOUT_TENSORFLOW}; import jax_rnn.keras"
    error = python("tensorflow", "-c", program).stderr
    assert "its tensorflow backend, which is not installed" in error and "KERAS_BACKEND" in error
