"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "int", "float"]
    size: int  # bytes in memory
    limits: tuple[int, int] = (0, 0)  # least and greatest value; unused for floats

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_half(self) -> bool:
        return self.kind == "float" and self.size == 2

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is BFLOAT16:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name)
        return np.dtype(self.name)

    def wrap(self, value: int) -> int:
        """The value of this integer type that `value` overflows to."""
        low, high = self.limits
        return value if low <= value <= high else (value - low) % (high - low + 1) + low


def _signed(bits: int) -> DType:
    return DType(f"int{bits}", "int", bits // 8, (-(1 << bits - 1), (1 << bits - 1) - 1))


BOOL = DType("bool", "bool", 1, (0, 1))
UINT8 = DType("uint8", "int", 1, (0, 255))
INT8, INT16, INT32, INT64 = _signed(8), _signed(16), _signed(32), _signed(64)
FLOAT16 = DType("float16", "float", 2)
BFLOAT16 = DType("bfloat16", "float", 2)
FLOAT32 = DType("float32", "float", 4)
FLOAT64 = DType("float64", "float", 8)


def counting_to(greatest: int) -> DType:
    """The narrower of the types for positions that has `greatest`, and a larger value to stand for none."""
    return INT32 if greatest < INT32.limits[1] else INT64


DTYPES = {t.name: t for t in (BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)}
