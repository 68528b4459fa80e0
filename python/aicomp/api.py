"""`compile` and `lower`."""

import importlib.util
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.export import ExportedProgram

from aicomp.exported import unpacked
from aicomp.frontend.calibration import calibrated
from aicomp.frontend.module import dispatcher_of, wrap
from aicomp.frontend.options import Options, Schedule
from aicomp.frontend.report import FallbackWarning

__all__ = ["FallbackWarning", "compile", "lower"]


def compile(
    model: Callable[..., Any] | ExportedProgram | str | os.PathLike[str],
    *,
    fallback: bool = True,
    target: str | None = None,
    disable: Iterable[str] = (),
    tune: bool | float = False,
    schedule: Schedule | None = None,
    weights: str | None = None,
    group_size: int | str | None = None,
    activations: str | None = None,
    calibration: Iterable[Any] | None = None,
    trust_addresses: bool | None = None,
    winograd: bool | None = None,
) -> Any:
    """A module or function that acts like `model`, and is compiled when it is first called.

    A compiled module shares the original's weights, attributes and hooks.

    Args:
        model: An `nn.Module`, a function of tensors, a `torch.export` program, or the path of a .pt2 or ONNX file.
        fallback: Whether what cannot be compiled runs in PyTorch. If not, it raises `UnsupportedError`.
        target: A processor to compile for, such as "cpu:haswell". By default, that of the tensors' device.
        disable: The names of optimisations to leave out.
        tune: Whether to search, by measuring, for faster schedules; or the seconds to search for. CPU only.
        schedule: What `explain(fast).schedule` gave after tuning, or a JSON file of it, to use without searching.
        weights: "int8" or "int4", to quantise the weights of matmuls, convolutions and embeddings for inference.
        group_size: How many weights share a scale, or "channel". By default a channel for int8, and 32 for int4.
        activations: "int8", to multiply in integers. It implies int8 weights.
        calibration: Sample inputs, each a tensor, a tuple of arguments or a dictionary of them. They fix the range of
            each activation, which is otherwise found at each call.
        trust_addresses: A promise that nothing writes to a weight through a raw address from before the latest call,
            which spares calls the search for such writes. It is the default only with `weights` or `activations`.
        winograd: Whether float32 convolutions on the CPU may use Winograd's algorithm, which is faster, but gives a
            small result the rounding error of large ones beside it. It too is the default only with those options.
    """
    options = Options.checked(
        fallback, target, disable, tune, schedule, weights, group_size, activations, None, trust_addresses, winograd
    )
    source: Any = unpacked(model)
    if isinstance(source, str | os.PathLike):
        if importlib.util.find_spec("onnx") is None:
            raise ModuleNotFoundError("compiling an ONNX file needs the onnx package: pip install onnx", name="onnx")
        from aicomp.onnx import compile_file

        compiled = compile_file(source, options)
        compiled._aicomp.options = calibrated(options, compiled._aicomp.model, calibration, compiled.model_arguments)
        return compiled
    _require_model(source, "compile")
    if getattr(source, "__name__", None) == "step":
        from aicomp.frontend.training.optimiser import CompiledStep, optimiser_behind

        if optimiser := optimiser_behind(source):
            return CompiledStep(source, optimiser, options)
    return wrap(source, calibrated(options, source, calibration))


def lower(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    target: str = "cpu",
    stage: str = "linalg",
    *,
    disable: Iterable[str] = (),
    schedule: Schedule | None = None,
    weights: str | None = None,
    group_size: int | str | None = None,
    activations: str | None = None,
    calibration: Iterable[Any] | None = None,
    trust_addresses: bool | None = None,
    winograd: bool | None = None,
) -> str:
    """The IR of `model(*inputs)` at one stage, as text. Nothing runs, so the target need not be present.

    Args:
        model: An `nn.Module`, or a function of tensors.
        inputs: A tuple of arguments.
        target: "cpu", "cpu:<LLVM processor>", "cuda" or "cuda:<chip>".
        stage: "graph", "linalg", "affine" (CPU) or "gpu" (CUDA), "llvm" or "asm".
        disable: The names of optimisations to leave out.
        schedule: A schedule from tuning.
        weights, group_size, activations, calibration, trust_addresses, winograd: As for `compile`.
    """
    from aicomp.frontend.capture.lower import lower_call

    _require_model(model := unpacked(model), "lower")
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs must be a tuple of the model's arguments, such as (x,), not a {type(inputs).__name__}")
    model = dispatcher.model if (dispatcher := dispatcher_of(model)) else model
    options = Options.checked(
        True, target, disable, False, schedule, weights, group_size, activations, None, trust_addresses, winograd
    )
    return lower_call(model, tuple(inputs), calibrated(options, model, calibration), stage)


def _require_model(model: Any, function: str) -> None:
    if not callable(model) or isinstance(model, type):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"aicomp.{function} takes an nn.Module or a function, not {found}")
