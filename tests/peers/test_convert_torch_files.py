"""Sound checkpoints that PyTorch's `weights_only` loader does not take."""

import collections
import json
import os
import pathlib
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from convert_checks import assert_same
from torch import nn

from jax_rnn.convert import from_torch, load_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class AttributeDict(dict):
    """Lightning keeps hyperparameters in such a class."""


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_other_objects_are_skipped_and_never_made(protocol, zipped, tmp_path):
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 4, bidirectional=True), "norm": nn.BatchNorm1d(8)})
    checkpoint = {
        "state_dict": model.state_dict(),
        "hyper_parameters": AttributeDict(root=pathlib.Path("data"), head=nn.Linear(8, 2)),
        "callbacks": {AttributeDict: collections.defaultdict(list, best=[torch.ones(())])},
        "scores": {np.int64(1): np.float32(0.5), torch.float32: np.arange(3)},
        "others": [MakesFolder(tmp_path / "made"), {1, 2}, b"text", collections.deque([1])],
    }
    path = tmp_path / "last.ckpt"
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(from_torch(path), from_torch(model))
    assert list(load_all(path)) == ["state_dict.rnn"]
    assert not (tmp_path / "made").exists()

    whole = path.read_bytes()
    for size in (len(whole) // 4, len(whole) - 9):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"last\.ckpt.*truncated"):
            from_torch(path)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_views_parameters_and_types_under_protocol_4(dtype, tmp_path):
    shared = torch.randn(10, 12).to(dtype)  # cuDNN keeps all of a module's weights in one buffer.
    state = {"weight_ih": shared[1:4].T, "weight_hh": nn.Parameter(shared[4:8].T)}
    state |= {"bias_ih": shared[8], "bias_hh": shared[9]}
    state["bias_hh"].note = "an attribute changes how a tensor is pickled"
    torch.save(state, tmp_path / "model.pt", pickle_protocol=4)
    assert_same(from_torch(tmp_path / "model.pt"), from_torch(state))


def test_the_true_cause_is_named_under_protocol_4(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(3, 4)))
    for content, message in [
        (nn.Sequential(nn.GRU(3, 4)), r"pickled torch\.nn\.modules\.rnn\.GRU"),
        (nn.Linear(3, 4).state_dict(), "holds no RNN"),
        ({"weight_ih": np.ones((4, 3)), "weight_hh": np.ones((4, 4))}, "not a tensor"),
        (quantized.state_dict(), "'0' is quantized"),
    ]:
        torch.save(content, tmp_path / "model.pt", pickle_protocol=4)
        with pytest.raises(ValueError, match=message):
            from_torch(tmp_path / "model.pt")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_shards_are_read_through_their_index(save, tmp_path):
    state = nn.GRU(3, 4).state_dict()
    places = {key: f"{key.partition('_')[0]}.part" for key in state}
    for name in set(places.values()):
        save({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    (index := tmp_path / "model.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(from_torch(index), from_torch(state))
    (tmp_path / "bias.part").unlink()
    with pytest.raises(ValueError, match=r"cannot be read: its shard 'bias\.part' is not beside"):
        from_torch(index)
