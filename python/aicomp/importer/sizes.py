"""PyTorch's symbolic sizes as our own expressions. Questions that they leave open are settled by guards."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from aicomp.dialects.array import Array, number
from aicomp.dtypes import DType
from aicomp.errors import UnsupportedError
from aicomp.symbolic import Expr, Shape, Size, ceil_divide, expr, product, symbol

TYPICAL_LENGTH = 48  # Three vectors. From here on, the best plan changes little.
TYPICAL_BATCH = 8  # Where no length varies. Planned for fewer rows, a product takes thrice as long on many.
_FLOAT_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: reduce(Array.__add__, terms),
    "Mul": lambda *factors: reduce(Array.__mul__, factors),
    "Max": lambda *values: reduce(Array.maximum, values),
    "Min": lambda *values: reduce(Array.minimum, values),
    "ToFloat": lambda value: value,
    "OpaqueUnaryFn_sqrt": lambda value: value.apply("sqrt"),
    "IntTrueDiv": Array.__truediv__,
    "FloatTrueDiv": Array.__truediv__,
    "Pow": lambda base, exponent: base.apply("pow", exponent),
    "FloatPow": lambda base, exponent: base.apply("pow", exponent),
}


class Sizes:
    """The run-time sizes of one module. Symbol `i` has the value of `sources[i]`, which is at least 1."""

    def __init__(self) -> None:
        self.sources: list[Any] = []
        self._environment: Any = None
        self._known: dict[Any, Expr] = {}

    @property
    def examples(self) -> list[int]:
        """The sizes of the call that is being compiled."""
        return [self._hint(source) for source in self.sources]

    def hints(self, inputs: Sequence[Shape]) -> list[int]:
        """The sizes to plan for. Small ones, as in a call that only warms up, are stretched: code that was planned for
        larger ones does well on them, but not the other way round. A size that only leads shapes is a batch."""
        for axes, typical in ((slice(1, None), TYPICAL_LENGTH), (slice(1), TYPICAL_BATCH)):
            numbers = {variable.number for shape in inputs for size in shape[axes] for variable in size.variables}
            if symbols := [self.sources[place] for place in numbers if self.sources[place].is_Symbol]:
                return self._stretched(symbols, typical)
        return self.examples

    def _stretched(self, symbols: Sequence[Any], typical: int) -> list[int]:
        """By one factor, and no further than keeps every size in its range."""
        values, examples = self._example_values(), self.examples
        positive = [size for size in self._known.values() if size.evaluate(examples) > 0]
        for factor in range(ceil_divide(typical, max(map(self._hint, symbols))), 1, -1):
            stretched = {**values, **{name: values[name] * factor for name in symbols}}
            hints = [int(sympy.sympify(source).xreplace(stretched)) for source in self.sources]
            is_in_range = all(stretched[name] <= self._environment.var_to_range[name].upper for name in symbols)
            if is_in_range and min(hints) > 0 and all(size.evaluate(hints) > 0 for size in positive):
                return hints
        return examples

    def integer(self, value: Any) -> Expr:
        if not isinstance(value, torch.SymInt):
            return expr(value)
        self._environment = value.node.shape_env
        return self._convert(value.node.expr)

    def shape(self, sizes: Iterable[Any]) -> Shape:
        """Axes of size 0 and 1 behave differently, so those are made constants, and no other axis is ever empty."""
        return tuple(self._axis(size) if isinstance(size, torch.SymInt) else expr(size) for size in sizes)

    def real(self, value: Any) -> Callable[[], Array]:
        """What computes a float that comes from sizes, as a float64 of rank 0."""
        self._environment = value.node.shape_env
        return self._real(value.node.expr)

    def holds(self, value: Size) -> bool:
        """Whether the size is not negative, in every call that the guards let through."""
        value = expr(value)
        if value.is_nonnegative() or (-value - 1).is_nonnegative():
            return value.is_nonnegative()
        return bool(self._traced(value) >= 0)

    def equal(self, first: Size, second: Size) -> bool:
        difference = expr(first) - second
        return not difference if difference.is_constant else bool(self._traced(difference) == 0)

    def fix(self, value: Size) -> int:
        """The size as a number, to which the guards then hold it."""
        return int(self._traced(expr(value)))

    def _traced(self, value: Expr) -> Any:
        nodes = [self._environment.create_symintnode(source, hint=self._hint(source)) for source in self.sources]
        return value.evaluate(nodes)

    def _hint(self, source: Any) -> int:
        return int(sympy.sympify(source).xreplace(self._example_values()))

    def _example_values(self) -> Any:
        return getattr(self._environment, "backed_var_to_val", None) or self._environment.var_to_val

    def _axis(self, size: Any) -> Expr:
        if size.node.hint < 2:
            return expr(int(size))
        if not size.node.expr.is_Atom:
            bool(size >= 1)
        return self.integer(size)

    def _convert(self, source: Any) -> Expr:
        if source not in self._known:
            exact = self._express(source)
            self._known[source] = self._fresh(source) if exact is None else exact
        return self._known[source]

    def _express(self, source: Any) -> Expr | None:
        if source.is_Integer:
            return expr(int(source))
        if not source.args or not all(operand.is_integer for operand in source.args):
            return None
        if source.is_Add or source.is_Mul:
            operands = [self._convert(operand) for operand in source.args]
            return sum(operands, start=expr(0)) if source.is_Add else product(operands)
        if isinstance(source, sympy.Pow | functions.PowByNatural) and source.args[1].is_Integer and source.args[1] > 0:
            return product([self._convert(source.args[0])] * int(source.args[1]))
        if isinstance(source, functions.FloorDiv | functions.Mod | functions.PythonMod):
            dividend, divisor = map(self._convert, source.args)
            if (divisor - 1).is_nonnegative():
                return dividend // divisor if isinstance(source, functions.FloorDiv) else dividend % divisor
        if isinstance(source, functions.Max | functions.Min):
            sign = 1 if isinstance(source, functions.Max) else -1
            for candidate in source.args:
                if all(self._least((candidate - other) * sign) >= 0 for other in source.args):
                    return self._convert(candidate)
        return None

    def _least(self, source: Any) -> Any:
        return self._environment.bound_sympy(source).lower

    def _fresh(self, source: Any) -> Expr:
        if self._least(source) >= 1 or self._environment.evaluate_expr(source >= 1):
            self.sources.append(source)
            return symbol(len(self.sources) - 1)
        self.sources.append(1 - source)
        return 1 - symbol(len(self.sources) - 1)

    def _real(self, source: Any) -> Callable[[], Array]:
        if source.is_number or source.is_integer:
            value = float(source) if source.is_number else self._convert(source)
            return lambda: number(value, DType.float64)
        if (function := _FLOAT_FUNCTIONS.get(type(source).__name__)) is None:
            raise UnsupportedError(f"the number {source} cannot be computed from the sizes")
        operands = [self._real(operand) for operand in source.args]
        return lambda: function(*[operand() for operand in operands])
