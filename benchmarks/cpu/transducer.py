"""The gradient of `transducer_loss`, in time and memory, beside the same loss in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import timing
from jax_rnn import decoding

SIZES = ((8, 200, 40, 32), (4, 200, 40, 512), (1, 500, 100, 1024))  # rows, frames, labels, classes


def plain_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """One row, as it is written by hand: a log-softmax, and a scan over labels for each frame."""
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
    of_label = jnp.take_along_axis(log_probs[:, :-1], labels[None, :, None], -1)[..., 0]

    def emit(left: jax.Array, ways: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        node = jnp.logaddexp(ways[0], left + ways[1])
        return node, node

    def read(arrived: jax.Array, frame: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        _, nodes = lax.scan(emit, arrived[0], (arrived[1:], frame[1]))
        return jnp.concatenate([arrived[:1], nodes]) + frame[0], None

    start = jnp.full(logits.shape[1], -1e30).at[0].set(0)
    return -lax.scan(read, start, (log_probs[..., 0], of_label))[0][-1]


def measure(size: tuple[int, int, int, int], dtype: str) -> list[float]:
    """Both contestants' milliseconds, then their temporary memory in copies of the logits."""
    rows, frames, width, classes = size
    rng = np.random.default_rng(0)
    logits = jnp.asarray(rng.standard_normal((rows, frames, width + 1, classes), np.float32), dtype)
    labels = jnp.asarray(rng.integers(1, classes, (rows, width)))
    runs, copies = {}, []
    for name, loss in {"plain": jax.vmap(plain_loss), "ours": decoding.transducer_loss}.items():
        both = jax.value_and_grad(lambda *arrays, loss=loss: loss(*arrays).sum())
        memory = jax.jit(both).lower(logits, labels).compile().memory_analysis()
        assert memory is not None
        runs[name] = timing.jitted(both, logits, labels)
        copies.append(memory.temp_size_in_bytes / logits.nbytes)
    for got, want in zip(runs["ours"](), runs["plain"](), strict=True):
        np.testing.assert_allclose(np.float32(got), np.float32(want), rtol=1e-2, atol=1e-2)
    return [*timing.race(runs, rounds=2).values(), *copies]


def main() -> None:
    print(timing.processor())
    title = "Loss and gradient. Memory is what lies beside the logits and their gradient:"
    columns = "Plain, ms", "jax_rnn, ms", "Plain, copies", "jax_rnn, copies"
    timing.print_header(title, "Rows, frames, labels, classes", "Type", *columns)
    for size in SIZES:
        for dtype in ("float32", "bfloat16"):
            timing.print_row([str(size)[1:-1], dtype, *measure(size, dtype)])


if __name__ == "__main__":
    main()
