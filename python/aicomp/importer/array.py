from aicomp.dialects.array import (
    Array,
    Operand,
    common_shape,
    concatenate,
    full,
    indices,
    number,
    offsets,
    positions,
    replace,
    where,
)

__all__ = [
    "Array",
    "Operand",
    "common_shape",
    "concatenate",
    "full",
    "indices",
    "number",
    "offsets",
    "positions",
    "replace",
    "where",
]
