"""What `unroll` does about randomness, missing inputs, padding and compiling."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import assert_close

import jax_rnn

KEY = jax.random.key(0)


@pytest.mark.parametrize("options", [{}, {"reverse": True, "checkpoint_every": 2}], ids=str)
def test_the_key_is_folded_with_the_time_index(options):
    def cell(h, x, key):
        return h, h + x * jax.random.normal(key, x.shape)

    x, mask = np.ones((2, 5, 3), np.float32), np.bool_([[1, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    outputs = jax_rnn.unroll(cell, 0 * x[:, 0], x, key=KEY, mask=mask, **options)[1]
    draws = [jax.random.normal(jax.random.fold_in(KEY, time), (2, 3)) for time in range(5)]
    assert_close(outputs, np.stack(draws, 1) * mask[..., None])


@pytest.mark.parametrize("options", [{}, {"time_major": True, "checkpoint_every": 3}], ids=str)
def test_length_stands_in_for_inputs(options):
    def double(h, x):
        assert x is None
        return 2 * h, h

    start = np.float32([1, 3])
    final, outputs = jax_rnn.unroll(double, start, None, length=4, seq_lengths=[4, 2], **options)
    outputs = outputs.T if options else outputs
    assert (final.tolist(), outputs.tolist()) == ([16, 12], [[1, 2, 4, 8], [3, 6, 0, 0]])
    with pytest.raises(ValueError, match="length"):
        jax_rnn.unroll(double, start, None)
    with pytest.raises(ValueError, match=r"length.*4.*3 steps"):
        jax_rnn.unroll(double, start, np.ones((2, 3)), length=4)


@pytest.mark.parametrize("padding_value", [1, {"above": 0, "below": 1}], ids=["one", "each"])
def test_padding_value_keeps_a_division_finite(padding_value):
    def loss(weight):
        def cell(total, x):
            return total + weight * x["above"] / x["below"], None

        x = {"above": np.float32([[6, 8, np.nan]]), "below": np.float32([[2, 4, 0]])}
        options = {"seq_lengths": [2], "padding_value": padding_value}
        return jax_rnn.unroll(cell, np.float32([0]), x, **options)[0].sum()

    assert jax.jit(jax.value_and_grad(loss))(2.0) == (10, 5)


def test_typed_keys_and_none_leaves_outlive_a_reset():
    def cell(carry, x):
        pair = jax.vmap(jax.random.split)(carry["keys"])
        carry = {"keys": pair[:, 0], "bits": carry["bits"] + 1}
        return carry, (jax.vmap(jax.random.normal)(pair[:, 1]), carry["bits"])

    def run(**options):
        start = {"keys": jax.random.split(KEY, 4), "bits": np.full(4, 7, np.uint32)}
        return jax_rnn.unroll(cell, start, None, length=3, resets=np.ones((4, 3)), **options)[1]

    noise, bits = run()
    assert len(np.unique(noise)) == 12 and bits[0].tolist() == [1, 1, 1]
    noise, bits = run(reset_carry={"keys": KEY, "bits": None})
    assert len(np.unique(noise)) == 1 and bits[0].tolist() == [8, 9, 10]


@contextlib.contextmanager
def compilations():
    events = []

    def note(event, seconds, **_):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    events = []  # Older JAX cannot remove a listener.


def test_an_eager_call_compiles_once_and_sees_changed_weights():
    model = {"weight": np.float32([[2]]), "offset": 0.0}
    start, x = np.float32([[1]]), np.ones((1, 3, 1), np.float32)

    def cell(h, x):
        return jax.nn.relu(h @ model["weight"] + x + model["offset"]), None

    with compilations() as first:
        assert jax_rnn.unroll(cell, start, x)[0].item() == 15
    model["weight"] = np.float32([[3]])
    with compilations() as later:
        assert jax_rnn.unroll(cell, start, x)[0].item() == 40
        assert jax_rnn.unroll(lambda h, x: cell(h, x), start, x)[0].item() == 40
    assert first and not later
    model["offset"] = 1.0
    assert jax_rnn.unroll(cell, start, x)[0].item() == 53


@pytest.mark.parametrize(
    "cell, error, message",
    [
        (lambda c, x: c, TypeError, r"cell.*\(carry, y\)"),
        (lambda c, x: ({"h": x[:, :1]}, x), ValueError, r"cell.*carry\['h'\].*\(2, 1\)"),
        (lambda c, x: (c, {"loss": x.sum()}), ValueError, r"y\['loss'\].*cell.*batch"),
    ],
)
def test_a_broken_protocol_is_named(cell, error, message):
    with pytest.raises(error, match=message):
        jax_rnn.unroll(cell, {"h": jnp.zeros((2, 3))}, jnp.ones((2, 4, 3)))
