"""`aicomp.save`: compiles each kind of call that a model has had to one program, and writes them with the weights."""

import contextlib
import inspect
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import safetensors.torch
import sympy
import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_unflatten

from aicomp.errors import UnsupportedError
from aicomp.frontend import codegen, devices
from aicomp.frontend.capture import dynamo, fakes
from aicomp.frontend.capture.partition import Part, partition
from aicomp.frontend.capture.planner import describe, fallback_for, import_part
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import Traced, retrace
from aicomp.frontend.examples import Example, Other, TensorExample
from aicomp.frontend.module import dispatcher_of
from aicomp.frontend.options import Options
from aicomp.runtime import formulas
from aicomp.runtime.saved_file import FORMAT, checksum, this_system

_V2 = ["sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"]
_V3 = [*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"]
_V4 = [*_V3, *[f"avx512{part}" for part in ("f", "bw", "cd", "dq", "vl")]]
_LEVELS = {"x86-64": [], "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
# x86 also lists features that only system code or intrinsics use. These are the families that LLVM picks by itself.
_X86_FAMILIES = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "tbm", "xop", "lzcnt", "popcnt", "movbe", "gfni")


def save(compiled: Callable[..., Any], path: str | os.PathLike[str]) -> None:
    """Writes a compiled model, with its present weights, to a file that `aicomp.load` runs without PyTorch.

    The file has code for the kinds of call that the model has had: a size that varied among them may be any size.
    """
    if (dispatcher := dispatcher_of(compiled)) is None:
        raise TypeError(f"aicomp.save takes what aicomp.compile returned, not a plain {type(compiled).__name__}")
    if not dispatcher.examples:
        if fallbacks := dispatcher.journal.report().fallbacks:
            raise _refusal(f"it needs PyTorch for {fallbacks[0]}")
        raise ValueError("there is nothing to save yet: call the compiled model first, in eval mode or under no_grad")
    writer = _Writer(dispatcher.model, dispatcher.options)
    with torch.no_grad(), dynamo.tracing_settings():
        entries = [writer.entry(example, varying) for example, varying in _kinds_of_call(dispatcher.examples)]
    entries.sort(key=lambda entry: bool(entry["sizes"]))  # Code for just one shape is the faster.
    manifest = json.dumps({"processor": _processor(writer.target), "names": writer.names, "entries": entries})
    _write(Path(path), manifest, writer.tensors)


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"cannot save the model: {reason}")


def _kinds_of_call(examples: Sequence[Example]) -> Iterator[tuple[Example, dict[int | str, set[int]]]]:
    """Each example, with the axes of its tensors that have been seen to vary by then."""

    def outline(example: Example) -> Any:
        return {k: (v.dtype, len(v.shape)) if isinstance(v, TensorExample) else repr(v) for k, v in example.items()}

    for number, example in enumerate(examples):
        if example not in examples[:number]:
            alike = [other for other in examples[:number] if outline(other) == outline(example)]
            varying = {key: set(value.marked) for key, value in example.items() if isinstance(value, TensorExample)}
            for key, axes in varying.items():
                sizes = example[key].shape
                axes.update(a for a in range(len(sizes)) if any(other[key].shape[a] != sizes[a] for other in alike))
            yield example, varying


class _Call(nn.Module):
    """One kind of call, as a module of nothing but its tensors."""

    def __init__(self, model: Callable[..., Any], example: Example) -> None:
        super().__init__()
        self.model, self.example = model, example

    def forward(self, tensors: list[Tensor]) -> Any:
        rest = iter(tensors)
        given = {key: next(rest) if isinstance(value, TensorExample) else value for key, value in self.example.items()}
        args = [given.pop(key) for key in self.example if isinstance(key, int)]
        result = self.model(*args, **given)  # type: ignore[arg-type]
        # Each result is dense, in memory of its own.
        return fakes.tree_map_only(Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), result)


class _Writer:
    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        self.model, self.options = model, options
        self.target: Any = devices.target_for(torch.device("cpu"), options.target)
        self.names = _positional_names(model)
        self.tensors: dict[str, Tensor] = {}
        self._stored: dict[Any, tuple[str, Tensor]] = {}

    def entry(self, example: Example, varying: Mapping[int | str, set[int]]) -> dict[str, Any]:
        names = {key: self.names[key] if key in range(len(self.names)) else str(key) for key in example}  # type: ignore[index]
        program = self._export(example, varying)
        traced, weights = self._trace(program)
        given = dict(zip([node for node in traced.inputs if node not in weights], varying, strict=True))
        part = _only_part(traced)
        part.inputs = dict.fromkeys(sorted(part.inputs, key=weights.__contains__))
        module, sizes = import_part(part, weights)
        programs = self._programs(codegen.text_of(module))
        values = {key: node.meta["val"] for node, key in given.items()}
        returned: Any = traced.graph.output_node().args[0]
        results = [self._result(node, list(part.outputs)) for node in returned]
        conditions = _conditions(values.values())
        parameters = [
            f"{names[k]}: {describe(values[k])}" if k in values else f"{names[k]}={v!r}" for k, v in example.items()
        ]
        return {
            "signature": f"({', '.join(parameters)})" + " where " * bool(conditions) + ", ".join(map(str, conditions)),
            "arguments": {names[k]: _tensor(values[k]) if k in values else {"value": v} for k, v in example.items()},
            "conditions": [_formula(condition) for condition in conditions],
            "sizes": [_formula(size) for size in sizes],
            "inputs": [names[given[node]] for node in part.inputs if node not in weights],
            "weights": [self._store(*weights[node]) for node in part.inputs if node in weights],
            "outputs": [_tensor(node.meta["val"]) for node in part.outputs],
            "result": _structure(tree_unflatten(results, program.call_spec.out_spec)),
            "programs": programs,
        }

    def _export(self, example: Example, varying: Mapping[int | str, set[int]]) -> Any:
        for key, value in example.items():
            if isinstance(value, Other):
                raise _refusal(f"its argument {key} is a {value.kind}, and not a tensor, a number, a string or None")
            if isinstance(value, TensorExample) and value.device != "cpu":
                raise _refusal(f"its argument {key} is on {value.device}, and only CPU models can be saved")
        tensors = [torch.zeros(example[key].shape, dtype=example[key].dtype, device="cpu") for key in varying]
        free = [{a: torch.export.Dim.AUTO for a in axes if example[key].shape[a] > 1} for key, axes in varying.items()]
        export = partial(torch.export.export, _Call(self.model, example), (tensors,), dynamic_shapes=(free,))
        try:
            program = export(strict=False)
        except Exception as error:
            raise _refusal(f"torch.export cannot trace it: {str(error).strip().partition(chr(10))[0]}") from error
        # The quick kind of tracing fixes a size that passes through `len` or `int`. Dynamo's does not.
        if _free_axes(program) < sum(map(len, free)):
            with contextlib.suppress(Exception):
                program = max(program, export(strict=True), key=_free_axes)
        return program

    def _trace(self, program: Any) -> tuple[Traced, dict[fx.Node, tuple[str, Tensor]]]:
        """The ATen graph, and the name and value of each of its inputs that is no argument."""
        try:
            traced = retrace(program.graph_module)
        except UntraceableError as error:
            raise _refusal(str(error)) from error
        if traced.written:
            raise _refusal("it writes to its arguments or its buffers")
        held = {**program.state_dict, **program.constants}
        weights = {
            node: (spec.target.removeprefix("model."), held[spec.target])
            for node, spec in zip(traced.inputs, program.graph_signature.input_specs, strict=True)
            if spec.kind != InputKind.USER_INPUT
        }
        literals = [node for node in traced.graph.find_nodes(op="placeholder") if "constant" in node.meta]
        return traced, weights | {node: ("constant", node.meta["constant"]) for node in literals}

    def _programs(self, text: str) -> list[dict[str, Any]]:
        choices = [self.options.disable] + [(*self.options.disable, "winograd")] * ("graph.conv" in text)
        programs = {(found := codegen.generate(text, self.target, names)).code: found for names in choices}
        return [
            {"code": self._store("code", torch.frombuffer(bytearray(code), dtype=torch.uint8)), "facts": it.to_json()}
            for code, it in programs.items()
        ]

    def _store(self, name: str, tensor: Tensor) -> str:
        """The name in the file. A tensor is stored once, as the block of memory that its strides index."""
        key = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._stored:
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            block = tensor if tensor.is_contiguous() else tensor.as_strided((span,), (1,))
            name = f"{name}.{len(self.tensors)}" if name in self.tensors else name
            self.tensors[name], self._stored[key] = block.detach().clone(), (name, tensor)
        return self._stored[key][0]

    def _result(self, value: Any, outputs: list[fx.Node]) -> "_Leaf":
        if value in outputs:
            return _Leaf({"output": outputs.index(value)})
        if value is None or type(value) in (bool, int, float, str):
            return _Leaf({"value": value})
        raise _refusal(f"it returns a {type(value).__name__}")


def _free_axes(program: Any) -> int:
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for value in values for size in value.shape if isinstance(size, torch.SymInt)]
    return sum(not size.node.expr.is_number for size in sizes)


class _Leaf:
    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description


def _structure(value: Any) -> dict[str, Any]:
    if isinstance(value, _Leaf):
        return value.description
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return {"dict": [[key, _structure(item)] for key, item in value.items()]}
    if isinstance(value, tuple | list):
        return {"list" if isinstance(value, list) else "tuple": [_structure(item) for item in value]}
    raise _refusal(f"it returns a {type(value).__name__}, and not tensors in tuples, lists and dictionaries")


def _positional_names(model: Callable[..., Any]) -> list[str]:
    if isinstance(names := getattr(model, "input_names", None), list):  # An ONNX graph.
        return names
    try:
        parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters.values()
    except ValueError:  # A function of PyTorch's own.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _only_part(traced: Traced) -> Part:
    steps = partition(traced.graph)
    for node in traced.graph.nodes:
        if "host" in node.meta:
            raise _refusal(f"it needs PyTorch for {fallback_for(node, node.meta['host'])}")
    if len(steps) != 1 or not isinstance(steps[0], Part) or steps[0].device.type != "cpu":
        raise _refusal("it is not one computation on the CPU")
    return steps[0]


def _tensor(value: Tensor) -> dict[str, Any]:
    if value.dtype == torch.bfloat16:
        raise _refusal("NumPy has no bfloat16: cast its arguments and results inside the model")
    return {"dtype": str(value.dtype).removeprefix("torch."), "shape": [_formula(size) for size in value.shape]}


def _conditions(arguments: Any) -> list[Any]:
    """All that tracing and importing took for granted about the sizes."""
    sizes = [size.node for value in arguments for size in value.shape if isinstance(size, torch.SymInt)]
    symbols = sorted({symbol for size in sizes for symbol in size.expr.free_symbols}, key=str)
    if not symbols:
        return []
    if hidden := set(symbols).difference(size.expr for size in sizes):
        raise _refusal(f"no axis of an argument has the size {hidden.pop()}")
    environment, conditions = sizes[0].shape_env, []
    for symbol in symbols:
        bounds = environment.var_to_range[symbol]
        conditions += [symbol >= max(2, bounds.lower)] + [symbol <= bounds.upper] * bool(bounds.upper.is_Integer)
    conditions += [environment.replace(guard.expr) for guard in environment.guards]
    return [condition for condition in dict.fromkeys(conditions) if condition is not sympy.true]


def _formula(value: Any) -> formulas.Formula:
    value = sympy.sympify(value.node.expr if isinstance(value, torch.SymInt) else value)
    if value.is_Symbol:
        return str(value)
    if value.is_Integer or value.is_Float:
        return int(value) if value.is_Integer else float(value)
    if type(value).__name__ not in formulas.FUNCTIONS:
        raise _refusal(f"a saved model cannot compute {value} from its sizes")
    return [type(value).__name__, *map(_formula, value.args)]


def _processor(target: Any) -> dict[str, Any]:
    """What the code needs. Unless it is for a common level, that is whatever this host has, since it has run here."""
    if (features := _LEVELS.get(target.processor)) is None:
        present = [feature for feature, is_present in llvm.get_host_cpu_features().items() if is_present]
        features = [feature for feature in present if target.is_arm or feature.startswith(_X86_FAMILIES)] or None
    return {"system": this_system(), "name": target.processor, "features": features}


def _write(path: Path, manifest: str, tensors: dict[str, Tensor]) -> None:
    """Whatever is at the path stays until the new file is whole."""
    blobs = [tensors[name].reshape(-1).view(torch.uint8).numpy() for name in sorted(tensors)]
    metadata = {"aicomp.format": str(FORMAT), "aicomp.manifest": manifest, "aicomp.checksum": checksum(manifest, blobs)}
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with open(draft, "xb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
