"""A compiler for PyTorch models: `fast = aicomp.compile(module)`.

Importing this package loads neither PyTorch nor MLIR; each name brings in what it needs when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from aicomp.errors import CompileError, UnsupportedError

if TYPE_CHECKING:
    from aicomp.api import FallbackWarning, compile, explain, lower

__all__ = ["CompileError", "FallbackWarning", "UnsupportedError", "compile", "explain", "lower"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'aicomp' has no attribute {name!r}")
    return getattr(importlib.import_module("aicomp.api"), name)


def __dir__() -> list[str]:
    return __all__
