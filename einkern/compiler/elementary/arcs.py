"""The inverses of the trigonometric functions. Each takes a small angle from a polynomial, and reflects it."""

import math

from einkern.compiler.elementary import coefficients as fitted
from einkern.compiler.elementary.terms import Term, apply, fma, pieces, polynomial, where, with_sign_of
from einkern.compiler.elementary.trigonometric import HALF_PI


def asin(x: Term) -> Term:
    is_steep, angle = _arcsine_parts(abs(x))
    return with_sign_of(where(is_steep, _short_of(1, angle + angle), angle), x)


def acos(x: Term) -> Term:
    is_steep, angle = _arcsine_parts(abs(x))
    steep = where(x < 0, _short_of(2, angle + angle), angle + angle)
    return where(is_steep, steep, _short_of(1, with_sign_of(angle, x)))


def atan2(y: Term, x: Term) -> Term:
    low, high = abs(y).at_most(abs(x)), abs(y).at_least(abs(x))
    ratio = low / high
    square = ratio * ratio
    angle = fma(square * ratio, polynomial(square, x.by_type(fitted.ATAN_FLOAT32, fitted.ATAN_FLOAT64)), ratio)
    angle = where(low.equals(high), where(high.equals(0), high, math.pi / 4), angle)  # two zeros or two infinities too
    points_left = x.bits < 0
    steep = _short_of(1, where(points_left, -angle, angle))
    return with_sign_of(where(abs(y) > abs(x), steep, where(points_left, _short_of(2, angle), angle)), y)


def _arcsine_parts(size: Term) -> tuple[Term, Term]:
    """Whether `size` is above 1/2; and then half of its arccosine, or otherwise its arcsine."""
    is_steep = size > 0.5
    square = where(is_steep, fma(size, -0.5, 0.5), size * size)
    sine = where(is_steep, apply("sqrt", square), size)
    excess = polynomial(square, size.by_type(fitted.ASIN_FLOAT32, fitted.ASIN_FLOAT64))
    return is_steep, fma(square * sine, excess, sine)


def _short_of(quarters: int, angle: Term) -> Term:
    """So many quarter turns, less `angle`."""
    high, low = pieces(quarters * HALF_PI, *[angle.fraction_bits + 1] * 2)
    return high - (angle - low)
