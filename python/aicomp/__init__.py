"""A compiler for PyTorch models: `fast = aicomp.compile(module)`.

Importing this package loads neither PyTorch nor MLIR; each name brings in what it needs when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from aicomp.errors import CompileError, MismatchError, UnsupportedError

if TYPE_CHECKING:
    from aicomp.api import FallbackWarning, compile, lower
    from aicomp.distributed import split
    from aicomp.distributed.links import StageError
    from aicomp.explaining import explain
    from aicomp.explaining.checking import check
    from aicomp.explaining.profiler import profile_kernels
    from aicomp.extending import register_kernel, register_pass
    from aicomp.runtime.saved import load
    from aicomp.runtime.saved_file import LoadError
    from aicomp.saving import save

__all__ = [
    "CompileError",
    "FallbackWarning",
    "LoadError",
    "MismatchError",
    "StageError",
    "UnsupportedError",
    "check",
    "compile",
    "explain",
    "load",
    "lower",
    "profile_kernels",
    "register_kernel",
    "register_pass",
    "save",
    "split",
]
_HOMES = {
    **dict.fromkeys(["compile", "lower", "FallbackWarning"], "api"),
    **dict.fromkeys(["register_kernel", "register_pass"], "extending"),
    "explain": "explaining",
    "check": "explaining.checking",
    "profile_kernels": "explaining.profiler",
    "split": "distributed",
    "StageError": "distributed.links",
    "save": "saving",
    "load": "runtime.saved",
    "LoadError": "runtime.saved_file",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'aicomp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"aicomp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
