"""Products in bfloat16 and int8 for `reference`, in NumPy. It shares no code with the library."""

import ml_dtypes
import numpy as np
import reference

GRADIENT_TOLERANCE = 2**-6  # A few roundings to bfloat16, which an implementation may skip.


def extreme_factors():
    """Whole numbers that int8 holds as they are, and that would saturate a sum in 16 bits."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (6, 263))
    signs[0], signs[1] = 1, -1
    vectors = np.concatenate(
        [127 * signs, 64 * signs, 65 * signs, rng.integers(-127, 128, (9, 263))]
    )
    vectors[:, 0] = 127
    return np.float32(127 * np.concatenate([signs, -signs])), np.float32(vectors)


def rounded(vectors, dtype):
    """What a product in `dtype` sees of a factor, whose last axis it sums over."""
    vectors = np.asarray(vectors, np.float32)
    if dtype == "int8":
        largest = abs(vectors).max(-1, keepdims=True)
        largest = np.where(largest > 0, largest, 1)
        return np.rint(vectors * (127 / largest)) * np.float64(largest) / 127
    return vectors.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype).astype(np.float64)


def run_reference(case, dtype, follow=None):
    """One flipped rounding spreads through a sequence. So to hold one layer tightly, `follow` its
    outputs: each step then starts from the `h` that the implementation had."""
    arguments = case.spec, case.params, case.inputs, case.carry
    return reference.rnn(
        *arguments, **case.steps, rounding=lambda a: rounded(a, dtype), follow=follow
    )
