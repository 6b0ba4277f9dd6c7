"""Puts a wrong value in each argument of a valid call, and expects the library's own error."""

import inspect
import pathlib
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_rnn

# Right for no argument, so these must be refused.
NEVER_RIGHT = {"object": object(), "text": "wrong"}
# Right for some. Whether these pass is not judged, but any error must be ours.
SELDOM_RIGHT = {
    "None": None,
    "-1": -1,
    "nan": float("nan"),
    "empty list": [],
    "dict": {"w": 1.0},
    "odd shape": np.ones((7, 1, 7, 1, 7), np.float32),
    "complex": np.ones((2, 5), np.complex64),
}


class Call(NamedTuple):
    covers: Any  # the public function or class
    label: str
    function: Callable
    arguments: dict
    names: list  # of the arguments to spoil


def call(function, /, *args, **kwargs):
    """A valid call, in which every argument is to be spoiled, given or not."""
    parameters = inspect.signature(function).parameters
    arguments = dict(zip(parameters, args, strict=False)) | kwargs
    named = {name: p for name, p in parameters.items() if p.kind != p.VAR_KEYWORD}
    package = function.__module__.removeprefix("jax_rnn.").partition(".")[0]
    label = f"{package}.{function.__name__}" if package[0] != "_" else function.__name__
    return Call(function, label, function, arguments, list(named | arguments))


def faults(call, values):
    """Describes each way in which `call` mishandles one of `values`."""

    def run(**changes):  # Tracing is enough to meet every check, and compiles nothing.
        jax.eval_shape(lambda: [call.function(**(call.arguments | changes))].clear())

    run()
    for name in call.names:
        for kind, value in values.items():
            try:
                run(**{name: value})
            except Exception as error:
                if problem := _judge(error, name if kind in NEVER_RIGHT else ""):
                    yield f"{name}={kind}: {problem}: {error!r:.200}"
            else:
                if kind in NEVER_RIGHT and (name, kind) != ("rng_collection", "text"):
                    yield f"{name}={kind}: accepted"


def _judge(error, name):
    if name == "source" and isinstance(error, FileNotFoundError):  # Text is a path there.
        return None
    last = traceback.extract_tb(error.__traceback__)[-1]
    in_package = pathlib.Path(last.filename).is_relative_to(pathlib.Path(jax_rnn.__file__).parent)
    if not (in_package and last.line.startswith("raise")):
        return f"not our own error, at {pathlib.Path(last.filename).name}:{last.lineno}"
    if not isinstance(error, ValueError | TypeError):
        return "neither ValueError nor TypeError"
    # A Flax module's `initial_carry` is the `carry` of `rnn`, and is called that.
    return None if name.removeprefix("initial_") in str(error) else "the argument is not named"
