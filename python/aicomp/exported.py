"""Programs from `torch.export`, and the .pt2 files that hold them, as modules."""

import os
import zipfile
from typing import Any

import torch

from aicomp.errors import CompileError


def read_program(path: str | os.PathLike[str]) -> torch.export.ExportedProgram:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):  # PyTorch would log a traceback before it says so.
            raise CompileError(f"{path} is not a file that torch.export.save wrote, or is damaged")
        file.seek(0)
        try:
            return torch.export.load(file)
        except Exception as error:
            raise CompileError(f"torch.export.load cannot read {path}: {error}") from error


def unpacked(model: Any) -> Any:
    """The module of a program or a .pt2 file, which refuses sizes that it was not exported for. Others are left."""
    if isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".pt2"):
        model = read_program(model)
    if not isinstance(model, torch.export.ExportedProgram):
        return model
    module = model.module()
    for layer in module.modules():
        layer.training = False  # Its operators are fixed, and its own `eval` raises an error.
    return module
