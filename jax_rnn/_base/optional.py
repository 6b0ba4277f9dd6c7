"""Imports of the packages that only an extra installs."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there and something of its own is missing.
        raise ModuleNotFoundError(
            f"This needs `{module}`, which is not installed. Install jax_rnn with its `{extra}` "
            f'extra (jax_rnn[{extra}]): in a checkout, pip install ".[{extra}]".',
            name=error.name,
        ) from error
