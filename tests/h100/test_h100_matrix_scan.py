"""What the default `matrix_scan` launches and holds on an H100."""

import re

import jax
import numpy as np
from h100.compiler import compile_for_h100

import jax_rnn

STEPS, CHUNK, WIDTH = 2048, 64, 64
MOST_LAUNCHES_A_CHUNK = 80


def test_launches_and_stored_states_grow_with_the_chunks():
    vectors = jax.ShapeDtypeStruct((4, STEPS, 4, WIDTH), np.float32)
    numbers = jax.ShapeDtypeStruct(vectors.shape[:3], np.float32)
    arrays = dict.fromkeys(("query", "key", "value"), vectors)
    arrays |= {"log_decay": numbers, "beta": numbers}

    def loss(arrays, resets):
        return (jax_rnn.matrix_scan(**arrays, resets=resets)[1] ** 2).sum()

    program = compile_for_h100(jax.grad(loss), arrays, np.zeros((4, STEPS), bool))
    trips = list(map(int, re.findall(r'known_trip_count":{"n":"(\d+)"', program.hlo)))
    # Three loops over spans of four chunks: the outputs, the states again, and the gradient.
    assert trips == [STEPS // CHUNK // 4] * len(program.loops) and len(trips) == 3
    launches = len(program.outside) + trips[0] * sum(map(len, program.loops))
    print(launches, [len(loop) for loop in program.loops])
    assert launches <= MOST_LAUNCHES_A_CHUNK * STEPS // CHUNK and not program.kernel_calls
    stacks = re.findall(rf"f32\[(\d+),4,4,{WIDTH},{WIDTH}\]", program.hlo)
    assert max(map(int, stacks)) <= STEPS // CHUNK
