"""The ops that are functions of their operands. Each takes the op, and then an array for each operand."""

import operator

import numpy as np
import torch

from gpu.emulator.memory import DTYPES, convert, from_bytes, to_bytes


def unsigned(values):
    return values if values.dtype == bool else values.view(f"u{values.itemsize}")


def _signed(values):
    return -values.astype(np.int8) if values.dtype == bool else values


def _truncated(x, y):
    y = np.where(y == 0, 1, y)
    return (x - np.fmod(x, y)) // y


def _on_unsigned(function):
    return lambda x, y: function(unsigned(x), unsigned(y))


def _by_torch(name):
    return lambda *operands: getattr(torch, name)(*[torch.from_numpy(np.array(each)) for each in operands]).numpy()


_NAMES = {"absf": "abs", "powf": "pow", "roundeven": "round"}
_MATH = "exp exp2 expm1 log log2 log10 log1p erf erfc sqrt floor ceil trunc sin cos tan asin acos atan sinh cosh tanh"
_MATH += " asinh acosh atanh atan2 copysign absf powf roundeven"
_FUNCTIONS = {
    **{f"math.{name}": _by_torch(_NAMES.get(name, name)) for name in _MATH.split()},
    **{f"arith.{name}{kind}": getattr(operator, name) for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}": np.asarray for name in ("extf", "truncf", "sitofp", "fptosi")},
    "math.fma": lambda x, y, z: x.astype(np.float64) * y + z,
    "arith.divf": operator.truediv,
    "arith.remf": np.fmod,
    "arith.negf": operator.neg,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.divsi": _truncated,
    "arith.remsi": np.fmod,
    "arith.divui": _on_unsigned(operator.floordiv),
    "arith.remui": _on_unsigned(operator.mod),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.shrui": _on_unsigned(operator.rshift),
    "arith.extsi": _signed,
    "arith.extui": unsigned,
    "arith.uitofp": unsigned,
    "llvm.ptrtoint": np.asarray,
    "llvm.addrspacecast": np.asarray,
    "llvm.inline_asm": np.asarray,
    "nvvm.convert.float.to.tf32": lambda x: (np.ascontiguousarray(x).view(np.int32) + 0x1000) & ~0x1FFF,
}
_INTRINSICS = {"ex2": np.exp2, "div": operator.truediv, "rcp": np.reciprocal}
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_INTEGER_TESTS = (operator.eq, operator.ne, *_ORDERS, *map(_on_unsigned, _ORDERS))
_FLOAT_TESTS = {1: operator.eq, 2: operator.gt, 3: operator.ge, 4: operator.lt, 5: operator.le, 13: operator.ne}
_FLOAT_TESTS[14] = lambda x, y: np.isnan(x) | np.isnan(y)


def _select(op, condition, x, y):
    return np.where(
        condition.reshape(len(condition), *[1] * (x.ndim - 1)) if condition.ndim < x.ndim else condition, x, y
    )


def _bitcast(op, value):
    result = from_bytes(to_bytes(value.reshape(len(value), -1), op.operand_elements[0]), op.element)
    return result if op.width > 1 else result[:, 0]


def _insert(op, whole, part):
    result = whole.copy()
    result[:, op["position"][0]] = part
    return result


def _typed(function):
    return lambda op, *operands: convert(np.asarray(function(*operands)), op.element)


PURE = {
    **{name: _typed(function) for name, function in _FUNCTIONS.items()},
    "arith.trunci": lambda op, x: (x & 1 if op.element == "i1" else x).astype(DTYPES[op.element]),
    "arith.cmpi": lambda op, x, y: _INTEGER_TESTS[op["predicate"]](x, y),
    "arith.cmpf": lambda op, x, y: _FLOAT_TESTS[op["predicate"]](x, y),
    "arith.select": _select,
    "arith.bitcast": _bitcast,
    "llvm.bitcast": _bitcast,
    "llvm.call_intrinsic": lambda op, *operands: _INTRINSICS[op["intrin"].split(".")[2]](*operands),
    "llvm.extractvalue": lambda op, whole: whole[:, op["position"][0]],
    "llvm.insertvalue": _insert,
    "vector.extract": lambda op, whole: whole[:, op["static_position"][0]],
    "vector.from_elements": lambda op, *parts: np.stack(parts, axis=1),
    "vector.broadcast": lambda op, part: np.repeat(part[:, None], op.width, axis=1),
}
