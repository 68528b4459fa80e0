"""Records the ATen operators that run on fake tensors as a graph, decomposed and with writes turned into values.

In the graph, `meta["val"]` has the sizes and strides that eager PyTorch would give, and `meta["host"]` says why a
node has to run in PyTorch. Sizes appear among the arguments as they are, with no nodes of their own. The only
nodes that write to memory are host nodes, so any plan that keeps the nodes in order is right. A node is kept though
unused if it `has_effects` or `may_fail`, and it `is_irreversible` if the caller could tell that it has run.
"""

from __future__ import annotations

import operator as python_operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from aicomp import importer
from aicomp.frontend import devices, host
from aicomp.frontend.capture import backward, fakes, floats, refusals
from aicomp.frontend.capture.views import SPLITS, View, is_view

aten = torch.ops.aten

# Host nodes with this reason move data or choose a branch: they compute nothing, so they are no fallback.
BOOKKEEPING = "bookkeeping"


class UntraceableError(Exception):
    """The graph as a whole has to run in PyTorch."""

    def __init__(self, reason: str, stack_trace: str | None = None) -> None:
        super().__init__(reason)
        self.stack_trace = stack_trace


@dataclass(eq=False)
class _Entry:
    """What is known of one fake tensor."""

    tensor: Tensor
    node: fx.Node
    parent: _Entry | None = None  # For a view: what it is a view of,
    view: View | None = None  # and how.
    latest: _Entry | None = None  # For memory that was written to: the value that it now holds.
    replayed: tuple[_Entry, _Entry] | None = None  # For a view: a value of its root, and this view of that.
    is_input: bool = False
    writes_through: bool = False  # Writes go to memory at once, because something else may be looking.

    @property
    def root(self) -> _Entry:
        return self if self.parent is None else self.parent.root

    @property
    def is_invertible(self) -> bool:
        return self.parent is None or self.view is None or (self.view.is_invertible and self.parent.is_invertible)


class Recorder(fakes.TorchDispatchMode):
    """With `inputs_overlap`, a write to one input may change another, so it cannot wait until the end."""

    def __init__(self, inputs_overlap: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.origin: dict[str, Any] = {}  # The `meta` that says where new nodes come from.
        self.written_inputs: set[fx.Node] = set()
        self._inputs_overlap = inputs_overlap
        self._entries: dict[int, _Entry] = {}
        self._decompositions = backward.RULES | importer.decompositions()

    def add_input(self, value: Any, **meta: Any) -> fx.Node:
        node = self._node("placeholder", "input", (), {}, value)
        node.meta.update(meta)
        if isinstance(value, Tensor):
            self._entries[id(value)] = _Entry(value, node, is_input=True, writes_through=self._inputs_overlap)
        return node

    def add_constant(self, tensor: Tensor, is_literal: bool) -> Tensor:
        """Gives the fake that stands for a real tensor."""
        self.add_input(stand_in := _like(tensor), constant=tensor, is_literal=is_literal)
        return stand_in

    def finish(self, outputs: Sequence[Any]) -> fx.Graph:
        """Writes back to the inputs, and ends the graph."""
        for entry in list(self._entries.values()):
            if entry.is_input:
                self._write_back(entry)
        self._node("output", "output", (tuple(self._arguments(list(outputs))),), {}, None)
        self.graph.eliminate_dead_code(_must_stay)
        return self.graph

    def add_host_call(self, target: Any, args: Any, kwargs: Any, result: Any, reason: str, **meta: Any) -> Any:
        """Records a call that PyTorch will make, and that may have effects."""
        node = self.add_call(target, args, kwargs, result)
        node.meta.update(host=reason, has_effects=True, **meta)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func is aten._assert_tensor_metadata.default:
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        if func in SPLITS:
            return self._recording(SPLITS[func], *args, **kwargs)
        if fakes.is_composite(func) and (func not in self._decompositions or is_view(func)):
            return self._recording(func.decompose, *args, **kwargs)
        args, kwargs = fakes.tree_map_only(Tensor, self._fake, (args, kwargs))
        if "original_aten" not in self.origin and (refusal := refusals.why_refused(func, args, kwargs)):
            raise UntraceableError(refusal, self.origin.get("stack_trace"))
        if torch.Tag.inplace_view in func.tags:
            return self._change_view(func, args, kwargs)
        if written := fakes.written_arguments(func, args, kwargs):
            return self._mutate(func, args, kwargs, written)
        result = func(*args, **kwargs)
        if fakes.depends_on_data(result):
            raise UntraceableError(f"the result of {func} has a size or value that depends on data")
        if is_view(func):
            self._view(self._entries[id(args[0])], View(func, args[1:], kwargs), result)
        elif id(result) in self._entries:
            pass  # It returned an argument, as dropout does in eval mode.
        elif floats.has_floats(args, kwargs):
            self._compute_with_floats(func, args, kwargs, result)
        elif _tensors(result) or fakes.returns_nothing(func) or func.namespace != "aten":
            self._compute(func, args, kwargs, result)
        return result

    def _compute_with_floats(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        def as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
            with fakes.unrecorded():
                tensor = torch.empty((), dtype=dtype, device="cpu")
            self.add_call(host.scalar, (number, dtype), {}, tensor).meta["host"] = BOOKKEEPING
            return tensor

        value = self._recording(floats.with_tensors, func, args, kwargs, result, as_tensor)
        if value is None:
            self._compute(func, floats.compile_in(args), floats.compile_in(kwargs), result)
        else:
            self._store(value, result, set())

    def _recording(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _fake(self, tensor: Tensor) -> Tensor:
        """A real tensor that the graph holds on to is one more input."""
        if isinstance(tensor, fakes.FakeTensor):
            return tensor
        if id(tensor) not in self._entries:
            self._entries[id(tensor)] = self._entries[id(self.add_constant(tensor, is_literal=False))]
        return self._entries[id(tensor)].tensor

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor([1, 2])` gives new memory each time."""
        result: Tensor = aten.lift_fresh.default(tensor)
        if isinstance(tensor, fakes.FakeTensor):
            return result
        self.emit(aten.clone.default, (self.add_constant(tensor, is_literal=True),), {}, result)
        return result

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = fakes.new_node(self.graph, kind, target, args, kwargs)
        node.meta.update(self.origin, val=value)
        return node

    def _arguments(self, tree: Any) -> Any:
        return fakes.tree_map_only(Tensor, lambda tensor: self._read(tensor).node, tree)

    def add_call(self, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = self._node("call_function", target, self._arguments(args), self._arguments(kwargs), result)
        self._register(node, result)
        return node

    def _register(self, node: fx.Node, result: Any) -> None:
        if isinstance(result, Tensor):
            self._entries.setdefault(id(result), _Entry(result, node))
        elif isinstance(result, (tuple, list)):
            for position, item in enumerate(result):
                self._register(self._node("call_function", python_operator.getitem, (node, position), {}, item), item)

    def _read(self, tensor: Tensor) -> _Entry:
        if id(tensor := self._fake(tensor)) not in self._entries:
            raise UntraceableError("a tensor was made in a way that cannot be recorded")
        return self._value(self._entries[id(tensor)])

    def _value(self, entry: _Entry) -> _Entry:
        """What the tensor holds now, which differs from what made it if its memory was written to since."""
        latest = entry.root.latest
        if latest is None or entry.parent is None or entry.view is None:
            return latest or entry
        if entry.replayed is None or entry.replayed[0] is not latest:
            replayed = self._recording(entry.view.of, self._value(entry.parent).tensor)
            entry.replayed = latest, self._entries[id(replayed)]
        return entry.replayed[1]

    def _compute(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Records an operator that only reads its arguments."""
        if func in self._decompositions and not _why_no_tensor_fits(args, kwargs, result):
            args, kwargs = fakes.tree_map_only(Tensor, lambda tensor: self._read(tensor).tensor, (args, kwargs))
            if self._attempt(lambda: self._decompose(func, args, kwargs, result)):
                return
            for tensor in _tensors(result):
                self._entries.pop(id(tensor), None)
        self.emit(func, args, kwargs, result)

    def emit(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        node = self.add_call(func, args, kwargs, result)
        if reason := _why_no_tensor_fits(args, kwargs, result) or importer.why_unsupported(node):
            is_transfer = func is aten._to_copy.default and args[0].device != result.device
            node.meta["host"] = BOOKKEEPING if is_transfer else reason
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "host" in node.meta
        node.meta["has_effects"] = is_random or fakes.returns_nothing(func) or func.namespace not in ("aten", "prims")
        node.meta["may_fail"] = importer.may_fail(node)
        node.meta["is_irreversible"] = fakes.returns_nothing(func) and func.namespace != "aten"

    def _attempt(self, record: Callable[[], bool]) -> bool:
        """Keeps the nodes that are recorded if all can be compiled. One call to PyTorch is better than several."""
        last = next(iter(reversed(self.graph.nodes)), None)
        succeeded = record()
        added = []
        for node in reversed(self.graph.nodes):
            if node is last:
                break
            added.append(node)
        if succeeded and all("host" not in node.meta or node.target is host.scalar for node in added):
            return True
        for node in added:
            self.graph.erase_node(node)
        erased = set(added)
        self._entries = {key: entry for key, entry in self._entries.items() if entry.node not in erased}
        for entry in self._entries.values():
            entry.replayed = entry.replayed if entry.replayed and entry.replayed[1].node not in erased else None
        return False

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        outer = self.origin
        self.origin = {"original_aten": func, **outer}
        try:
            return self._recording(self._decompositions[func], *args, **kwargs)
        finally:
            self.origin = outer

    def _decompose(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        operands = {self._entries[id(tensor)].root for tensor in _tensors((args, kwargs))}
        pieces = self._decomposed(func, args, kwargs)
        if pieces is NotImplemented:
            return False
        for piece, tensor in zip(fakes.tree_leaves(pieces), fakes.tree_leaves(result), strict=True):
            if isinstance(tensor, Tensor):
                if not isinstance(piece, Tensor) or piece.shape != tensor.shape:
                    if tensor.numel() != 0:
                        return False
                    # On the CPU some results are empty, such as the mean that a batch norm in eval mode saves.
                    piece = self._recording(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)
                self._store(piece, tensor, operands)
        return True

    def _store(self, value: Tensor, label: Tensor, taken: set[_Entry]) -> _Entry:
        """Makes `label` stand for the value, in memory that no entry in `taken`, and no view, shares."""
        if value.dtype != label.dtype or value.device != label.device:
            value = self._recording(value.to, label.device, label.dtype)
        if not fakes.same_sizes(value.shape, label.shape):
            value = self._recording(value.expand, label.shape)
        entry = self._read(value)
        node = entry.node
        if entry.parent or entry.is_input or entry in taken or node.users or node.target is python_operator.getitem:
            self.emit(aten.clone.default, (value,), {}, label)
        else:
            node.meta["val"] = label
            self._entries[id(label)] = _Entry(label, node)
        taken.add(entry)
        return self._entries[id(label)]

    def _view(self, parent: _Entry, view: View, result: Tensor) -> None:
        func, root = view.operator, parent.root
        # This view may reach memory beyond the input, and its offset counts from the start of the storage.
        reaches_out = func is aten.as_strided.default and root.is_input
        if reaches_out:
            self._write_back(root)
            root.writes_through = True
        source = self._value(parent)
        args, found = (source.tensor, *view.args), []

        def decompose() -> bool:
            piece = self._decomposed(func, args, view.kwargs)
            found.append(self._entries.get(id(piece)))
            return found[0] is not None and found[0].root is source.root and _same_layout(piece, result)

        if func in self._decompositions and not reaches_out and self._attempt(decompose) and found[0]:
            node = found[0].node
        else:
            node = self._node("call_function", func, self._arguments(args), view.kwargs, result)
            if reaches_out or _why_no_tensor_fits(args, result) or importer.why_unsupported(node):
                node.meta["host"] = BOOKKEEPING
        entry = self._entries[id(result)] = _Entry(result, node, parent, view)
        if root.latest:
            # The node is a view of the root's latest value. Views of the memory itself are made again when needed.
            entry.replayed = root.latest, _Entry(twin := _like(result), node, source, view)
            self._entries[id(twin)] = entry.replayed[1]

    def _change_view(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """`x.unsqueeze_(0)` makes the name `x` stand for a view."""
        tensor: Tensor = args[0]
        entry, pure = self._entries[id(tensor)], fakes.pure_variant(func)
        if entry.is_input or not is_view(pure):
            raise UntraceableError(f"{func} changes the size or the memory of a tensor in place")
        entry.tensor = entry.node.meta["val"] = tensor.detach()
        self._entries[id(entry.tensor)] = entry
        func(*args, **kwargs)
        self._view(entry, View(pure, args[1:], kwargs), tensor)
        return tensor

    def _mutate(self, func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        values: list[Tensor] = []
        before = [tensor.shape for tensor in written]
        result = func(*args, **kwargs)
        if not all(fakes.same_sizes(tensor.shape, shape) for tensor, shape in zip(written, before, strict=True)):
            raise UntraceableError(f"{func} resizes its output")
        for tensor in written:
            root = self._entries[id(tensor)].root
            operands = [operand for operand in _tensors((args, kwargs)) if operand is not tensor]
            views = [operand for operand in operands if self._entries[id(operand)].root is root]
            if views and refusals.overlap_in_part(
                tensor, views, may_coincide=not fakes.output_names(func) or torch.Tag.pointwise in func.tags
            ):
                raise UntraceableError(f"{func} writes to memory that it also reads", self.origin.get("stack_trace"))

        def compute() -> bool:
            values.extend(self._new_values(func, args, kwargs, result))
            return len(values) == len(written)

        if not self._attempt(compute):
            return self._mutate_in_memory(func, args, kwargs, result, f"{func} writes in place, and has no kernel")
        for tensor, value in zip(written, values, strict=True):
            entry = self._entries[id(tensor)]
            if entry.root.writes_through or not entry.is_invertible:
                self._mutate_in_memory(aten.copy_.default, (tensor, value), {}, tensor, BOOKKEEPING)
            else:
                self._write(entry, value, is_fresh=func is not aten.copy_.default)
        return result

    def _new_values(self, func: Any, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
        """What an operator writes, recorded without writing it. The list is empty if that cannot be done."""
        if func is aten.copy_.default:
            return [args[1]]
        if func is aten._native_batch_norm_legit.default:
            *outputs, mean, variance = self._recording(aten._native_batch_norm_legit_functional.default, *args)
            for output, label in zip(outputs, result, strict=True):
                self._store(output, label, set())
            return [mean, variance]
        if (pure := fakes.pure_variant(func)) is None or torch.Tag.nondeterministic_seeded in func.tags:
            return []
        outputs = fakes.output_names(func)
        return _tensors(self._recording(pure, *args, **{k: v for k, v in kwargs.items() if k not in outputs}))

    def _write(self, entry: _Entry, value: Tensor, is_fresh: bool) -> None:
        label = _like(entry.tensor, dense=entry.parent is not None)
        stored = self._store(value, label, set() if is_fresh else {self._read(value)})
        if entry.parent and entry.view:
            whole = self._recording(entry.view.written, self._value(entry.parent).tensor, stored.tensor)
            self._write(entry.parent, whole, is_fresh=True)
        else:
            entry.latest = stored

    def _mutate_in_memory(self, func: Any, args: Any, kwargs: Any, result: Any, reason: str) -> Any:
        roots = [self._entries[id(tensor)].root for tensor in fakes.written_arguments(func, args, kwargs)]
        for root in (inputs := [root for root in roots if root.is_input]):
            self._write_back(root)
            self.written_inputs.add(root.node)
        return self.add_host_call(func, args, kwargs, result, reason, is_irreversible=bool(inputs))

    def _write_back(self, root: _Entry) -> None:
        if (latest := root.latest) is None:
            return
        root.latest = None
        self.written_inputs.add(root.node)
        operands = root.tensor, latest.tensor
        self.add_host_call(aten.copy_.default, operands, {}, root.tensor, BOOKKEEPING, is_irreversible=True)
        # Views that were made of a value must now show the memory.
        for entry in list(self._entries.values()):
            if entry.parent and entry.view and entry.root is root:
                entry.node = self._entries[id(self._recording(entry.view.of, entry.parent.tensor))].node


def _must_stay(node: fx.Node) -> bool:
    return bool(node.op != "call_function" or node.meta.get("has_effects") or node.meta.get("may_fail"))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in fakes.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _like(tensor: Tensor, dense: bool = False) -> Tensor:
    if dense:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _same_layout(first: Tensor, second: Tensor) -> bool:
    return fakes.same_sizes(first.shape, second.shape) and fakes.same_sizes(first.stride(), second.stride())


def _why_no_tensor_fits(*trees: Any) -> str | None:
    """Why no kernel can work on these tensors, whatever the operator."""
    tensors = _tensors(trees)
    if any(tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() for tensor in tensors):
        return "a tensor is sparse, or a conjugated or negated view"
    if strangers := {tensor.device.type for tensor in tensors}.difference(devices.KINDS):
        return f"there is no code generator for {strangers.pop()} tensors"
    # Single numbers on the CPU may be operands anywhere.
    results = {tensor.device for tensor in _tensors(trees[-1])}
    if len(results | {tensor.device for tensor in tensors if tensor.dim() or tensor.device.type != "cpu"}) > 1:
        return "its tensors are on different devices"
    return None
