"""The CUDA driver: contexts, modules, launches and graphs, with every status checked."""

import ctypes
import weakref
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from aicomp.dtypes import DType
from aicomp.runtime.cuda_launches import Launch, TensorMap

try:
    from cuda.bindings import driver
except ImportError as error:
    raise ImportError("aicomp needs the package cuda-bindings to run on a GPU: pip install 'aicomp[cuda]'") from error

_TENSOR_MAP_BYTES = 128
_DATA_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "TFLOAT32"}
_LOG_BYTES = 4096


class CudaError(RuntimeError):
    """The driver refused a call."""


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which gives its status first."""
    if result[0]:
        reason = driver.cuGetErrorString(result[0])[1] or b"unknown error"
        raise CudaError(f"the CUDA driver reports {result[0].name}: {reason.decode()}")
    return result[1] if len(result) > 1 else None


class Context:
    """Makes a device's primary context, which PyTorch uses too, current in a `with` block."""

    def __init__(self, device: int) -> None:
        try:
            check(driver.cuInit(0))
        except RuntimeError as error:
            raise CudaError(f"aicomp found no working NVIDIA driver: {error}") from error
        self.handle = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(device))))

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self.handle))

    def __exit__(self, *exception: object) -> None:
        check(driver.cuCtxPopCurrent())


context_of = cache(Context)


def is_capturing(stream: int) -> bool:
    return bool(stream and check(driver.cuStreamIsCapturing(stream)))


def copy(destination: int, source: int, size: int, stream: int) -> None:
    check(driver.cuMemcpyDtoDAsync(destination, source, size, stream))


def synchronize(stream: int) -> None:
    check(driver.cuStreamSynchronize(stream))


class Module:
    """PTX that the driver has compiled. With `overlaps`, each kernel may start before the one before it ends."""

    def __init__(self, context: Context, code: bytes, shared_bytes: dict[str, int], overlaps: bool) -> None:
        self.overlaps, log = overlaps, bytearray(_LOG_BYTES)
        options = [driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            handle = check(driver.cuModuleLoadDataEx(code + b"\0", len(options), options, [log, len(log)]))
        except CudaError as error:
            error.add_note(log.partition(b"\0")[0].decode(errors="replace"))
            raise
        weakref.finalize(self, _unload, context, handle).atexit = False
        self.functions = {name: check(driver.cuModuleGetFunction(handle, name.encode())) for name in shared_bytes}
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for name, function in self.functions.items():
            check(driver.cuFuncSetAttribute(function, limit, shared_bytes[name]))

    def launch(self, launches: Sequence[Launch], stream: int) -> None:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        for number, launch in enumerate(launches):
            config, arguments = _shaped(driver.CUlaunchConfig(), launch), _Arguments(launch)
            config.hStream = stream
            if number and self.overlaps:
                config.attrs, config.numAttrs = [early], 1
            check(driver.cuLaunchKernelEx(config, self.functions[launch.function], arguments.address, 0))


def _unload(context: Context, module: Any) -> None:
    """After a failed kernel every call fails, and there is no caller here to tell."""
    if not driver.cuCtxPushCurrent(context.handle)[0]:
        driver.cuModuleUnload(module)
        driver.cuCtxPopCurrent()


class Graph:
    """Launches that are recorded once, and replayed by one call."""

    def __init__(self, module: Module, launches: Sequence[Launch]) -> None:
        self._module, self._nodes, graph = module, [], check(driver.cuGraphCreate(0))
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        edge = driver.CUgraphEdgeData()
        if module.overlaps:
            edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        connect = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)  # Its name before 13.0.
        for launch in launches:
            arguments = _Arguments(launch)
            self._nodes.append(check(driver.cuGraphAddKernelNode(graph, None, 0, self._parameters(launch, arguments))))
            if len(self._nodes) > 1:
                check(connect(graph, self._nodes[-2:-1], self._nodes[-1:], [edge], 1))
        self._executable = check(driver.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def _parameters(self, launch: Launch, arguments: "_Arguments") -> Any:
        parameters = _shaped(driver.CUDA_KERNEL_NODE_PARAMS(), launch)
        parameters.func, parameters.kernelParams = self._module.functions[launch.function], arguments.address
        return parameters

    def update(self, number: int, launch: Launch) -> None:
        """Replays that are already queued keep what they had."""
        arguments = _Arguments(launch)
        parameters = self._parameters(launch, arguments)
        check(driver.cuGraphExecKernelNodeSetParams(self._executable, self._nodes[number], parameters))

    def replay(self, stream: int) -> None:
        check(driver.cuGraphLaunch(self._executable, stream))


def _shaped(record: Any, launch: Launch) -> Any:
    record.gridDimX, record.blockDimX, record.sharedMemBytes = launch.blocks, launch.threads, launch.shared_bytes
    record.gridDimY = record.gridDimZ = record.blockDimY = record.blockDimZ = 1
    return record


class _Arguments:
    """The array of pointers to a kernel's arguments, which must live until the driver has copied them."""

    def __init__(self, launch: Launch) -> None:
        self._values = [
            _encode(each) if isinstance(each, TensorMap) else ctypes.c_int64(each) for each in launch.arguments
        ]
        self._pointers = (ctypes.c_void_p * len(self._values))(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._pointers)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@lru_cache(4096)
def _encode(tensor: TensorMap) -> Any:
    """This calls the driver itself, since cuda-bindings does not align its `CUtensorMap` as the driver asks."""

    def array(type: Any, values: Sequence[int]) -> Any:
        return (type * len(values))(*values)

    room = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    words = (ctypes.c_uint64 * (_TENSOR_MAP_BYTES // 8)).from_buffer(room, -ctypes.addressof(room) % _TENSOR_MAP_BYTES)
    data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[tensor.dtype]}")
    rank, lists = len(tensor.sizes), [array(ctypes.c_uint64, values) for values in (tensor.sizes, tensor.strides)]
    memory = (words, int(data_type), rank, ctypes.c_void_p(tensor.address), *lists)
    modes = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    options = (array(ctypes.c_uint32, tensor.steps or [1] * rank), *map(int, modes))
    if tensor.steps:
        corners = [array(ctypes.c_int, corner) for corner in (tensor.low, tensor.high)]
        status = _library().cuTensorMapEncodeIm2col(*memory, *corners, *tensor.box, *options)
    else:
        status = _library().cuTensorMapEncodeTiled(*memory, array(ctypes.c_uint32, tensor.box), *options)
    check((driver.CUresult(status),))
    span = sum((size - 1) * stride for size, stride in zip(tensor.sizes[1:], tensor.strides, strict=True))
    if span + tensor.sizes[0] * DType[tensor.dtype].bytes < 128 << 10 and check(driver.cuDriverGetVersion()) <= 13010:
        words[1] &= ~(1 << 21)  # These drivers set a bit that is right only for tensors of 128 KiB and more.
    return words
