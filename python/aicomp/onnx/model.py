"""An ONNX graph as a module, and what `aicomp.compile` returns for one."""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import onnx
from aicomp.frontend.module import CompiledFunction
from aicomp.frontend.options import Options
from aicomp.onnx.interpreter import Scope, deciding_inputs, outside_trace
from aicomp.onnx.reader import Graph, Input, from_numpy, read

_ARRAYS = (np.ndarray, np.generic)
_MOST_DECIDING = 32  # A tensor with more elements is data: code is not compiled for each of its values.


class GraphModule(nn.Module):
    """Takes the graph's inputs and, as JSON, the values of those that decide shapes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.input_names = [value.name for value in graph.inputs]
        # A lone number goes into the code, where it can be folded.
        large = [tensor for part in graph.walk() for tensor in part.constants.values() if tensor.numel() > 1]
        self.weights = nn.ParameterList([nn.Parameter(tensor, requires_grad=False) for tensor in large])

        def run(inputs: list[Any], weights: list[Tensor], deciding: str) -> tuple[Any, ...]:
            with outside_trace():
                given = {
                    graph.inputs[i].name: torch.tensor(numbers, dtype=inputs[i].dtype)
                    for i, numbers in json.loads(deciding)
                }
            results = Scope(graph, dict(zip(map(id, large), weights, strict=True)), given).run(inputs)
            # ONNX has values, not memory: no result is a view of an input or a weight.
            return tuple(_converted(results, Tensor, lambda x: x.clone(memory_format=torch.contiguous_format)))

        # Dynamo need not read the interpreter's bytecode: its operators are found by running it.
        self.run = torch.compiler.allow_in_graph(torch.compiler.disable(run))
        self.eval()

    def forward(self, *inputs: Any, deciding: str = "[]") -> Any:
        results = self.run(list(inputs), list(self.weights), deciding)
        return results[0] if len(results) == 1 else results


class CompiledGraph(CompiledFunction):
    """Takes tensors by position or by name. If the first is a NumPy array, so are the results."""

    def __init__(self, path: str | os.PathLike[str], options: Options) -> None:
        graph = read(path)
        super().__init__(GraphModule(graph), options)
        self._path, self._inputs, self._deciding = os.path.abspath(path), graph.inputs, deciding_inputs(graph)
        self.__name__ = os.path.basename(path)
        self.input_names, self.output_names = [value.name for value in graph.inputs], graph.outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, extra = self.model_arguments(args, kwargs)
        with torch.no_grad():
            results = super().__call__(*inputs, **extra)
        first = args[0] if args else kwargs[self.input_names[0]] if kwargs else None
        wants_numpy = isinstance(first[0] if isinstance(first, list) and first else first, _ARRAYS)
        return _converted(results, Tensor, _to_numpy) if wants_numpy else results

    def model_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, str]]:
        """What the `GraphModule` is called with."""
        if len(args) + len(kwargs) != len(self._inputs) or (
            kwargs and set(self.input_names[len(args) :]) != set(kwargs)
        ):
            given = f"{len(args)} by position" + "".join(f", {name!r}" for name in kwargs)
            raise TypeError(f"the model takes the inputs {self.input_names}, and was given {given}")
        inputs = [*args, *[kwargs[name] for name in self.input_names[len(args) :]]]
        inputs = [_converted(value, _ARRAYS, from_numpy) for value in inputs]
        for wanted, value in zip(self._inputs, inputs, strict=True):
            _check(wanted, value)
        small = [i for i in self._deciding if isinstance(inputs[i], Tensor) and inputs[i].numel() <= _MOST_DECIDING]
        return tuple(inputs), {"deciding": json.dumps([(i, inputs[i].tolist()) for i in small])} if small else {}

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
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    return tensor.numpy()
