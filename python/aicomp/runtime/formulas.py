"""Formulas in the run-time sizes, as JSON data: a number, a symbol's name, or `[function, *operands]`.

The functions have the names that SymPy and PyTorch give them.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Formula = Any

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "ToFloat": float,
    "RoundToInt": round,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> Any:
    if isinstance(formula, list):
        return FUNCTIONS[formula[0]](*[evaluate(operand, sizes) for operand in formula[1:]])
    return sizes[formula] if isinstance(formula, str) else formula
