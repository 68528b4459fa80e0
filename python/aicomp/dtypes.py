"""Element types, under the names that PyTorch and NumPy give them."""

from enum import Enum


class DType(Enum):
    """The value is the name of the type in MLIR."""

    bool = "i1"
    uint8 = "ui8"
    int8 = "i8"
    int16 = "i16"
    int32 = "i32"
    int64 = "i64"
    float16 = "f16"
    bfloat16 = "bf16"
    float32 = "f32"
    float64 = "f64"

    def __init__(self, spelling: str) -> None:
        self.bits = int(spelling.lstrip("uibf"))
        self.bytes = (self.bits + 7) // 8
        self.is_float = "f" in spelling
        self.is_signed = spelling not in ("i1", "ui8")

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are keys of hot tables.

    def __repr__(self) -> str:
        return self.name

    @property
    def widened(self) -> "DType":
        """The type that arithmetic on it is done in."""
        return DType.float32 if self.is_float and self.bits == 16 else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return float("-inf"), float("inf")
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_signed else (0, (1 << self.bits) - 1)
