"""`register_kernel` and `register_pass`. Each applies to what is compiled while it lasts."""

import ctypes
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from mlir import ir

from aicomp import extensions, pipeline
from aicomp.dialects.array import Array
from aicomp.dialects.external import external_call
from aicomp.dialects.function import verify_graph
from aicomp.dialects.types import Tensor
from aicomp.extensions import Registration, UsersPass
from aicomp.frontend import private
from aicomp.importer.decompose import decompositions
from aicomp.importer.registry import CONVERTERS, Call, dtype_of, require
from aicomp.passes.registry import Pass

_KINDS = {"Tensor": None, "Optional[Tensor]": None, "int": int, "bool": int, "float": float, "number": float}
_OUR_SYMBOLS = re.compile(r"(main|prepare|barrier|read_clock|kernel_\d+|external_\d+)(_thread|_task\d+)?")
_built_in: dict[str, Any] = {}  # The converters that users' kernels have displaced.


def register_kernel(
    op: Any, function: Any, *, dtypes: Collection[torch.dtype] = (torch.float32,), parallel: bool = False
) -> Registration:
    """Makes compiled CPU code call a C function for an operator, in the place of any earlier one.

    The function takes the operator's arguments and then its results, and returns 0 unless it fails. A tensor is a
    dense, row-major `DLTensor *`, or NULL for None; an int or a bool is an `int64_t`; a float is a `double`.

    Args:
        op: An operator of `torch.ops`, or one from `torch.library.custom_op`.
        function: A ctypes function, such as `ctypes.CDLL("./libmine.so").softclip`.
        dtypes: The element types that it handles. A call with any other tensor runs as it did before.
        parallel: Whether every thread calls it, with two more `int64_t`s: its own number and the number of threads.
    """
    overload = _overload_of(op)
    if not isinstance(function, vars(ctypes)["_CFuncPtr"]):
        raise TypeError(f"a kernel is a ctypes function, such as ctypes.CDLL(path).name, not {function!r}")
    if not isinstance(dtypes, Collection) or not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise TypeError(f"dtypes must list PyTorch's types, as in [torch.float32], not {dtypes!r}")
    name, allowed = overload.name(), frozenset(dtypes)
    if _OUR_SYMBOLS.fullmatch(c_name := getattr(function, "__name__", re.sub(r"\W+", "_", name))):
        raise ValueError(f"compiled code has a function of its own named {c_name}: give yours another name")
    symbol = extensions.symbol_for(c_name, function)
    kinds = [_KINDS[str(argument.type)] for argument in overload._schema.arguments]
    built_in = _built_in.setdefault(name, CONVERTERS.get(name))

    def convert(call: Call, *arguments: Any) -> Any:
        tensors = [item for item in (*call.examples, *call.results) if isinstance(item, torch.Tensor)]
        fits = call.is_cpu and all(tensor.dtype in allowed and tensor.numel() != 0 for tensor in tensors)
        fits &= all(
            it is None or isinstance(it, Array) == (not kind) for it, kind in zip(arguments, kinds, strict=True)
        )
        if built_in and not fits:
            return built_in(call, *arguments)
        require(fits, f"its kernel takes CPU tensors of {', '.join(sorted(map(str, allowed)))} that are not empty")
        passed = [
            it.value if isinstance(it, Array) else kind(it) if kind and isinstance(it, int | float) else it
            for it, kind in zip(arguments, kinds, strict=True)
        ]
        require(all(isinstance(it, float) for it, k in zip(passed, kinds, strict=True) if k is float), "a float varies")
        types = [Tensor(call.sizes.shape(result.shape), dtype_of(result.dtype)) for result in call.results]
        results = [*map(Array, external_call(symbol, passed, types, parallel))]
        return results if len(results) > 1 else results[0]

    def install(converter: Any) -> None:
        CONVERTERS.pop(name, None)
        CONVERTERS.update({name: converter} if converter else {})
        decompositions.cache_clear()

    def undo() -> None:
        if CONVERTERS.get(name) is convert:
            del extensions.KERNELS[name]
            install(built_in)

    extensions.KERNELS[name] = repr((symbol, sorted(map(str, allowed)), bool(parallel)))
    install(convert)
    return Registration(undo)


def _overload_of(op: Any) -> Any:
    overload = getattr(op, "_opoverload", op)
    if isinstance(overload, private.OPERATORS) and not isinstance(overload, private.Operator):
        overload = getattr(overload, "default", overload)
    if not isinstance(overload, private.Operator):
        raise TypeError(f"register_kernel takes one overload of an operator, as in torch.ops.aten.add.Tensor: {op!r}")
    schema, fault = overload._schema, None
    if strangers := [argument for argument in schema.arguments if str(argument.type) not in _KINDS]:
        fault = f"its argument {strangers[0].name} is no tensor, int, float or bool"
    elif not schema.returns or any(str(result.type) != "Tensor" for result in schema.returns):
        fault = "it must return one or more tensors"
    elif any(item.alias_info for item in (*schema.arguments, *schema.returns)):
        fault = "it writes to an argument, or gives a view of one"
    elif overload._can_decompose():
        fault = "PyTorch defines it by other operators, which are all that aicomp sees"
    if fault:
        raise ValueError(f"{schema} cannot have a kernel: {fault}")
    return overload


def register_pass(
    run: Callable[[ir.Operation], None], *, after: str | None = None, before: str | None = None
) -> Registration:
    """Adds a function that changes a module in place to the pipeline. The disk cache is not used while it lasts.

    Args:
        run: The function, or a pass from `define_pass`.
        after: The name of a pass, or of a stage such as "graph", which is the default.
        before: Such a name, in the place of `after`.
    """
    if not callable(run):
        raise TypeError(f"a pass is a function of a module, not {run!r}")
    if after and before:
        raise ValueError("give only one of after and before")
    pipelines = pipeline.PIPELINES | pipeline.named_pipelines("cuda")
    anchors = {name.rpartition("-")[2] for name in pipelines}
    anchors |= {step.name for steps in pipelines.values() for step in steps if step.summary}
    if (anchor := before or after or "graph") not in anchors:
        raise ValueError(f"there is no pass or stage named {anchor!r}: the names are {', '.join(sorted(anchors))}")

    def checked(module: ir.Operation) -> None:
        run(module)
        module.verify()
        verify_graph(module)

    name = run.name if isinstance(run, Pass) else re.sub(r"\W+|_", "-", getattr(run, "__name__", "users-pass"))
    extensions.PASSES.append(added := UsersPass(Pass(name, "A user's pass.", checked), anchor, bool(before)))
    return Registration(lambda: extensions.PASSES.remove(added))
