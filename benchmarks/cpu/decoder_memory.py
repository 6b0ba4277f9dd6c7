"""The working memory of a teacher-forced gradient at Tacotron 2's size, by checkpoint interval.

    python -m benchmarks.cpu.decoder_memory

Each figure is the compiled program's own account of its temporary buffers, so nothing is run.
"""

import functools

import jax
import jax.numpy as jnp

import jax_rnn
from jax_rnn import attention, decoding

ROWS, FRAMES, POSITIONS = 32, 800, 200
MELS, PRENET, ENCODED, UNITS = 80, 256, 512, 1024
WRAPPER = attention.AttentionWrapper(
    attention.LocationSensitive(UNITS, ENCODED, 128), output_attention=False
)
LOWER, UPPER = jax_rnn.LSTMSpec(PRENET + ENCODED, UNITS), jax_rnn.LSTMSpec(UNITS + ENCODED, UNITS)


def init(key: jax.Array) -> dict:
    return {
        "prenet": jnp.zeros((MELS, PRENET)),
        "attention": attention.init(key, WRAPPER),
        "lower": jax_rnn.init(key, LOWER),
        "upper": jax_rnn.init(key, UPPER),
        "readout": jnp.zeros((UNITS + ENCODED, MELS)),
    }


def loss(
    params: dict,
    encoded: jax.Array,
    frames: jax.Array,
    lengths: jax.Array,
    checkpoint_every: int | None,
) -> jax.Array:
    memory = attention.prepare(WRAPPER, params["attention"], encoded)
    lower = functools.partial(jax_rnn.step, LOWER, params["lower"])
    attending = attention.wrap(WRAPPER, params["attention"], memory, lower)

    def step(state: tuple, frame: jax.Array, key: jax.Array) -> tuple[tuple, jax.Array]:
        x = jax.nn.relu(frame @ params["prenet"])
        below, query = attending(state[0], 2 * x * jax.random.bernoulli(key, shape=x.shape))
        joined = jnp.concatenate([query, below.attention], -1)
        above, y = jax_rnn.step(UPPER, params["upper"], state[1], joined)
        return (below, above), jnp.concatenate([y, below.attention], -1) @ params["readout"]

    first = attention.zero_state(WRAPPER, memory, jax_rnn.zero_carry(LOWER, ROWS))
    result = decoding.teacher_force(
        step,
        (first, jax_rnn.zero_carry(UPPER, ROWS)),
        frames,
        seq_lengths=lengths,
        key=jax.random.key(0),
        checkpoint_every=checkpoint_every,
    )
    return jnp.mean((result.outputs[:, :-1] - frames[:, 1:]) ** 2)


def main() -> None:
    arguments = (
        jax.eval_shape(init, jax.random.key(0)),
        jax.ShapeDtypeStruct((ROWS, POSITIONS, ENCODED), jnp.float32),
        jax.ShapeDtypeStruct((ROWS, FRAMES, MELS), jnp.float32),
        jax.ShapeDtypeStruct((ROWS,), jnp.int32),
    )
    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=4)
    for interval in (None, 100, 25, 10):
        analysis = gradient.lower(*arguments, interval).compile().memory_analysis()
        assert analysis is not None
        print(f"checkpoint_every={interval}: {analysis.temp_size_in_bytes / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
