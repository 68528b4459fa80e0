"""
    func.func private @kernel_0(...) {aicomp.schedule = [...]} { linalg.generic ... }

becomes a declaration, and for each entry of its schedule

    gpu.module @kernels { llvm.func @kernel_0_0(...) {nvvm.kernel, aicomp.launch = {blocks = ..., ...}} { ... } }
"""

from mlir import ir
from mlir.dialects import func, gpu, llvm

from aicomp.dialects.types import set_attributes
from aicomp.passes.gpu.choose_schedules import Schedule, schedules_of
from aicomp.passes.gpu.kernel import Kernel, read_kernel
from aicomp.passes.gpu.kernels.block import SHARED_SYMBOL, Block
from aicomp.passes.gpu.kernels.hopper import SWIZZLE_BYTES
from aicomp.passes.gpu.kernels.maps import MapSchedule
from aicomp.passes.gpu.kernels.scatter import initial_copy
from aicomp.passes.gpu.kernels.thread import SHARED
from aicomp.passes.gpu.quick_math import with_quick_math
from aicomp.passes.lower.calls import kernel_functions
from aicomp.passes.registry import cuda_target_of, define_pass
from aicomp.symbolic import product
from aicomp.target import CudaTarget

NARROW_LIMIT = 1 << 30  # Offsets below this, and their sums, fit 32 bits.
_BY_VALUE = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64, nvvm.grid_constant}"


def _needs_wide_indices(kernel: Kernel) -> bool:
    sizes = [buffer.bytes // buffer.tensor.dtype.bytes for buffer in kernel.buffers.values()]
    for nest in [step.nest for step in kernel.steps]:
        sizes += [nest.type.size, product(nest.extents[nest.type.rank :])]
        sizes += [variable.expr for root in nest.roots for variable in root.variables if variable.kind == "s"]
    return not all(size.is_constant and size.constant < NARROW_LIMIT for size in sizes)


def _generate(name: str, kernel: Kernel, schedule: Schedule, target: CudaTarget) -> None:
    function = llvm.LLVMFuncOp(name, ir.TypeAttr.get(ir.Type.parse("!llvm.func<void ()>")))
    entry = function.body.blocks.append()
    with ir.InsertionPoint(entry):
        block = Block(entry, kernel, _needs_wide_indices(kernel), starts_early=target.capability >= 90)
        schedule.emit(block, kernel)
        block.finish()
        llvm.return_()
    signature = f"!llvm.func<void ({', '.join(str(argument.type) for argument in entry.arguments)})>"
    marks = [ir.Attribute.parse(_BY_VALUE if "tensor_map" in parameter else "{}") for parameter in block.parameters]
    attributes = {
        "function_type": ir.TypeAttr.get(ir.Type.parse(signature)),
        "arg_attrs": ir.ArrayAttr.get(marks),
        "gpu.kernel": ir.UnitAttr.get(),
        "nvvm.kernel": ir.UnitAttr.get(),
        "nvvm.maxntid": ir.DenseI32ArrayAttr.get([block.threads, 1, 1]),
    }
    if block.residents:
        attributes["nvvm.minctasm"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), block.residents)
    if block.cluster > 1:
        attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([block.cluster, 1, 1])
    for key, attribute in attributes.items():
        function.attributes[key] = attribute
    set_attributes(function.operation, launch=block.launch)


@define_pass
def generate_kernels(module: ir.Operation) -> None:
    """Write each kernel as the code of a GPU thread, in the nvvm, vector and scf dialects."""
    target, kernels = cuda_target_of(module), kernel_functions(module)
    module.attributes["gpu.container_module"] = ir.UnitAttr.get()
    body = gpu.GPUModuleOp("kernels", ip=ir.InsertionPoint(module.regions[0].blocks[0])).regions[0].blocks.append()
    with ir.InsertionPoint(body):
        memory, linkage = ir.Type.parse("!llvm.array<0 x i8>"), ir.Attribute.parse("#llvm.linkage<external>")
        llvm.GlobalOp(memory, SHARED_SYMBOL, linkage, addr_space=SHARED, alignment=SWIZZLE_BYTES)
        for name, function in kernels.items():
            kernel = with_quick_math(read_kernel(function))
            for number, schedule in enumerate(schedules_of(function)):
                is_copy = kernel.special and isinstance(schedule, MapSchedule)
                _generate(f"{name}_{number}", initial_copy(kernel) if is_copy else kernel, schedule, target)
            func.FuncOp(name, function.type, visibility="private", ip=ir.InsertionPoint(function))
            function.erase()
