"""The cases that are one function each, with no implementation to choose."""

import functools

import jax
import jax.numpy as jnp
import optax
from golden.case import assert_close

import jax_rnn
from jax_rnn import attention, block, decoding, optim


def block_lstm(case):
    options = {name: case.options[name] for name in ("forget_bias", "cell_clip", "use_peephole")}
    if case.path.stem.endswith("op_defaults"):
        options = {}
    function = block.lstm_block_cell
    if "seq_len_max" in case.options:
        function = functools.partial(block.block_lstm, case.options["seq_len_max"])
    case.check(lambda v: function(**v, **options)._asdict())


def gru_block_cell(case):
    case.check(lambda v: block.gru_block_cell(**v)._asdict())


def monotonic_attention(case):
    case.check(
        lambda v: {
            "attention": attention.monotonic_alignments(v["p_choose"], v["previous_attention"])
        }
    )


def safe_cumprod(case):
    case.check(
        lambda v: {
            "axis0": attention.safe_cumprod(v["x"], 0),
            "axis1": attention.safe_cumprod(v["x"], 1),
            "axis1_exclusive": attention.safe_cumprod(v["x"], 1, exclusive=True),
            "axis1_reverse": attention.safe_cumprod(v["x"], 1, reverse=True),
        }
    )


def hardmax(case):
    case.check(lambda v: {"y": attention.hardmax(v["logits"])})


def gather_tree(case):
    case.check(lambda v: {"ids": decoding.gather_tree(**v, end_token=case.options["end_token"])})


def sequence_loss(case):
    options, axes = case.options, ("timesteps", "batch")
    # TensorFlow ignores `sum_over_*` when either axis is averaged.
    averaged = any(options[f"average_across_{axis}"] for axis in axes)
    flag, divide_by = ("average_across", "weights") if averaged else ("sum_over", "count")
    flags = {f"average_across_{axis}": options[f"{flag}_{axis}"] for axis in axes}
    case.check(lambda v: {"loss": decoding.sequence_loss(**v, **flags, divide_by=divide_by)})


def optimizers(case):
    """TensorFlow's optimizers as optax recipes, on the parameters taken as a flat vector."""
    rate, large = case.options["learning_rate"], case.options["large_epsilon"]

    def rmsprop(eps):
        return optax.rmsprop(rate, decay=0.9, eps=eps, initial_scale=1.0, eps_in_sqrt=True)

    def adam(eps):  # TensorFlow adds epsilon before it corrects the second moment's bias.
        corrected = optax.inject_hyperparams(optax.adam)
        return corrected(rate, eps=lambda count: eps / jnp.sqrt(1 - 0.999 ** (count + 1)))

    recipes = {
        "sgd": optax.sgd(rate),
        "momentum": optax.sgd(rate, momentum=case.options["momentum"]),
        "adagrad": optax.adagrad(rate, initial_accumulator_value=0.1, eps=0.0),
        "rmsprop": rmsprop(1e-10),
        "rmsprop_large_epsilon": rmsprop(large),
        "adam": adam(1e-8),
        "adam_large_epsilon": adam(large),
    }

    def path(recipe, params, grads):
        optimizer = optim.as_tree(recipe, jax_rnn.ElmanSpec(len(params) - 1, 1, bias=False))

        def update(carry, gradient):
            updates, state = optimizer.update(gradient, carry[1], carry[0])
            return (carry[0] + updates, state), carry[0] + updates

        return jax.lax.scan(update, (params, optimizer.init(params)), grads)[1]

    paths = jax.jit(lambda v: {name: path(recipe, **v) for name, recipe in recipes.items()})
    assert_close(paths(case.inputs), case.outputs, 5e-7)
