"""An ONNX graph as a module, and what `aicomp.compile` returns for one."""

import json
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import onnx
from aicomp import extensions
from aicomp.errors import UnsupportedError
from aicomp.frontend.module import CompiledFunction
from aicomp.frontend.options import Options
from aicomp.frontend.warm import MISS
from aicomp.onnx.interpreter import Scope, deciding_inputs
from aicomp.onnx.reader import Graph, Input, from_numpy, read
from aicomp.onnx.registry import Condition, Known
from aicomp.onnx.tracing import outside_trace

_ARRAYS = (np.ndarray, np.generic)
_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
_set_recording = torch._C._set_grad_enabled
_MOST_DECIDING = 32  # A tensor with more elements is data: code is not compiled for each of its values.


@torch._disable_dynamo  # type: ignore[attr-defined, untyped-decorator]
def interpret(digest: str, inputs: list[Any], weights: list[Tensor], deciding: str) -> tuple[Any, ...]:
    """Dynamo need not read this: its operators are found by running it. The digest guards all that it depends on."""
    graph = next(graph for graph in list(_graphs) if graph.digest == digest)
    with outside_trace():
        given = {
            graph.inputs[i].name: torch.tensor(numbers, dtype=inputs[i].dtype) for i, numbers in json.loads(deciding)
        }
    results = Scope(graph, dict(zip(map(id, _weights_of(graph)), weights, strict=True)), given).run(inputs)
    # ONNX has values, not memory: no result is a view of an input or a weight.
    return tuple(_converted(results, Tensor, lambda x: x.clone(memory_format=torch.contiguous_format)))


extensions.OPAQUE.append(interpret)


def _weights_of(graph: Graph) -> list[Tensor]:
    """A lone number goes into the code, where it can be folded."""
    return [tensor for part in graph.walk() for tensor in part.constants.values() if tensor.numel() > 1]


class GraphModule(nn.Module):
    """Takes the graph's inputs and, as JSON, the values of those that decide shapes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        _graphs.add(graph)
        self.graph, self.digest, self.input_names = graph, graph.digest, [value.name for value in graph.inputs]
        self.weights = nn.ParameterList([nn.Parameter(tensor, requires_grad=False) for tensor in _weights_of(graph)])
        self.eval()

    def forward(self, *inputs: Any, deciding: str = "[]") -> Any:
        results = interpret(self.digest, list(inputs), list(self.weights), deciding)
        return results[0] if len(results) == 1 else results


class CompiledGraph(CompiledFunction):
    """Takes tensors by position or by name. If the first is a NumPy array, so are the results."""

    def __init__(self, path: str | os.PathLike[str], options: Options) -> None:
        graph = read(path)
        super().__init__(GraphModule(graph), options)
        self._path, self._inputs, self.__name__ = os.path.abspath(path), graph.inputs, os.path.basename(path)
        self.input_names, self.output_names = [value.name for value in graph.inputs], graph.outputs
        self._deciding, self._conditions = deciding_inputs(graph, Known), deciding_inputs(graph, Known, Condition)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._in_order(args, kwargs) if kwargs or len(args) != len(self._inputs) else args
        inputs = tuple(map(_from_caller, given))
        was_recording = torch.is_grad_enabled()
        _set_recording(False)  # `no_grad` takes as long as a small model.
        try:
            results = self._run(inputs)
        finally:
            _set_recording(was_recording)
        first = given[0] if given else None
        if type(first) is np.ndarray and type(results) is Tensor:
            return _to_numpy(results)
        wants_numpy = isinstance(first[0] if type(first) is list and first else first, _ARRAYS)
        return _converted(results, Tensor, _to_numpy) if wants_numpy else results

    def model_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, str]]:
        """What the `GraphModule` is called with, once it has been checked."""
        inputs = tuple(map(_from_caller, self._in_order(args, kwargs)))
        for wanted, value in zip(self._inputs, inputs, strict=True):
            _check(wanted, value)
        if self._conditions != self._deciding and not self._can_trace(inputs):
            self._deciding = self._conditions  # Shapes depend on a branch or a loop, so these decide them too.
        return inputs, self._values_deciding(inputs)

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        """Inputs that fit compiled code need no other check."""
        extra = self._values_deciding(inputs) if self._deciding else {}
        for warm in self._aicomp.warm:
            if (result := warm(inputs, extra)) is not MISS:
                return result
        inputs, extra = self.model_arguments(inputs, {})
        return super().__call__(*inputs, **extra)

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest = self.input_names[len(args) :]
        if len(args) > len(self._inputs) or set(rest) != kwargs.keys():
            given = f"{len(args)} by position" + "".join(f", {name!r}" for name in kwargs)
            raise TypeError(f"the model takes the inputs {self.input_names}, and was given {given}")
        return *args, *[kwargs[name] for name in rest]

    def _values_deciding(self, inputs: tuple[Any, ...]) -> dict[str, str]:
        small = [i for i in self._deciding if isinstance(inputs[i], Tensor) and inputs[i].numel() <= _MOST_DECIDING]
        return {"deciding": json.dumps([(i, inputs[i].tolist()) for i in small])} if small else {}

    def _can_trace(self, inputs: tuple[Any, ...]) -> bool:
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        model: Any = self._aicomp.model
        deciding = self._values_deciding(inputs).get("deciding", "[]")
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
        with outside_trace(), mode:  # The caller may have a dispatch mode of its own.
            try:
                given, weights = _converted([list(inputs), list(model.weights)], Tensor, mode.from_tensor)
                interpret(model.digest, given, weights, deciding)
            except UnsupportedError:
                return False
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compile_file, (self._path, self._aicomp.options)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self  # Nothing in it can be changed.

    def __repr__(self) -> str:
        return f"aicomp.compile({self._path!r})"


def compile_file(path: str | os.PathLike[str], options: Options) -> CompiledGraph:
    return CompiledGraph(path, options)


def in_pytorch(path: str | os.PathLike[str]) -> GraphModule:
    """The graph with nothing compiled: PyTorch runs each of its operators."""
    return GraphModule(read(path))


def _from_caller(value: Any) -> Any:
    """The usual cases come first, since converting is a third of a small model's call."""
    if type(value) is np.ndarray and value.flags.carray and value.dtype.isbuiltin == 1:
        return torch.from_numpy(value)
    return value if type(value) is Tensor else _converted(value, _ARRAYS, from_numpy)


def _converted(value: Any, kinds: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, kinds):
        return convert(value)
    return type(value)([_converted(item, kinds, convert) for item in value]) if type(value) in (list, tuple) else value


def _check(wanted: Input, value: Any) -> None:
    if wanted.dtype is None:
        return
    if not isinstance(value, Tensor):
        raise TypeError(f"the input {wanted.name!r} must be a tensor or a NumPy array, not a {type(value).__name__}")
    shape = value.shape if wanted.shape is None else wanted.shape
    fits = len(shape) == value.dim() and all(
        a == b or isinstance(a, str) for a, b in zip(shape, value.shape, strict=True)
    )
    if not fits or value.dtype != wanted.dtype:
        found = f"{value.dtype}{list(value.shape)}"
        raise ValueError(f"the input {wanted.name!r} must be {wanted.dtype}{list(shape)}, not {found}")


def _to_numpy(tensor: Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    return tensor.numpy()
