"""The routes by which Flax restores an NNX model from a pure dictionary."""

import pickle

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.nnx.statelib import restore_int_paths

import jax_rnn
import jax_rnn.nnx

QUICK = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), nnx.initializers.normal())


def stack(seed):
    spec = jax_rnn.ElmanSpec(2, 2, 11)  # "10" sorts before "2"
    options = {"learn_initial_carry": True, "rngs": nnx.Rngs(seed)}
    return nnx.Sequential(jax_rnn.nnx.Stack(spec, **QUICK, **options))


def numbered(seed):
    return nnx.Sequential(jax_rnn.nnx.Elman(2, 2, 2, **QUICK, rngs=nnx.Rngs(seed)))


def pure(model):
    return nnx.to_pure_dict(nnx.state(model))


def through_msgpack(model):
    return serialization.msgpack_restore(serialization.to_bytes(pure(model)))


def replaced(model, restored):
    state = nnx.state(model)
    nnx.replace_by_pure_dict(state, restored)
    return nnx.merge(nnx.graphdef(model), state)


def updated(model, restored):
    nnx.update(model, restore_int_paths(restored))
    return model


def merged(model, restored):
    return nnx.merge(nnx.graphdef(model), restore_int_paths(restored))


def test_a_stack_takes_every_route(tmp_path):
    saved = stack(0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", pure(saved))
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "model")
    for restored in (from_orbax, through_msgpack(saved)):
        for route in (replaced, updated, merged):
            got = route(stack(1), restored).layers[0].to_research()[1]
            chex.assert_trees_all_equal(got, saved.layers[0].to_research()[1])
    alone = pure(saved.layers[0])
    packed = serialization.msgpack_serialize(alone)
    chex.assert_trees_all_equal(serialization.msgpack_restore(packed), alone)


def test_a_numbered_checkpoint_restores_with_a_target_and_moves_to_a_stack():
    saved, fresh = numbered(0), numbered(1)
    restored = serialization.from_bytes(pure(fresh), serialization.to_bytes(pure(saved)))
    (old,) = replaced(fresh, restored).layers
    new = jax_rnn.nnx.Stack.from_params(*old.to_params(), **QUICK, rngs=nnx.Rngs(2))
    chex.assert_trees_all_equal(new.to_params()[1], saved.layers[0].to_params()[1])


def test_the_route_that_doubles_numbered_cells_ends_in_an_error():
    model = updated(numbered(1), through_msgpack(numbered(0)))
    with pytest.raises(ValueError, match=r"integer keys \[0, 1\].*restore_int_paths"):
        model(np.ones((1, 2, 2), np.float32))


def test_numbered_cells_restore_without_a_target_only_outside_a_list():
    saved, fresh = (jax_rnn.nnx.LSTMCell(3, 4, **QUICK, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    restored = serialization.msgpack_restore(serialization.msgpack_serialize(pure(saved)))
    chex.assert_trees_all_equal(pure(replaced(fresh, restored)), pure(saved))
    with pytest.raises(ValueError, match="not available in state"):
        replaced(numbered(1), through_msgpack(numbered(0)))


def deep(seed, layers=11, **options):
    return jax_rnn.nnx.GRU(2, 2, layers, **QUICK, **options, rngs=nnx.Rngs(seed))


@pytest.mark.parametrize("options", [{}, {"layers": 6, "bidirectional": True}])
def test_the_merge_that_would_swap_cells_is_refused(options):
    for model in (deep(0, **options), nnx.Sequential(deep(0, **options))):
        for restored in (pure(model), through_msgpack(model)):
            with pytest.raises(ValueError, match=r"restore_int_paths.*swap the cells"):
                merged(model, restored)
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        with pytest.raises(ValueError, match="swap the cells"):
            nnx.merge(graph, rest, restore_int_paths(nnx.to_pure_dict(params)))


def test_ten_cells_and_a_flat_vector_merge_with_integer_keys():
    for options in ({"layers": 10}, {"flat": True}):
        saved = deep(0, **options)
        got = merged(deep(1, **options), through_msgpack(saved))
        chex.assert_trees_all_equal(got.to_params()[1], saved.to_params()[1])


def test_more_than_ten_cells_store_only_their_weights_and_take_the_other_routes(tmp_path):
    saved, fresh = deep(0), deep(1)
    assert list(pure(saved)) == ["cells"]
    assert set(pure(saved)["cells"]) == set(map(str, range(11)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(saved))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "model", nnx.state(fresh))
    for got in (
        nnx.merge(nnx.graphdef(fresh), state),
        nnx.merge(nnx.graphdef(fresh), through_msgpack(saved)),
        replaced(fresh, through_msgpack(saved)),
        nnx.jit(lambda model: model)(saved),
        jax.jit(lambda model: model)(saved),
        pickle.loads(pickle.dumps(saved)),
    ):
        chex.assert_trees_all_equal(got.to_params()[1], saved.to_params()[1])
