"""What the interpreter needs of the trace that it may be running in: to step outside it, and to branch within it.

The modules that trace are imported late, so that a model which is in the disk cache starts without them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode, _pop_mode_temporarily

from aicomp.errors import UnsupportedError
from aicomp.onnx.registry import require

Function = Callable[..., Sequence[Tensor]]


class DependsOnDataError(UnsupportedError):
    """A value that decides a shape is not known while tracing."""


@contextmanager
def outside_trace() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def is_active() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _recorder() -> Any:
    """There is none while Dynamo finds the shapes of the results, or under `torch.export`."""
    from aicomp.frontend.capture.recorder import Recorder

    return mode if isinstance(mode := _get_current_dispatch_mode(), Recorder) else None


@contextmanager
def _unrecorded() -> Iterator[None]:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with _pop_mode_temporarily() if _recorder() else disable_proxy_modes_tracing():
        yield


def note_source(file: str, line: int) -> None:
    """Says where the operators that follow come from, for `aicomp.explain` and for errors."""
    if recorder := _recorder():
        recorder.origin = {"stack_trace": f'File "{file}", line {line}'}


def cond(condition: Tensor, arms: Sequence[Function], operands: Sequence[Tensor]) -> list[Tensor]:
    """As `torch.cond`, which cannot be called from inside one of Dynamo's operators."""
    with _unrecorded():
        first, second = (arm(*operands) for arm in arms)
    _require_alike(first, second, "its condition depends on data, and its branches give different shapes")
    return _record(torch.ops.higher_order.cond, (condition, *map(_with_own_results, arms), tuple(operands)), first)


def while_loop(
    test: Callable[..., Tensor], step: Function, carried: Sequence[Tensor], others: Sequence[Tensor]
) -> list[Tensor]:
    with _unrecorded():
        following = step(*carried, *others)
    _require_alike(carried, following, "the number of its steps depends on data, and a shape changes between them")
    args = test, _with_own_results(step), _own(carried), tuple(others)
    return _record(torch.ops.higher_order.while_loop, args, following)


def _require_alike(first: Sequence[Any], second: Sequence[Any], reason: str) -> None:
    require(
        all(isinstance(value, Tensor) for value in (*first, *second)), "it hands on a sequence, and depends on data"
    )
    require(all((a.dtype, a.shape) == (b.dtype, b.shape) for a, b in zip(first, second, strict=True)), reason)


def _own(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """PyTorch's operators for control flow want values that are laid out alike, and that share no memory."""
    return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)


def _with_own_results(function: Function) -> Function:
    return lambda *operands: _own(function(*operands))


def _record(operator: Any, args: tuple[Any, ...], example: Sequence[Tensor]) -> list[Tensor]:
    from aicomp.frontend.capture import control
    from aicomp.frontend.capture.recorder import Recorder
    from aicomp.frontend.capture.retrace import Traced

    if (recorder := _recorder()) is None:
        return list(operator(*args))

    def trace(function: Callable[..., Any], operands: Sequence[Tensor]) -> Traced:
        inner, values = Recorder(inputs_overlap=True), [operand.detach() for operand in operands]
        inputs, inner.origin = [inner.add_input(value) for value in values], recorder.origin
        with inner:
            results = function(*values)
        return Traced(inner.finish(results if isinstance(results, tuple) else [results]), inputs, ())

    with _unrecorded():
        return list(control.record(recorder, fx.Graph().call_function(operator), args, _own(example), trace))
