"""The shapes that are timed, and seeded data for them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_rnn

_SPECS: dict[str, Any] = {
    "LSTM": jax_rnn.LSTMSpec,
    "GRU": jax_rnn.GRUSpec,
    "Elman": jax_rnn.ElmanSpec,
}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    cell: str
    batch: int
    steps: int
    input_size: int
    hidden_size: int
    layers: int = 1
    bidirectional: bool = False

    def __str__(self) -> str:
        sizes = (self.batch, self.steps, self.input_size, self.hidden_size, self.layers)
        return f"{'Bi' * self.bidirectional}{self.cell} {', '.join(map(str, sizes))}"

    @property
    def spec(self) -> jax_rnn.LSTMSpec | jax_rnn.GRUSpec | jax_rnn.ElmanSpec:
        sizes = (self.input_size, self.hidden_size, self.layers)
        return _SPECS[self.cell](*sizes, bidirectional=self.bidirectional)

    @property
    def operations(self) -> int:
        """Floating-point operations in the forward pass's matrix products."""
        weights = jax_rnn.params_size(dataclasses.replace(self.spec, bias=False))
        return 2 * self.batch * self.steps * weights

    def params(self, seed: int = 0) -> Any:
        bound, size = self.hidden_size**-0.5, jax_rnn.params_size(self.spec)
        flat = np.random.default_rng(seed).uniform(-bound, bound, size).astype(np.float32)
        return jax_rnn.from_flat(self.spec, jnp.asarray(flat))

    def inputs(self) -> np.ndarray:
        shape = (self.batch, self.steps, self.input_size)
        return np.random.default_rng(1).standard_normal(shape, np.float32)


STANDARD = (
    Case("stream", "LSTM", 1, 200, 64, 128),
    Case("forecast", "LSTM", 64, 100, 16, 64, 2),
    Case("policy", "GRU", 128, 64, 128, 128),
    Case("speech", "LSTM", 16, 200, 80, 256, 2, bidirectional=True),
    Case("language", "LSTM", 20, 35, 650, 650, 2),
)
# From 8 to 1,024 units and batch 1 to 256, mostly off the kernel's tile sizes.
FURTHER = (
    Case("control", "GRU", 1, 500, 3, 8),
    Case("sensors", "LSTM", 256, 48, 7, 20),
    Case("reservoir", "Elman", 5, 300, 10, 333),
    Case("tagger", "LSTM", 32, 41, 100, 75, 1, bidirectional=True),
    Case("denoiser", "GRU", 1, 120, 161, 384, 2),
    Case("handwriting", "GRU", 13, 97, 29, 150, 3, bidirectional=True),
    Case("characters", "Elman", 100, 80, 65, 200, 2),
    Case("translation", "GRU", 256, 12, 300, 500),
    Case("transducer", "LSTM", 3, 40, 240, 1024),
    Case("world", "LSTM", 48, 25, 512, 1024),
)
CASES = {case.name: case for case in STANDARD + FURTHER}
