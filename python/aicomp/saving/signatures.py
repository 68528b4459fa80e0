"""What a kind of call takes and gives, as the JSON data of a saved model's manifest."""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from aicomp.errors import UnsupportedError
from aicomp.runtime import formulas


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"cannot save the model: {reason}")


class Leaf:
    """One result, within the tuples, lists and dictionaries that a model returns."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description


def structure(value: Any) -> dict[str, Any]:
    if isinstance(value, Leaf):
        return value.description
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return {"dict": [[key, structure(item)] for key, item in value.items()]}
    if isinstance(value, tuple | list):
        return {"list" if isinstance(value, list) else "tuple": [structure(item) for item in value]}
    raise refusal(f"it returns a {type(value).__name__}, and not tensors in tuples, lists and dictionaries")


def tensor(value: Tensor) -> dict[str, Any]:
    if value.dtype == torch.bfloat16:
        raise refusal("NumPy has no bfloat16: cast its arguments and results inside the model")
    return {"dtype": str(value.dtype).removeprefix("torch."), "shape": [formula(size) for size in value.shape]}


def conditions_on(arguments: Iterable[Tensor]) -> list[Any]:
    """All that tracing and importing took for granted about the sizes."""
    axes: list[Any] = [size for value in arguments for size in value.shape]
    sizes = [size.node for size in axes if isinstance(size, torch.SymInt)]
    symbols = sorted({symbol for size in sizes for symbol in size.expr.free_symbols}, key=str)
    if not symbols:
        return []
    if hidden := set(symbols).difference(size.expr for size in sizes):
        raise refusal(f"no axis of an argument has the size {hidden.pop()}")
    environment, conditions = sizes[0].shape_env, []
    assert environment
    for symbol in symbols:
        bounds = environment.var_to_range[symbol]
        conditions += [symbol >= max(2, bounds.lower)] + [symbol <= bounds.upper] * bool(bounds.upper.is_Integer)
    conditions += [environment.replace(guard.expr) for guard in environment.guards]
    return [condition for condition in dict.fromkeys(conditions) if condition is not sympy.true]


def formula(value: Any) -> formulas.Formula:
    value = sympy.sympify(value.node.expr if isinstance(value, torch.SymInt) else value)
    if value.is_Symbol:
        return str(value)
    if value.is_Integer or value.is_Float:
        return int(value) if value.is_Integer else float(value)
    if type(value).__name__ not in formulas.FUNCTIONS:
        raise refusal(f"a saved model cannot compute {value} from its sizes")
    return [type(value).__name__, *map(formula, value.args)]
