"""Tells when TorchDynamo is tracing for aicomp. Our corrections to it apply only then."""

import logging
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from torch._dynamo import config, convert_frame, pgo


@dataclass
class Work:
    """Dynamo's work for one compiled model."""

    settings: Callable[[], AbstractContextManager[Any]] = nullcontext  # In force while a frame is traced.
    on_error: Callable[[str], None] | None = None  # Hears of the frames that cannot be traced.
    sizes: dict[Any, Any] = field(default_factory=lambda: defaultdict(pgo.CodeState))  # Those seen, for each function.
    is_whole_call: bool = False  # Its bytecode will run outside Dynamo's dispatch.


_AS_BACKEND = Work()  # Under `torch.compile`, whose settings, record of sizes and logs stay the user's.
_current: ContextVar[Work | None] = ContextVar("current", default=None)


@contextmanager
def working(work: Work | None) -> Iterator[None]:
    token = _current.set(work)
    try:
        yield
    finally:
        _current.reset(token)


def is_whole_call() -> bool:
    return (work := _current.get()) is not None and work.is_whole_call


def corrects(owner: Any, name: str, may_be_missing: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function that stands in for one of Dynamo's, and is given that one first.

    `owner` is a class, a module or a dictionary, or None if this version of PyTorch has no such thing.
    Only some versions have a function that `may_be_missing`.
    """

    def install(correction: Callable[..., Any]) -> Callable[..., Any]:
        if owner is None or (may_be_missing and not hasattr(owner, name)):
            return correction
        original = owner[name] if isinstance(owner, dict) else getattr(owner, name)

        @wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            return correction(original, *args, **kwargs) if _current.get() else original(*args, **kwargs)

        if isinstance(owner, dict):
            owner[name] = either
        else:
            setattr(owner, name, either)
        return correction

    return install


def _compile_frame(*args: Any, **kwargs: Any) -> Any:
    """Changing the settings around each call instead would cost more than a small model does."""
    work = _current.get() or (_AS_BACKEND if any(map(_is_our_backend, args)) else None)
    if work is None:
        return _dynamo_compile_frame(*args, **kwargs)
    # Or it would not notice two weights being tied.
    with working(work), config.patch(skip_no_tensor_aliasing_guards_on_parameters=False), work.settings():
        return _dynamo_compile_frame(*args, **kwargs)


def _is_our_backend(value: Any) -> bool:
    """Dynamo wraps a backend in several layers."""
    owner = value.__self__ if isinstance(value, types.MethodType) else value
    for name in ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"):
        if (inner := getattr(owner, name, None)) is not None:
            return _is_our_backend(inner)
    return isinstance(value, types.FunctionType) and value.__module__ == "aicomp.frontend.backend"


@corrects(pgo, "get_code_state")
def _sizes_seen(dynamos: Callable[[], Any]) -> Any:
    """Dynamo would make a size symbolic because it differs between two models."""
    work = _current.get()
    return dynamos() if work is None or work is _AS_BACKEND else work.sizes


def _keep_quiet(record: logging.LogRecord) -> bool:
    """Dynamo logs pages of its own stack for a graph break or a bad input. `explain`, or eager's error, says more."""
    work = _current.get()
    if work is None or work is _AS_BACKEND or record.levelno < logging.WARNING:
        return True
    if work.on_error and record.exc_info and record.name == convert_frame.__name__:
        work.on_error(str(record.exc_info[1]).strip().partition("\n\n")[0])
    return False


for _logger in (convert_frame.__name__, "torch._dynamo.variables.tensor", "torch._subclasses.fake_tensor"):
    logging.getLogger(_logger).addFilter(_keep_quiet)
_dynamo_compile_frame, convert_frame._compile = convert_frame._compile, _compile_frame
