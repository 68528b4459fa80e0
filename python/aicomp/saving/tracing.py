"""Traces each kind of call that a model has had, to one graph and the signature under which it applies."""

import contextlib
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_unflatten

from aicomp import extensions
from aicomp.frontend import codegen
from aicomp.frontend.capture import dynamo, fakes, precision
from aicomp.frontend.capture.partition import Part, partition
from aicomp.frontend.capture.planner import describe, fallback_for, import_part
from aicomp.frontend.capture.recorder import UntraceableError
from aicomp.frontend.capture.retrace import Traced, retrace
from aicomp.frontend.capture.write_backs import write_backs
from aicomp.frontend.examples import Example, Other, TensorExample
from aicomp.frontend.options import Options
from aicomp.saving import signatures
from aicomp.saving.shrinking import shrink_weights
from aicomp.saving.signatures import Leaf, formula, refusal


@dataclass(frozen=True)
class Entry:
    """One kind of call."""

    signature: dict[str, Any]
    graph: str  # In the graph dialect.


@dataclass(frozen=True)
class TracedModel:
    names: list[str]  # Of the parameters that may be given by position.
    entries: list[Entry]  # In the order to try them.
    weights: dict[str, Tensor]  # Each is the block of memory that its strides index.


def trace_model(model: Callable[..., Any], examples: Sequence[Example], options: Options) -> TracedModel:
    tracer = _Tracer(model, options)
    # Merely asking whether one of these libraries suits a convolution would hold the batch to one side of 16.
    no_onednn = torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)
    with torch.no_grad(), dynamo.tracing_settings(), no_onednn, torch.backends.nnpack.flags(enabled=False):
        entries = [tracer.entry(example, varying) for example, varying in _kinds_of_call(examples)]
    entries.sort(key=lambda entry: len(entry.signature["sizes"]))  # Code for fewer shapes is the faster.
    return TracedModel(tracer.names, entries, tracer.tensors)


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


class _Tracer:
    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        self.model, self.options, self.names = model, options, positional_names(model)
        self.tensors: dict[str, Tensor] = {}
        self._stored: dict[Any, tuple[str, Tensor]] = {}

    def entry(self, example: Example, varying: Mapping[int | str, set[int]]) -> Entry:
        names = {key: self.names[key] if key in range(len(self.names)) else str(key) for key in example}  # type: ignore[index]
        program = self._export(example, varying)
        traced, weights = self._trace(program)
        given = dict(zip([node for node in traced.inputs if node not in weights], varying, strict=True))
        part, copies, updates = _only_part(traced)
        # A buffer that the model writes to is stored like a weight, but compiled like an argument.
        steady = [node for node in part.inputs if node in weights and node not in updates.values()]
        part.inputs = dict.fromkeys(sorted(part.inputs, key=lambda node: (node in weights, node in steady)))
        module, sizes = import_part(part, steady, copies)
        precision.annotate(module, self.options, part, {node: weights[node][1] for node in steady})
        needed = [True] * len(steady)
        derived: list[Tensor] = []
        if self.options.quantisation:
            needed, derived = shrink_weights(module, [weights[node][1] for node in steady])
        unused = {node for node, is_needed in zip(steady, needed, strict=True) if not is_needed}
        stored = [None if node in unused else self._store(*weights[node]) for node in part.inputs if node in weights]
        values = {key: node.meta["val"] for node, key in given.items()}
        returned: Any = traced.graph.output_node().args[0]
        results = [self._result(node, list(part.outputs)) for node in returned]
        conditions = signatures.conditions_on(values.values())
        parameters = [
            f"{names[k]}: {describe(values[k])}" if k in values else f"{names[k]}={v!r}" for k, v in example.items()
        ]
        signature = {
            "signature": f"({', '.join(parameters)})" + " where " * bool(conditions) + ", ".join(map(str, conditions)),
            "arguments": {
                names[k]: signatures.tensor(values[k]) if k in values else {"value": v} for k, v in example.items()
            },
            "conditions": [formula(condition) for condition in conditions],
            "sizes": [formula(size) for size in sizes],
            "inputs": [names[given[node]] for node in part.inputs if node not in weights],
            "weights": [*stored, *map(self._store_derived, derived)],
            "updates": [[[*part.outputs].index(new), [*part.inputs].index(old)] for new, old in updates.items()],
            "functions": extensions.symbols_in(text := codegen.text_of(module)),
            "outputs": [signatures.tensor(node.meta["val"]) for node in part.outputs],
            "result": signatures.structure(tree_unflatten(results, program.call_spec.out_spec)),
        }
        return Entry(signature, text)

    def _export(self, example: Example, varying: Mapping[int | str, set[int]]) -> Any:
        for key, value in example.items():
            if key == "deciding" and hasattr(self.model, "input_names"):  # An ONNX graph.
                decider = self.names[json.loads(value)[0][0]]
                raise refusal(f"the values in its input {decider!r} decide shapes; make that input a constant")
            if isinstance(value, Other):
                raise refusal(f"its argument {key} is a {value.kind}, and not a tensor, a number, a string or None")
            if isinstance(value, TensorExample) and value.device != "cpu":
                raise refusal(f"its argument {key} is on {value.device}, and only CPU models can be saved")
        tensors = [torch.zeros(example[key].shape, dtype=example[key].dtype, device="cpu") for key in varying]
        free = [{a: torch.export.Dim.AUTO for a in axes if example[key].shape[a] > 1} for key, axes in varying.items()]
        export = partial(torch.export.export, _Call(self.model, example), (tensors,), dynamic_shapes=(free,))
        try:
            program = export(strict=False)
        except Exception as error:
            raise refusal(f"torch.export cannot trace it: {str(error).strip().partition(chr(10))[0]}") from error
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
            raise refusal(str(error)) from error
        held = {**program.state_dict, **program.constants}
        weights = {
            node: (spec.target.removeprefix("model."), held[spec.target])
            for node, spec in zip(traced.inputs, program.graph_signature.input_specs, strict=True)
            if spec.kind != InputKind.USER_INPUT
        }
        literals = [node for node in traced.graph.find_nodes(op="placeholder") if "constant" in node.meta]
        return traced, weights | {node: ("constant", node.meta["constant"]) for node in literals}

    def _store(self, name: str, tensor: Tensor) -> str:
        """The name in the file. A tensor is stored once, as the block of memory that its strides index."""
        key = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._stored:
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            block = tensor if tensor.is_contiguous() else tensor.as_strided((span,), (1,))
            name = f"{name}.{len(self.tensors)}" if name in self.tensors else name
            self.tensors[name], self._stored[key] = block.detach(), (name, tensor)
        return self._stored[key][0]

    def _store_derived(self, tensor: Tensor) -> str:
        """Kinds of call share it if its bytes are the same."""
        digest = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
        self.tensors.setdefault(name := f"aicomp.derived.{digest[:32]}", tensor)
        return name

    def _result(self, value: Any, outputs: list[fx.Node]) -> Leaf:
        if value in outputs:
            return Leaf({"output": outputs.index(value)})
        if value is None or type(value) in (bool, int, float, str):
            return Leaf({"value": value})
        raise refusal(f"it returns a {type(value).__name__}")


def _free_axes(program: Any) -> int:
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for value in values for size in value.shape if isinstance(size, torch.SymInt)]
    return sum(not size.node.expr.is_number for size in sizes)


def positional_names(model: Callable[..., Any]) -> list[str]:
    if isinstance(names := getattr(model, "input_names", None), list):  # An ONNX graph.
        return names
    try:
        parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters.values()
    except ValueError:  # A function of PyTorch's own.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _only_part(traced: Traced) -> tuple[Part, dict[fx.Node, fx.Node], dict[fx.Node, fx.Node]]:
    """The part, its `write_backs`, and for each of its results that is copied to an input, that input."""
    for node in traced.graph.nodes:
        if "host" in node.meta and node.target is not torch.ops.aten.copy_.default:
            raise refusal(f"it needs PyTorch for {fallback_for(node, node.meta['host'])}")
    part, *following = partition(traced.graph) or [traced.graph.output_node()]
    if not isinstance(part, Part) or part.device.type != "cpu" or any(isinstance(step, Part) for step in following):
        raise refusal("it is not one computation on the CPU")
    copies, updates = write_backs(part, following), {}
    for step in cast(list[fx.Node], following):
        old, new = step.all_input_nodes
        is_whole = old.op == "placeholder" and new in part.outputs and new not in updates
        if not is_whole or not all(node.meta["val"].is_contiguous() for node in (old, new)):
            raise refusal(f"it needs PyTorch for {fallback_for(step, 'it writes to a tensor that is not row-major')}")
        updates[new], part.inputs[old] = old, None
    return part, copies, updates
