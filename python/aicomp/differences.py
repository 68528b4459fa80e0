"""How far one result is from another."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def tensors_in(result: Any) -> list[Tensor]:
    """In order, from tuples, lists, dictionaries and dataclasses. NumPy arrays count."""
    if isinstance(result, Tensor | np.ndarray):
        return [torch.as_tensor(result)]
    if isinstance(result, Mapping):
        result = list(result.values())
    elif dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    return [tensor for item in result for tensor in tensors_in(item)] if isinstance(result, tuple | list) else []


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over that of `expected`. It is infinite unless shapes, NaNs and infinities agree."""
    if actual.shape != expected.shape:
        return math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = (tensor.detach().to("cpu", wide) for tensor in (actual, expected))
    finite = expected.isfinite()
    if not torch.where(finite, actual.isfinite(), actual.isclose(expected, equal_nan=True)).all():
        return math.inf
    distance, length = (float(tensor.where(finite, 0).norm()) for tensor in (actual - expected, expected))
    return distance / length if length else distance
