"""
    call @step(%x, %new); call @read(%x, %y)      becomes      call @read(%x, %y)
                                                               call @step(%x, %new) {aicomp.overwrites}

Decides which of the module's `aicomp.updates` the caller may give the address of their input: `aicomp.in_place`.
The call that first writes such a result has to come after all that read the old values, and after all that can fail;
it is skipped if one did. So a call that fails has changed no input. `aicomp.after` says how many calls earlier the
last of those is, for `update-in-place` to put a barrier between the two.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from mlir import ir
from mlir.dialects import func

from aicomp.dialects import graph
from aicomp.dialects.function import operations, size_arguments
from aicomp.dialects.types import set_attributes
from aicomp.passes.cpu.update_in_place import may_overwrite
from aicomp.passes.lower.calls import Call, arguments, calls_in, entry_points, kernel_functions
from aicomp.passes.lower.dataflow import can_fail, update_pairs
from aicomp.passes.lower.kernels import KernelBody
from aicomp.passes.registry import define_pass, is_enabled


def _can_fail(kernel: KernelBody) -> bool:
    scatters = any(graph.producer(result, "scatter") for result in kernel.results)
    return scatters or any(can_fail(generic.nest) for generic in kernel.generics)


class _Order:
    def __init__(self, main: func.FuncOp, kernels: dict[str, KernelBody]) -> None:
        self.main, self.kernels, self.calls = main, kernels, calls_in(main)
        self.first_buffer = len(size_arguments(main))
        failing = {name for name, kernel in kernels.items() if _can_fail(kernel)}
        self.fallible = [call for call in self.calls if call.callee in failing]
        self.writers = {buffer: call for call in self.calls for buffer in call.outputs}
        self.readers: dict[ir.Value, list[Call]] = defaultdict(list)
        self.followers: dict[Call, set[Call]] = defaultdict(set)
        self.awaited: dict[Call, set[Call]] = defaultdict(set)  # What no result that it reads makes it wait for.
        for call in self.calls:
            for buffer in call.inputs:
                self.readers[buffer].append(call)
                if buffer in self.writers:
                    self.followers[self.writers[buffer]].add(call)

    def place(self, result: ir.Value, input: ir.Value) -> bool:
        """Moves the updates that lead to the result into its memory, and tells whether that can be the input's."""
        if result not in self.writers:
            return False
        first, merged = result, []
        while (base := self._base(first)) and base.type == result.type and self._base(base):
            if not isinstance(base, ir.OpResult) or not self._overwrite(base, first, ()):
                break
            merged.append(first := base)
        if is_in_place := self._overwrite(input, first, self.fallible):
            for buffer in (result, *merged):
                set_attributes(self.writers[buffer].operation, overwrites=True)
        for buffer in merged:
            buffer.replace_all_uses_with(result)
            buffer.owner.erase()
        return is_in_place

    def _base(self, buffer: ir.Value) -> ir.Value | None:
        """What the buffer is an update of."""
        if not (call := self.writers.get(buffer)):
            return None
        kernel = self.kernels[call.callee]
        op = graph.producer(kernel.results[0], "update")
        return op and call.inputs[kernel.arguments[op.input].arg_number - self.first_buffer]

    def _overwrite(self, old: ir.Value, new: ir.Value, earlier: Iterable[Call]) -> bool:
        """Orders the calls so that `new` can take the memory of `old`, if that is possible."""
        writer = self.writers[new]
        numbers = [number for number, buffer in enumerate(writer.inputs, self.first_buffer) if buffer == old]
        if not all(may_overwrite(self.kernels[writer.callee], writer.outputs.index(new), n) for n in numbers):
            return False
        awaited = {*earlier, *[reader for reader in self.readers[old] if reader is not writer]}
        pending, reached = [writer], {writer}
        while pending:
            if (call := pending.pop()) in awaited:
                return False
            pending += self.followers[call] - reached
            reached |= self.followers[call]
        self.awaited[writer] |= awaited
        for call in awaited:
            self.followers[call].add(writer)
        return True

    def apply(self) -> None:
        """Each call stays as early as it was, unless it has to wait."""
        numbers = {call: number for number, call in enumerate(self.calls)}
        missing = dict.fromkeys(self.calls, 0)
        for followers in self.followers.values():
            for call in followers:
                missing[call] += 1
        ready, end = [numbers[call] for call in self.calls if not missing[call]], operations(self.main.entry_block)[-1]
        positions: dict[Call, int] = {}
        while ready:
            call = self.calls[heapq.heappop(ready)]
            call.operation.move_before(end)
            positions[call] = len(positions)
            if awaited := self.awaited.get(call):
                set_attributes(call.operation, after=positions[call] - max(positions[other] for other in awaited))
            for follower in self.followers.get(call, ()):
                missing[follower] -= 1
                if not missing[follower]:
                    heapq.heappush(ready, numbers[follower])


@define_pass
def order_updates(module: ir.Operation) -> None:
    """Order the calls so that results can overwrite the inputs which they replace."""
    if not (pairs := update_pairs(module)) or not is_enabled(module, "update-in-place"):
        return
    main = next(function for function in entry_points(module) if function.name.value == "main")
    if any(len(op.regions) for op in operations(main.entry_block)):
        return
    order = _Order(main, {name: KernelBody(kernel) for name, kernel in kernel_functions(module).items()})
    results, inputs = arguments(main, "output"), arguments(main, "input", "weight")
    set_attributes(module, in_place=[result for result, input in pairs if order.place(results[result], inputs[input])])
    order.apply()
