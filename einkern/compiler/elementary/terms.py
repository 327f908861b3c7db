"""Arithmetic notation for building expressions. Each operator is one node, so each rounds where it is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeAlias, TypeVar

from einkern.ir import build
from einkern.ir.dtypes import FLOAT32, INT32, INT64, DType
from einkern.ir.nodes import Expr
from einkern.ir.target import Target

Operand: TypeAlias = "Term | float"  # a number takes the type of the term beside it
T = TypeVar("T")


def _binary(op: str, swapped: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Term:
    def __init__(self, expr: Expr, target: Target) -> None:
        self.expr = expr
        self.dtype = expr.dtype
        self.target = target

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    equals, differs = _binary("eq"), _binary("ne")
    at_most, at_least = _binary("minimum"), _binary("maximum")

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __invert__(self) -> Term:
        return apply("not", self)

    def like(self, number: float) -> Term:
        return Term(build.const(number, self.dtype), self.target)

    def cast(self, dtype: DType) -> Term:
        return Term(build.cast(self.expr, dtype), self.target)

    def bitcast(self, dtype: DType) -> Term:
        return Term(build.bitcast(self.expr, dtype), self.target)

    def by_type(self, float32: T, float64: T) -> T:
        return float32 if self.dtype is FLOAT32 else float64

    @property
    def bits(self) -> Term:
        return self.bitcast(self.by_type(INT32, INT64))

    @property
    def fraction_bits(self) -> int:
        return self.by_type(23, 52)

    @property
    def exponent_bias(self) -> int:
        return self.by_type(127, 1023)

    @property
    def sign_bit(self) -> Term:
        return self.bits & self.bits.dtype.limits[0]

    @property
    def rounder(self) -> float:
        """Adding this to a small number rounds it to an integer, which the sum's low bits then hold."""
        return math.ldexp(1.5, self.fraction_bits)

    @property
    def has_avx512(self) -> bool:
        """Whether the operators that only AVX-512 has apply to this term."""
        return self.dtype is FLOAT32 and self.target.has_avx512


def apply(op: str, *args: Operand) -> Term:
    model = next(arg for arg in reversed(args) if isinstance(arg, Term))
    exprs = [(arg if isinstance(arg, Term) else model.like(arg)).expr for arg in args]
    return Term(build.apply(op, *exprs), model.target)


def fma(left: Operand, right: Operand, addend: Operand) -> Term:
    """Rounds the product too on a target without FMA."""
    return apply("fma", left, right, addend)


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    assert isinstance(chosen, Term) or isinstance(otherwise, Term)
    return apply("where", condition, chosen, otherwise)


def polynomial(x: Term, coefficients: Sequence[Operand]) -> Term:
    """Horner's rule; the lowest power comes first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def with_sign_of(magnitude: Term, x: Term) -> Term:
    return (magnitude.bits | x.sign_bit).bitcast(x.dtype)


def pieces(value: Fraction, *widths: int) -> list[float]:
    """Floats of so many significant bits each, whose sum is nearest to `value`."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        piece = round(value / unit) * unit
        result.append(float(piece))
        value -= piece
    return result


def exact_sum(large: Term, small: Operand) -> tuple[Term, Term]:
    """A sum and its rounding error. `large` must be zero or the greater in size, unless the sum is exact."""
    total = large + small
    return total, (large - total) + small


def exact_product(left: Term, right: Term) -> tuple[Term, Term]:
    """A product and its rounding error, barring overflow and underflow."""
    product = left * right
    if left.target.has_fma:
        return product, fma(left, right, -product)
    (a, b), (c, d) = _halves(left), _halves(right)
    return product, (((a * c - product) + a * d) + b * c) + b * d


def _halves(x: Term) -> tuple[Term, Term]:
    """Veltkamp's split into two numbers of half the precision, whose products are exact."""
    scaled = x * ((1 << x.fraction_bits // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high
