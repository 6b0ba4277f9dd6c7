"""Looking into ONNX graphs: what is constant, where a value comes from, and what it equals."""

import collections
import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_rnn._base.optional import require
from jax_rnn.convert._core.arrays import as_weights

QUANTIZED = "DynamicQuantizeLSTM"  # What ONNX Runtime's quantizer makes of an LSTM.
RECURRENT = {"LSTM": 4, "GRU": 3, "RNN": 1, QUANTIZED: 4}
MAX_COMPUTED_ELEMENTS = 2**28
_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan", *RECURRENT)
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_QUANTIZERS_OPSET = 21  # The first that takes the 4 and 16 bits of ONNX Runtime's own two nodes.
_READ_ONLY_SHAPES = ("Shape", "Size")
_INPUTS = (
    *("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"),
    *("W_scale", "W_zero_point", "R_scale", "R_zero_point"),
)


class NotConstant(ValueError):
    """A value depends on more than the model's own constants."""


def attributes(node: Any) -> dict[str, Any]:
    helper = require("onnx", "onnx").helper
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def is_recurrent(node: Any) -> bool:
    domains = ("com.microsoft",) if node.op_type == QUANTIZED else ("", "ai.onnx")
    return node.op_type in RECURRENT and node.domain in domains


def inputs_of(node: Any) -> dict[str, str]:
    """A recurrent node's inputs by role, with "" for those that it lacks."""
    return collections.defaultdict(str, zip(_INPUTS, node.input, strict=False))


def _as_array(tensor: Any) -> np.ndarray:
    onnx = require("onnx", "onnx")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise NotConstant(f"{tensor.name!r} is external data that was not loaded; pass the path")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise NotConstant(f"{tensor.name!r} is damaged: {error}") from error


def _as_evaluated(node: Any, opsets: Mapping[str, int]) -> tuple[Any, dict[str, int]]:
    """ONNX's evaluator lacks the quantizers' older versions, which the later ones only extend."""
    if node.op_type not in _QUANTIZERS or node.domain not in ("", "ai.onnx", "com.microsoft"):
        return node, dict(opsets)
    node = copy.deepcopy(node)
    node.domain = ""
    return node, {"": max(opsets.get("", 1), _QUANTIZERS_OPSET)}


def _output_size(
    onnx: Any, node: Any, opsets: Mapping[str, int], feeds: Mapping[str, np.ndarray]
) -> int:
    """The elements that a node would make, which a few bytes of file can set very high."""
    helper = onnx.helper
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    }
    small = {k: onnx.numpy_helper.from_array(a, k) for k, a in feeds.items() if a.size <= 64}
    schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, small)
    shapes = [output.tensor_type.shape.dim for output in inferred.values()]
    return max((math.prod(dim.dim_value for dim in shape) for shape in shapes), default=0)


class Graph:
    """A graph, which also sees the values of the graphs around it."""

    def __init__(self, proto: Any, opsets: Mapping[str, int], outer: "Graph | None" = None) -> None:
        self.proto, self.opsets = proto, opsets
        self.producers: dict[str, Any] = dict(outer.producers) if outer else {}
        self.initializers: dict[str, Any] = dict(outer.initializers) if outer else {}
        self.types: dict[str, Any] = dict(outer.types) if outer else {}
        producers = {name: node for node in proto.node for name in node.output if name}
        for name in [*producers, *(value.name for value in (*proto.input, *proto.initializer))]:
            self.producers.pop(name, None)
            self.initializers.pop(name, None)
        self.producers.update(producers)
        self.initializers.update({tensor.name: tensor for tensor in proto.initializer})
        for value in (*proto.input, *proto.value_info, *proto.output):
            self.types[value.name] = value.type.tensor_type

    def walk(self, path: str = "") -> Iterator[tuple[str, "Graph"]]:
        """This graph and all inside it, each with the path that leads there."""
        yield path, self
        for index, node in enumerate(self.proto.node):
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    inner = f"{path}{node.name or f'{node.op_type}_{index}'}/{attribute.name}/"
                    yield from Graph(attribute.g, self.opsets, self).walk(inner)

    def sample_shape(self, name: str, sample: int = 0) -> tuple[int, ...] | None:
        """A value's shape, with a small number for each named size, and others for each sample."""
        if name not in self.types or not self.types[name].HasField("shape"):
            return None
        symbols = sorted({dim.dim_param for t in self.types.values() for dim in t.shape.dim})
        return tuple(
            dim.dim_value or 2 + sample + symbols.index(dim.dim_param) % 61
            for dim in self.types[name].shape.dim
        )

    def constant(self, owner: str, role: str, name: str) -> np.ndarray:
        """A node's input that has to be constant, with an error that says whose it is."""
        if not name:
            raise ValueError(f"The input {role} of {owner!r} is missing.")
        try:
            return self.evaluate(name)
        except NotConstant as error:
            raise ValueError(f"The input {role} of {owner!r} cannot be read: {error}.") from error

    def weights(self, owner: str, role: str, name: str, ndim: int | None = None) -> np.ndarray:
        """The same, for an input that has to be floating too."""
        return as_weights(f"{owner}: {role}", self.constant(owner, role, name), ndim)

    def fill_value(self, node: Any) -> np.ndarray:
        """What a `ConstantOfShape` node repeats."""
        value = attributes(node).get("value")
        return np.zeros(1) if value is None else _as_array(value)

    def evaluate(self, name: str) -> np.ndarray:
        """Computes a value from constants."""
        return self.evaluate_all(name, None)[name]

    def evaluate_all(
        self, name: str, assumed: Mapping[str, np.ndarray] | None, sample: int = 0
    ) -> dict[str, np.ndarray]:
        """A value and all on the way to it. With `assumed` values, shapes are samples too."""
        values = dict(assumed or {})
        pending, expanded = [name], set()
        while pending:
            wanted = pending[-1]
            node = self.producers.get(wanted)
            if wanted in values:
                pending.pop()
            elif wanted in self.initializers:
                values[wanted] = _as_array(self.initializers[wanted])
            elif node is None or node.op_type.startswith(_NEVER_CONSTANT):
                raise NotConstant(f"it depends on {wanted!r}, which is not a constant")
            elif not (missing := [s for s in node.input if s and s not in values]):
                values.update(self.run(node, values))
            elif wanted in expanded:
                raise NotConstant(f"{wanted!r} is computed from itself")
            elif (shape := self._shape_read_by(node, assumed, sample)) is not None:
                values.update(
                    self.run(node, {node.input[0]: np.broadcast_to(np.float32(0), shape)})
                )
            else:
                expanded.add(wanted)
                pending += missing
        return values

    def _shape_read_by(self, node: Any, assumed: Mapping[str, Any] | None, sample: int) -> Any:
        """The sample shape for a node that reads only a shape, unless `assumed` determines it."""
        if assumed is None or node.op_type not in _READ_ONLY_SHAPES:
            return None
        if self.origins(node.input[0]) & set(assumed):
            return None
        return self.sample_shape(node.input[0], sample)

    def run(self, node: Any, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One node's outputs, given its inputs."""
        onnx, reference = require("onnx", "onnx"), require("onnx.reference", "onnx")
        feeds = {name: values[name] for name in node.input if name}
        node, opsets = _as_evaluated(node, self.opsets)
        try:
            if (size := _output_size(onnx, node, opsets, feeds)) > MAX_COMPUTED_ELEMENTS:
                raise ValueError(f"{size} elements are over the limit of {MAX_COMPUTED_ELEMENTS}")
            declare = onnx.helper.make_empty_tensor_value_info
            outputs = [name for name in node.output if name]
            graph = onnx.helper.make_graph(
                [node], "node", list(map(declare, feeds)), list(map(declare, outputs))
            )
            results = reference.ReferenceEvaluator(graph, opsets=opsets).run(None, feeds)
        except Exception as error:
            raise NotConstant(f"its {node.op_type} node cannot be evaluated: {error}") from error
        return dict(zip(outputs, map(np.asarray, results), strict=True))

    def origins(self, name: str) -> set[str]:
        """The inputs and recurrent nodes' outputs whose values, not only shapes, reach `name`."""
        origins, seen, pending = set(), {"", name}, [name] if name else []
        while pending:
            value = pending.pop()
            node = self.producers.get(value)
            if node is None or is_recurrent(node) or any(a.HasField("g") for a in node.attribute):
                if value not in self.initializers:
                    origins.add(value)
            elif node.op_type not in _READ_ONLY_SHAPES:
                pending += set(node.input) - seen
                seen.update(node.input)
        return origins

    def behind(self, name: str, op_types: tuple[str, ...]) -> str:
        """The value that `name` comes from through the first inputs of such nodes."""
        for _ in self.producers:  # Bounded, in case the graph has a cycle.
            node = self.producers.get(name)
            if node is None or node.op_type not in op_types or not node.input:
                break
            name = node.input[0]
        return name
