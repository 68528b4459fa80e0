"""
    %y = scf.execute_region { ... %x ... }      becomes      %y = memref.alloc()
                                                             call @kernel_0(%sizes..., %x, %y)

This is where values become memory. A kernel is a private function that reads its input buffers as tensors and
writes its results into the buffers that follow them. `@main` gains an argument for each of its results. A buffer's
type has the layout that its producer's `aicomp.layout` gives, or else is row-major. Each result of an `scf.if` or
`scf.while` is one buffer, which the kernels inside write, so those ops are left with no results.
"""

from mlir import ir
from mlir.dialects import func, memref

from aicomp.dialects.body import size_value
from aicomp.dialects.context import IRError
from aicomp.dialects.control import CONTROL
from aicomp.dialects.function import Port, functions, input_ports, operations, output_ports, size_arguments, size_hints
from aicomp.dialects.linalg import read_nests
from aicomp.dialects.types import Buffer, get_attribute, set_attributes, symbol_count, type_of
from aicomp.passes.lower.calls import in_order
from aicomp.passes.lower.dataflow import captured_values
from aicomp.passes.lower.regions import REGION, body_of, rename_operands, yielded
from aicomp.passes.lower.work import bytes_touched, operation_count
from aicomp.passes.registry import define_pass


def layout_of(value: ir.Value) -> Buffer:
    """The buffer for what an op inside a kernel gives."""
    type, layout = type_of(value), get_attribute(value.owner.operation, "layout")
    return Buffer(type, *layout.over(type.shape)) if layout else Port(type).buffer


def _allocate(buffer: Buffer, sizes: list[ir.Value]) -> ir.Value:
    dynamic = [size_value(size, sizes) for size in buffer.tensor.shape if not size.is_constant]
    type = buffer.to_ir()
    symbols = sizes[: symbol_count([buffer.offset])]
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(dynamic), len(symbols)])}
    allocation = ir.Operation.create("memref.alloc", [type], [*dynamic, *symbols], segments)
    set_attributes(allocation, bytes=buffer.bytes)
    return allocation.result


def _kernel(
    region: ir.Operation, sizes: list[ir.Value], inputs: list[ir.Value], buffers: list[ir.Value]
) -> func.FuncOp:
    """A function with the region's body. `buffers` are those of its inputs and then of its results."""
    kernel = func.FuncOp("kernel", ([value.type for value in (*sizes, *buffers)], []), visibility="private")
    block = kernel.add_entry_block()
    renamed = dict(zip(sizes, block.arguments, strict=False))
    memrefs, results = list(block.arguments)[len(sizes) :], yielded(region)
    with ir.InsertionPoint(block):
        for value, buffer in zip(inputs, memrefs, strict=False):
            flags = {"restrict": ir.UnitAttr.get()}
            renamed[value] = ir.Operation.create("bufferization.to_tensor", [value.type], [buffer], flags).result
        *members, terminator = operations(body_of(region))
        terminator.erase()
        for op in members:
            block.append(op)
            rename_operands(op, renamed)
        for value, buffer in zip(results, memrefs[len(inputs) :], strict=True):
            flags = {"writable": ir.UnitAttr.get()}
            ir.Operation.create("bufferization.materialize_in_destination", [], [value, buffer], flags)
        func.ReturnOp([])
    return kernel


class _Outliner:
    """Writes a function on buffers in the place of one on tensors."""

    def __init__(self, main: func.FuncOp, kernels: dict[str, str], examples: tuple[int, ...]) -> None:
        self.kernels, self.examples, self.old_sizes = kernels, examples, size_arguments(main)
        inputs = input_ports(main)
        outputs = [(value, port) for value, port in output_ports(main) if not port.is_discarded]
        types = [size.type for size in self.old_sizes] + [port.buffer.to_ir() for _, port in (*inputs, *outputs)]
        roles: list[dict[str, ir.Attribute]] = [{}] * len(self.old_sizes) + [
            {"aicomp.weight" if port.is_weight else "aicomp.input": ir.UnitAttr.get()} for _, port in inputs
        ]
        roles += [{"aicomp.output": ir.UnitAttr.get()}] * len(outputs)
        self.caller = func.FuncOp(main.name.value, (types, []), ip=ir.InsertionPoint(main), loc=main.location)
        self.caller.arg_attrs = [ir.DictAttr.get(role) for role in roles]
        arguments = list(self.caller.add_entry_block().arguments)
        self.sizes, memrefs = arguments[: len(self.old_sizes)], arguments[len(self.old_sizes) :]
        # Also for each condition, its value.
        self.buffers = dict(zip([value for value, _ in (*inputs, *outputs)], memrefs, strict=True))
        self.homes = _homes(main.entry_block)
        self.outermost: ir.Operation | None = None  # The branch or loop that is being written.

    def buffer(self, value: ir.Value, layout: Buffer | None = None) -> ir.Value:
        """Every allocation is outside the branches and loops."""
        if value in self.homes:
            return self.buffer(self.homes[value])
        if value not in self.buffers:
            with ir.InsertionPoint(self.outermost or self.caller.entry_block):
                self.buffers[value] = _allocate(layout or Port(type_of(value)).buffer, self.sizes)
        return self.buffers[value]

    def write(self, source: ir.Block, block: ir.Block) -> None:
        for op in operations(source)[:-1]:
            with ir.InsertionPoint(block), op.location:
                if op.name == REGION:
                    self._call(op)
                elif op.name == "tensor.extract":
                    self.buffers[op.result] = memref.load(self.buffer(op.operands[0]), [])
                elif op.name in CONTROL:
                    self._control(op)
                elif op.name not in ("tensor.empty", "affine.apply"):  # A result with no elements.
                    raise IRError(op, "is in no kernel: every op must be in an scf.execute_region by now")

    def _control(self, op: ir.Operation) -> None:
        def conditions(user: ir.Operation) -> list[ir.Value]:
            return [self.buffers[user.operands[0]]] if user.name in ("scf.if", "scf.condition") else []

        written, outer = ir.Operation.create(op.name, [], conditions(op), regions=2), self.outermost
        self.outermost = outer or written
        for old, new in zip(op.regions, written.regions, strict=True):
            self.write(old.blocks[0], block := new.blocks.append())
            terminator = operations(old.blocks[0])[-1]
            ir.Operation.create(terminator.name, [], conditions(terminator), ip=ir.InsertionPoint(block))
        self.outermost = outer

    def _call(self, region: ir.Operation) -> None:
        reads = [value for value in captured_values(region) if value not in self.old_sizes]
        generics = read_nests(body_of(region))
        flops = sum(operation_count(generic.nest).evaluate(self.examples) for generic in generics)
        moved = sum(bytes_touched(value, generics, self.examples) for value in (*reads, *region.results))
        operands = [*map(self.buffer, reads), *map(self.buffer, region.results, map(layout_of, yielded(region)))]
        with ir.InsertionPoint(self.caller):
            kernel = _kernel(region, self.old_sizes, reads, operands)
        text = kernel.operation.get_asm(use_local_scope=True, print_generic_op_form=True, assume_verified=True)
        if text in self.kernels:
            kernel.erase()
        else:
            self.kernels[text] = f"kernel_{len(self.kernels)}"
            kernel.attributes["sym_name"] = ir.StringAttr.get(self.kernels[text])
        call = func.CallOp([], self.kernels[text], [*self.sizes, *operands]).operation
        for name in region.attributes:
            if name.startswith("aicomp."):
                call.attributes[name] = region.attributes[name]
        set_attributes(call, outputs=len(region.results), flops=flops, bytes=moved)


def _homes(block: ir.Block) -> dict[ir.Value, ir.Value]:
    """The values that live in the buffer of a branch's or a loop's result, each with that result."""
    homes: dict[ir.Value, ir.Value] = {}
    for op in in_order(block):
        if op.name not in CONTROL or not op.results:
            continue
        blocks = [region.blocks[0] for region in op.regions]
        ends = [list(operations(inner)[-1].operands)[-len(op.results) :] for inner in blocks]
        written, passed = ends, []
        if op.name == "scf.while":
            written, passed = [list(op.operands), ends[1]], [list(inner.arguments) for inner in blocks]
            if ends[0] != passed[0]:
                raise IRError(op, "must pass on the values that it carries unchanged from its test to its body")
        for values in written:
            is_own = [isinstance(value, ir.OpResult) and value not in homes for value in values]
            if not all(is_own) or len(set(values)) < len(values):
                raise IRError(op, "needs a value of its own for each result: copy those that have another home")
        for values in (*written, *passed):
            homes.update(zip(values, op.results, strict=True))
    return homes


@define_pass
def outline_kernels(module: ir.Operation) -> None:
    """Make each fused region a function in destination-passing style, and equal ones the same function."""
    kernels: dict[str, str] = {}
    for function in functions(module):
        outliner = _Outliner(function, kernels, get_attribute(module, "examples") or size_hints(module))
        outliner.write(function.entry_block, outliner.caller.entry_block)
        func.ReturnOp([], ip=ir.InsertionPoint(outliner.caller.entry_block))
        function.erase()
