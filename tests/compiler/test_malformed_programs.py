"""The interpreter's handler refuses a program that would leave its memory."""

import jax
import numpy as np
import pytest

from jax_rnn._backends.cpu import runtime

ABSENT = [-1, 0, 0]
X = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)


def negation():
    """Loads each step's input, negates it and stores it."""
    number, tile = runtime.operations(), [0, 0, 0]
    code = [
        [number["load"], 4, 0, 0, 0, *tile, *ABSENT * 3],
        [number["neg"], 4, 0, 0, -1, *tile, *tile, *ABSENT * 2],
        [number["store"], 4, 0, 0, 0, *ABSENT, *tile, *ABSENT * 2],
    ]
    words = {"slots": [[1, 4, 0]], "code": code, "sections": [0, 0, 3, 0, 0, 0], "tables": [0]}
    settings = {"sizes": np.int64([1, 2, 3]), "format": np.array(0, np.int64)}
    return {name: np.int32(own) for name, own in words.items()} | settings


def run(program, x=X):
    flat = {name: words.ravel() if words.ndim else words[()] for name, words in program.items()}
    call = jax.ffi.ffi_call("jax_rnn_cpu_program_infer", jax.ShapeDtypeStruct(X.shape, X.dtype))
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(call(x, **flat, reverse=False, time_major=False, descending=False))


def test_the_sound_program_runs():
    np.testing.assert_array_equal(run(negation()), -X)


@pytest.mark.parametrize(
    "part, where, word, complaint",
    [
        ("code", (1, 0), 999, "instruction 1 is malformed: its operation is unknown"),
        ("code", (1, 1), 5, "columns are outside their slot"),
        ("code", (1, 1), -1, "width is out of range"),
        ("code", (1, 8), 1, "names no slot"),
        ("code", (1, 9), -1, "columns are outside their slot"),
        ("code", (1, 11), 0, "an operand too many"),
        ("code", (0, 3), 1, "outside its array"),
        ("code", (2, 4), 1, "names no array"),
        ("slots", (0, 0), 2, "slot is of the wrong kind"),
        ("slots", (0, 0), 7, "no known kind"),
        ("slots", (0, 1), 2**30, "size is out of range"),
        ("sections", 2, 4, "do not cover the code"),
        ("format", (), 3, "format"),
        ("sizes", 2, 4, "wrong shape"),
        ("sizes", 1, 0, "three positive numbers"),
    ],
)
def test_a_wrong_word_is_refused(part, where, word, complaint):
    program = negation()
    program[part][where] = word
    with pytest.raises(Exception, match=complaint):
        run(program)


def test_a_cut_program_and_a_buffer_of_another_type_are_refused():
    with pytest.raises(Exception, match="ends within a record"):
        run(negation() | {"code": negation()["code"].ravel()[:-1]})
    with pytest.raises(Exception, match="wrong type"):
        run(negation(), X.astype(np.float16))


@pytest.mark.parametrize(
    "name, extra, offset, operands, complaint",
    [
        ("take", 3, 1, 2, "whole number of entries"),
        ("take", 1, 5, 2, "columns are outside their slot"),
        ("take", 1, 0, 2, "no entries"),
        ("add_at", 2, 3, 3, "columns are outside their slot"),
        ("lookup", 1, 0, 1, "names no array"),
        ("sum_by_index", 1, 1, 2, "all of its array"),
        ("arg_max", 2, 0, 1, "columns are outside their slot"),
        ("largest", 1, 2, 1, "more places than its parts have"),
        ("running_sum", 3, 0, 1, "whole number of parts"),
        ("int_fold_sum", 2, 0, 1, "columns are outside their slot"),
        ("int_div", 0, 0, 1, "names no slot"),
        ("product_of_parts", 4, 0, 2, "no parts"),
        ("int8_panels", 4, 0, 2, "names no array"),
    ],
)
def test_an_instruction_that_would_index_past_its_operands_is_refused(
    name, extra, offset, operands, complaint
):
    program, slots = negation(), [0, 0, 0] * (1 + operands) + ABSENT * (3 - operands)
    program["code"][1] = [runtime.operations()[name], 4, extra, offset, -1, *slots]
    with pytest.raises(Exception, match=complaint):
        run(program)


def test_operations_keep_the_numbers_that_exported_programs_hold():
    assert [runtime.operations()[name] for name in ("abs", "xor", "fused", "outer")] == [
        0,
        59,
        60,
        74,
    ]
