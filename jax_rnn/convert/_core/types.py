"""The types in the converters' signatures."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

from jax_rnn._base.types import Activation

FilePath: TypeAlias = str | os.PathLike[str]
NamedArrays: TypeAlias = Mapping[str, object]  # Arrays of any framework, or further mappings.
Prefix: TypeAlias = str | Sequence[str] | None
SpecOption: TypeAlias = bool | int | float | str | Activation | None


class TorchModule(Protocol):
    """A `torch.nn.Module`."""

    def state_dict(self) -> NamedArrays: ...


class KerasLayer(Protocol):
    """A layer or a model, of Keras 2 or 3."""

    def get_weights(self) -> Sequence[object]: ...


class OnnxModel(Protocol):
    """An `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


class OnnxProgram(Protocol):
    """What `torch.onnx.export` returns."""

    @property
    def model_proto(self) -> OnnxModel: ...
