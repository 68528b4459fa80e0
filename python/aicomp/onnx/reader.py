"""Reads and checks an ONNX file, and expands the functions in it, down to the operators that are defined here."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo
from torch import Tensor

import onnx
from aicomp.errors import CompileError, UnsupportedError
from aicomp.frontend.devices import device_for
from aicomp.onnx import control, elementwise, layers, recurrent, reductions, shapes, windows  # noqa: F401 (the table)
from aicomp.onnx.registry import DTYPES, OPERATORS, Condition, Known, Operator, dtype_of, require
from aicomp.target import PACKING_LIMIT
from onnx import AttributeProto, numpy_helper

OLDEST_OPSET = 7  # Before it, operators broadcast by other rules.
_MOST_EXPANSIONS = 8  # ONNX's functions call each other a few levels deep.


@dataclass(frozen=True)
class Node:
    label: str
    kind: str
    operator: Operator
    inputs: list[str]  # An optional one that is left out has no name.
    outputs: list[str]
    attributes: dict[str, Any]
    source: tuple[str, int]  # What stands for a file and a line: the model with the node's name, and its number.


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype | None  # None for a sequence.
    shape: list[int | str] | None  # A name, which may be empty, stands for any size.


@dataclass(eq=False)
class Graph:
    inputs: list[Input]
    outputs: list[str]
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Tensor] = field(default_factory=dict)
    digest: str = ""  # Of a whole model: graphs with the same one differ at most in weights that decide no shape.

    def deciding_names(self, *kinds: Any) -> set[str]:
        """The values whose contents, and not only their shapes, may reach an operand of these kinds."""
        nodes = [node for part in self.walk() for node in part.nodes]
        producers = {name: node for node in nodes for name in node.outputs if name}
        pending = [name for node in nodes for i, name in enumerate(node.inputs) if node.operator.kind_of(i) in kinds]
        seen = set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                if name in producers and producers[name].kind not in ("Shape", "Size", "SequenceLength"):
                    inner = [value for value in producers[name].attributes.values() if isinstance(value, Graph)]
                    pending += [*producers[name].inputs, *[output for part in inner for output in part.outputs]]
        return seen

    def outer_names(self) -> list[str]:
        """What it reads from the graphs around it."""
        parts = list(self.walk())
        own = {name for part in parts for name in (*part.constants, *[value.name for value in part.inputs])}
        own |= {name for part in parts for node in part.nodes for name in node.outputs}
        read = [name for part in parts for names in (*[n.inputs for n in part.nodes], part.outputs) for name in names]
        return [name for name in dict.fromkeys(read) if name and name not in own]

    def walk(self) -> Iterator["Graph"]:
        yield self
        for node in self.nodes:
            for value in node.attributes.values():
                if isinstance(value, Graph):
                    yield from value.walk()


def read(path: str | os.PathLike[str]) -> Graph:
    with _opened(path) as model:
        opset = next((item.version for item in model.opset_import if item.domain in ("", "ai.onnx")), OLDEST_OPSET)
        require(opset >= OLDEST_OPSET, f"{path} has opset {opset}: convert it to {OLDEST_OPSET} or later")
        expanded = _expanded(model).graph
        graph = _Reader(opset, *os.path.split(os.path.abspath(path))).graph(expanded)
    # The weights need no hashing, which would take longer than reading them.
    for tensor in expanded.initializer:
        tensor.ClearField("raw_data")
    digest = hashlib.sha256(f"{opset} {os.path.basename(path)!r}".encode() + expanded.SerializeToString())
    deciding = graph.deciding_names(Known, Condition)
    for name, tensor in [item for part in graph.walk() for item in part.constants.items()]:
        if name in deciding or tensor.numel() == 1:
            digest.update(tensor.flatten().clone().view(torch.uint8).numpy().data)
    graph.digest = digest.hexdigest()
    return graph


def read_inputs(path: str | os.PathLike[str]) -> list[Input]:
    with _opened(path) as model:
        given = {tensor.name for tensor in model.graph.initializer}
        return [_input(value) for value in model.graph.input if value.name not in given]


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    try:
        # The weights stay outside the message for now, which cannot hold more than 2 GB.
        model = onnx.load(path, format="protobuf", load_external_data=False)
        onnx.checker.check_model(os.fspath(path))
        yield model
    except (DecodeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise CompileError(f"{path} is not a valid ONNX model: {error}") from None


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _is_defined(node: Any) -> bool:
    return node.domain in ("", "ai.onnx") and (node.op_type in OPERATORS or node.op_type == "Constant")


def _expanded(model: Any) -> Any:
    for _ in range(_MOST_EXPANSIONS):
        if not (wanted := {(node.domain, node.op_type) for node in _nodes(model.graph) if not _is_defined(node)}):
            break
        typed = onnx.shape_inference.infer_shapes(model)  # The body of some functions depends on their types.
        try:
            expanded = onnx.inliner.inline_selected_functions(typed, sorted(wanted), inline_schema_functions=True)
        except RuntimeError:
            break  # The node is then refused by name.
        if list(_nodes(expanded.graph)) == list(_nodes(typed.graph)):
            break
        model = expanded
    return model


@dataclass
class _Reader:
    opset: int
    folder: str
    file: str

    def graph(self, proto: Any) -> Graph:
        require(not proto.sparse_initializer, "there are no kernels for sparse tensors")
        given = {tensor.name for tensor in proto.initializer}
        graph = Graph([], [output.name for output in proto.output])
        for number, node in enumerate(proto.node):
            label = f"{'.'.join(filter(None, [node.domain, node.op_type]))} (node {node.name or number!r})"
            try:
                self._add(graph, node, label, number)
            except UnsupportedError as error:
                raise UnsupportedError(f"cannot compile {label}: {error}") from None
        by_columns = _kept_by_columns(proto)
        for value in (*proto.initializer, *proto.input):
            try:
                if isinstance(value, onnx.TensorProto):
                    graph.constants[value.name] = self._tensor(value, value.name in by_columns)
                elif value.name not in given:
                    graph.inputs.append(_input(value))
            except UnsupportedError as error:
                users = [node.label for node in graph.nodes if value.name in node.inputs]
                raise UnsupportedError(
                    f"cannot compile {' of '.join([repr(value.name), *users[:1]])}: {error}"
                ) from None
        return graph

    def _add(self, graph: Graph, node: Any, label: str, number: int) -> None:
        require(_is_defined(node), "there is no such operator in aicomp")
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        if node.op_type == "Constant":
            ((kind, value),) = attributes.items()
            require("string" not in kind, "there are no kernels for strings")
            dtype = torch.int64 if "int" in kind else torch.float32
            graph.constants[node.output[0]] = value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype)
            return
        operator = OPERATORS[node.op_type]
        for name in ("to", "dtype", "output_dtype", "output_datatype"):
            if attributes.get(name):
                attributes[name] = dtype_of(attributes[name])
        told = {"opset": self.opset, "outputs": len(node.output), "first_dtype": None}
        attributes |= {name: value for name, value in told.items() if name in operator.signature.parameters}
        try:
            operator.signature.bind(*node.input, **attributes)
        except TypeError as error:
            raise UnsupportedError(f"this form of it is not supported ({error})") from None
        source = f"{self.file} ({'.'.join(node.name.replace('/', ' ').split()) or node.op_type})", number
        graph.nodes.append(Node(label, node.op_type, operator, list(node.input), list(node.output), attributes, source))

    def _attribute(self, attribute: Any) -> Any:
        require(attribute.type != AttributeProto.SPARSE_TENSOR, "there are no kernels for sparse tensors")
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.GRAPH):
            return self._tensor(value) if attribute.type == AttributeProto.TENSOR else self.graph(value)
        if attribute.type == AttributeProto.STRINGS:
            return [item.decode() for item in value]
        return value.decode() if attribute.type == AttributeProto.STRING else value

    def _tensor(self, proto: Any, by_columns: bool = False) -> Tensor:
        dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
        if proto.data_location != onnx.TensorProto.EXTERNAL or not math.prod(shape):
            source = from_numpy(numpy_helper.to_array(proto, self.folder))
        else:  # The checker has seen that the file lies in the folder. The library would copy it three times.
            place, size = ExternalDataInfo(proto), math.prod(shape) * dtype.itemsize
            if (place.length or size) != size:
                raise ValueError(f"{proto.name!r} needs {size} bytes of {place.location}, and has {place.length}")
            mapped = np.memmap(os.path.join(self.folder, place.location), np.uint8, "c", place.offset or 0, size)
            source = torch.frombuffer(mapped, dtype=dtype).view(shape)
        strides = (1, shape[0]) if by_columns and len(shape) == 2 else torch.empty(shape, device="meta").stride()
        return device_for(source.device).large_allocator()(shape, strides, dtype).copy_(source)


def _kept_by_columns(graph: Any) -> set[str]:
    """Weights too large to be packed are read in place, which is quickest when each sum's terms lie side by side."""
    if sum(math.prod(tensor.dims) * _item_bytes(tensor) for tensor in graph.initializer) <= PACKING_LIMIT:
        return set()
    products = [node for node in _nodes(graph) if node.op_type in ("MatMul", "Gemm")]
    return {node.input[1] for node in products if not any(it.name == "transB" and it.i for it in node.attribute)}


def _item_bytes(tensor: Any) -> int:
    return DTYPES.get(tensor.data_type, torch.uint8).itemsize


def from_numpy(array: Any) -> Tensor:
    """In the same memory, unless PyTorch cannot use that."""
    array = array if array.flags.carray and type(array) is np.ndarray else np.array(array, order="C")
    if array.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _input(value: Any) -> Input:
    kind = value.type.WhichOneof("value")
    require(kind in ("tensor_type", "sequence_type", None), "only tensors and sequences of them can be inputs")
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return Input(value.name, None, None)
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in tensor.shape.dim
    ]
    return Input(value.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)
