"""How LLVM spells types, constants and names."""

import math
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from einkern.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType


class Value(NamedTuple):
    """An operand. It prints with its type, as most instructions want it."""

    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic spells it."""
        element = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def element_of(dtype: DType) -> str:
    """The type in a register. Half types are bit patterns: LLVM would call a library for their arithmetic."""
    return "i1" if dtype is BOOL else stored_element_of(dtype)


def stored_element_of(dtype: DType) -> str:
    return "float" if dtype is FLOAT32 else "double" if dtype is FLOAT64 else f"i{8 * dtype.size}"


def constant(number: float, element: str, lanes: int = 1) -> Value:
    """`number`, which `element` must hold exactly, in every lane."""
    text = _literal(number, element)
    return Value(text if lanes == 1 else f"splat ({element} {text})", element, lanes)


def constants(numbers: Sequence[float], element: str) -> Value:
    if len(numbers) == 1:
        return constant(numbers[0], element)
    listed = ", ".join([f"{element} {_literal(number, element)}" for number in numbers])
    return Value(f"<{listed}>", element, len(numbers))


def identifier(name: str) -> str:
    """Whatever a user typed, as letters, digits and underscores."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:48]
    return plain if plain[:1].isalpha() else f"_{plain}"


def comment(text: str) -> str:
    """Whatever a user typed, as one line of comment."""
    return "; " + re.sub(r"[^ -~]", "?", text)


def _literal(number: float, element: str) -> str:
    if element == "i1":
        return "true" if number else "false"
    if element[0] == "i":
        return str(int(number))
    if not math.isfinite(number):
        return "0x" + struct.pack(">d", math.nan if math.isnan(number) else number).hex().upper()
    text = repr(float(number))
    return text if "." in text else text.replace("e", ".0e")
