"""sin, cos and tan. Each reduces its argument to a number of quarter turns and a remainder of at most an eighth."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

from einkern.compiler.elementary import coefficients as fitted
from einkern.compiler.elementary.terms import Term, apply, exact_product, exact_sum, fma, pieces, polynomial, where
from einkern.ir.dtypes import FLOAT32, FLOAT64

HALF_PI = Fraction(16 ** len(fitted.TWO_OVER_PI), int(fitted.TWO_OVER_PI, 16))
_DIGIT = 24  # bits; a float64 holds the sum of several products of two digits exactly
_DIGITS_OF_TWO_OVER_PI = [int(fitted.TWO_OVER_PI[at : at + 6], 16) for at in range(0, len(fitted.TWO_OVER_PI), 6)]


def sin(x: Term) -> Term:
    return _odd(x, _periodic(abs(x), partial(_sine, ahead=0)))


def cos(x: Term) -> Term:
    return _periodic(abs(x), partial(_sine, ahead=1))


def tan(x: Term) -> Term:
    return _odd(x, _periodic(abs(x), _tangent))


def _odd(x: Term, of_size: Term) -> Term:
    return (of_size.bits ^ x.sign_bit).bitcast(x.dtype)


def _periodic(size: Term, function: Callable[[Term, Term], Term]) -> Term:
    """`function` of the quarter turns in `size`, and the remainder."""
    is_huge = size > size.by_type(2.0**16, 2.0**20)
    return apply("rarely", is_huge, function(*_reduce_exactly(size)), function(*_reduce(size)))


def _tangent(quarters: Term, r: Term) -> Term:
    square = r * r
    tangent = fma(square * r, polynomial(square, r.by_type(fitted.TAN_FLOAT32, fitted.TAN_FLOAT64)), r)
    return where(((quarters + r.rounder).bits & 1).equals(0), tangent, -1 / tangent)


def _sine(quarters: Term, r: Term, ahead: int) -> Term:
    """sin((quarters + ahead) * pi / 2 + r)."""
    square = r * r
    sine = fma(square * r, polynomial(square, r.by_type(fitted.SIN_FLOAT32, fitted.SIN_FLOAT64)), r)
    cosine = polynomial(square, (1, *r.by_type(fitted.COS_FLOAT32, fitted.COS_FLOAT64)))
    quadrant = (quarters + (r.rounder + ahead)).bits
    negated = quadrant >> 1 << 8 * r.dtype.size - 1
    return (where((quadrant & 1).equals(0), sine, cosine).bits ^ negated).bitcast(r.dtype)


def _reduce(size: Term) -> tuple[Term, Term]:
    """Cody and Waite's method: subtracts multiples of pi / 2 one piece of it at a time."""
    quarters = apply("round", size * (2 / math.pi))
    if size.target.has_fma:
        working, widths = size.dtype, [size.fraction_bits + 1] * 3
    else:  # short pieces, whose products are exact
        working, widths = FLOAT64, size.by_type([33, 53], [33, 33, 33, 53])
    r = size.cast(working)
    for piece in pieces(HALF_PI, *widths):
        r = fma(quarters.cast(working), -piece, r)
    return quarters, r.cast(size.dtype)


def _reduce_exactly(size: Term) -> tuple[Term, Term]:
    """Payne and Hanek's method: long multiplication by 2 / pi, of only the columns near the point.

    Those above are whole turns. Enough are kept below for the float that lies nearest to a multiple of pi / 2.
    """
    length, columns, strides = size.by_type((2, 5, 3), (4, 7, 6))
    x = size.cast(FLOAT64)

    # Moves x down until it has one digit before the point, and the digits of 2 / pi up as far.
    window = [x.like(digit) for digit in [0] * length + _DIGITS_OF_TWO_OVER_PI + [0] * (1 << strides)]
    for stride in (1 << power for power in reversed(range(strides))):
        moves = x >= 2.0 ** (_DIGIT * stride)
        x = where(moves, x * 2.0 ** (-_DIGIT * stride), x)
        window = [where(moves, window[at + stride], window[at]) for at in range(length + columns + stride - 2)]
    digits = []
    for _ in range(length):
        digits.append(apply("floor", x))
        x = (x - digits[-1]) * 2.0**_DIGIT

    quarters = fraction = tail = x.like(0)
    for column in range(columns):
        products = x.like(0)
        for at, digit in enumerate(digits):
            products = fma(digit, window[column + length - 1 - at], products)
        fraction, error = exact_sum(fraction, products * 2.0 ** (-_DIGIT * column))
        whole = apply("round", fraction)
        quarters, fraction, tail = quarters + whole, fraction - whole, tail + error

    half_pi, half_pi_tail = pieces(HALF_PI, 53, 53)
    r = fraction * half_pi
    if size.dtype is not FLOAT32:
        r += exact_product(fraction, x.like(half_pi))[1] + fma(fraction, half_pi_tail, tail * half_pi)
    return fma(apply("floor", quarters * 0.25), -4, quarters).cast(size.dtype), r.cast(size.dtype)
