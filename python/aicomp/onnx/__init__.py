"""ONNX as a way in. Each operator is defined by PyTorch's, so a model is traced and compiled like any other."""

from aicomp.onnx.model import compile_file

__all__ = ["compile_file"]
