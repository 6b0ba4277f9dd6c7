"""Checks that Keras 3 is there, and that it runs on JAX."""

from jax_rnn._base.optional import require

_CHOOSE_JAX = (
    'Set the environment variable KERAS_BACKEND to "jax" before Keras is first imported, or '
    '"backend" in ~/.keras/keras.json.'
)


def require_keras() -> None:
    """Raises unless Keras 3 can be imported."""
    try:
        keras = require("keras", "keras")
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in ("tensorflow", "torch"):
            raise
        raise ModuleNotFoundError(
            f"Keras is set to its {package} backend, which is not installed, and jax_rnn.keras "
            f"needs the JAX backend. {_CHOOSE_JAX}",
            name=error.name,
        ) from error
    if keras.__version__.startswith("2."):
        raise ImportError(
            f"jax_rnn.keras needs Keras 3, but Keras {keras.__version__} is installed. "
            "jax_rnn.convert.from_keras reads the models of Keras 2."
        )


def check_backend(layer: str) -> None:
    """Raises unless Keras runs on JAX."""
    if (backend := require("keras", "keras").config.backend()) != "jax":
        raise RuntimeError(
            f"jax_rnn.keras.{layer} needs Keras's JAX backend, but the backend is {backend!r}. "
            f"{_CHOOSE_JAX} On another backend, keras.layers.{layer} takes the same weights."
        )
