"""Warnings that point at the user's line, however deep in the library they arise."""

import inspect
import itertools
import traceback
import warnings


def warn(message: str) -> None:
    """Python shows a warning once for each line, so a line of ours would hide all but the first."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    inside = itertools.takewhile(lambda package: package == "jax_rnn", packages)
    warnings.warn(message, stacklevel=1 + len(list(inside)))
