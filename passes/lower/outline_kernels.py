"""
    %y = scf.execute_region { ... %x ... }      becomes      %y = memref.alloc()
                                                             call @kernel_0(%sizes..., %x, %y)

This is where values become memory. A kernel is a private function that reads its input buffers as tensors and
writes its results into the buffers that follow them. `@main` gains an argument for each of its results. A buffer's
type has the layout that its producer's `aicomp.layout` gives, or else is row-major.
"""

from mlir import ir
from mlir.dialects import func

from aicomp.dialects.body import size_value
from aicomp.dialects.context import IRError
from aicomp.dialects.function import Port, functions, input_ports, operations, output_ports, size_arguments, size_hints
from aicomp.dialects.linalg import read_nests
from aicomp.dialects.types import Buffer, get_attribute, set_attributes, symbol_count, type_of
from aicomp.passes.lower.dataflow import captured_values
from aicomp.passes.lower.regions import REGION, body_of, yielded
from aicomp.passes.lower.work import operation_count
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
        for value, memref in zip(inputs, memrefs, strict=False):
            flags = {"restrict": ir.UnitAttr.get()}
            renamed[value] = ir.Operation.create("bufferization.to_tensor", [value.type], [memref], flags).result
        *members, terminator = operations(body_of(region))
        terminator.erase()
        for op in members:
            block.append(op)
            _rename(op, renamed)
        for value, memref in zip(results, memrefs[len(inputs) :], strict=True):
            flags = {"writable": ir.UnitAttr.get()}
            ir.Operation.create("bufferization.materialize_in_destination", [], [value, memref], flags)
        func.ReturnOp([])
    return kernel


def _rename(op: ir.Operation, renamed: dict[ir.Value, ir.Value]) -> None:
    operands = op.operands
    for number, operand in enumerate(operands):
        if operand in renamed:
            operands[number] = renamed[operand]
    for region in op.regions:
        for block in region:
            for inner in operations(block):
                _rename(inner, renamed)


def _outline(main: func.FuncOp, kernels: dict[str, str], hints: tuple[int, ...]) -> None:
    old_sizes, inputs = size_arguments(main), input_ports(main)
    outputs = [(value, port) for value, port in output_ports(main) if not port.is_discarded]
    types = [size.type for size in old_sizes] + [port.buffer.to_ir() for _, port in (*inputs, *outputs)]
    roles: list[dict[str, ir.Attribute]] = [{}] * len(old_sizes) + [
        {"aicomp.weight" if port.is_weight else "aicomp.input": ir.UnitAttr.get()} for _, port in inputs
    ]
    roles += [{"aicomp.output": ir.UnitAttr.get()}] * len(outputs)
    caller = func.FuncOp(main.name.value, (types, []), ip=ir.InsertionPoint(main), loc=main.location)
    caller.arg_attrs = [ir.DictAttr.get(role) for role in roles]
    block = caller.add_entry_block()
    sizes = list(block.arguments)[: len(old_sizes)]
    buffers = dict(zip([value for value, _ in (*inputs, *outputs)], list(block.arguments)[len(sizes) :], strict=True))
    for region in operations(main.entry_block)[:-1]:
        if region.name in ("tensor.empty", "affine.apply"):  # A result with no elements.
            continue
        if region.name != REGION:
            raise IRError(region, "is in no kernel: every op must be in an scf.execute_region by now")
        reads = [value for value in captured_values(region) if value not in old_sizes]
        flops = sum(operation_count(generic.nest).evaluate(hints) for generic in read_nests(body_of(region)))
        moved = sum(type_of(v).size.evaluate(hints) * type_of(v).dtype.bytes for v in (*reads, *region.results))
        with ir.InsertionPoint(block), region.location:
            for outer, inner in zip(region.results, yielded(region), strict=True):
                if outer not in buffers:
                    buffers[outer] = _allocate(layout_of(inner), sizes)
            operands = [buffers[value] for value in (*reads, *region.results)]
            with ir.InsertionPoint(caller):
                kernel = _kernel(region, old_sizes, reads, operands)
            text = kernel.operation.get_asm(use_local_scope=True, print_generic_op_form=True, assume_verified=True)
            if text in kernels:
                kernel.erase()
            else:
                kernel.attributes["sym_name"] = ir.StringAttr.get(kernels.setdefault(text, f"kernel_{len(kernels)}"))
            call = func.CallOp([], kernels[text], [*sizes, *operands]).operation
        for name in region.attributes:
            if name.startswith("aicomp."):
                call.attributes[name] = region.attributes[name]
        set_attributes(call, outputs=len(region.results), flops=flops, bytes=moved)
    func.ReturnOp([], ip=ir.InsertionPoint(block))
    main.erase()


@define_pass
def outline_kernels(module: ir.Operation) -> None:
    """Make each fused region a function in destination-passing style, and equal ones the same function."""
    kernels: dict[str, str] = {}
    for function in functions(module):
        _outline(function, kernels, size_hints(module))
