"""Logarithms. Each splits its argument into `2^k (1 + f)` with a small f."""

import math
from fractions import Fraction

from einkern.compiler.elementary import coefficients as fitted
from einkern.compiler.elementary.exponential import LOG_2
from einkern.compiler.elementary.terms import Term, apply, exact_product, exact_sum, fma, pieces, polynomial, where
from einkern.ir.dtypes import FLOAT32, INT32

_LOG_10 = 3 * LOG_2 + sum(Fraction(2, odd * 9**odd) for odd in range(1, 40, 2))  # log(5/4) = 2 atanh(1/9)


def log(x: Term) -> Term:
    if x.has_avx512:
        mantissa = apply("mantissa", x)
        k, f = apply("exponent", x) - apply("exponent", mantissa), mantissa - 1
        return fma(k, math.log(2), fma(f * f, polynomial(f, fitted.LOG_OF_MANTISSA_FLOAT32), f))
    k, f = _split(x)
    return _with_edges(x, fma(k, math.log(2), _log1p_near_zero(f)))


def log2(x: Term) -> Term:
    k, f = _split(x)
    return _with_edges(x, fma(_log1p_near_zero(f), float(1 / LOG_2), k))


def log10(x: Term) -> Term:
    """The product of k with the first piece is exact, so a power of ten rounds to its exponent."""
    k, f = _split(x)
    high, low = pieces(LOG_2 / _LOG_10, *x.by_type((16, 24), (41, 53)))
    return _with_edges(x, fma(k, high, fma(_log1p_near_zero(f), float(1 / _LOG_10), k * low)))


def log1p(x: Term) -> Term:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded  # NaN at -1 and at infinity
    return where(x.equals(0), x, log(rounded) + where(lost.equals(lost), lost, 0))


def extended_log(x: Term) -> tuple[Term, Term]:
    """log(x) to about 64 bits, as the sum of two float64. The second means nothing where the first is not finite."""
    k, f = _split(x)
    divisor, divisor_tail = exact_sum(x.like(2), f)
    s = f / divisor
    product, product_tail = exact_product(s, divisor)
    s_tail = (((f - product) - product_tail) - s * divisor_tail) / divisor

    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    two_thirds, two_thirds_tail = pieces(Fraction(2, 3), 53, 53)
    cubic, cubic_tail = exact_product(cube, x.like(two_thirds))
    cubic_tail += fma(fma(square_tail, s, cube_tail), two_thirds, cube * two_thirds_tail)
    higher = cube * square * polynomial(square, fitted.ATANH_TAIL_FLOAT64)

    log_2, log_2_tail = pieces(LOG_2, 41, 53)
    total, tail = k * log_2, fma(k, log_2_tail, 2 * s_tail / (1 - square) + cubic_tail)
    for part in (s + s, cubic, higher):
        total, error = exact_sum(total, part)
        tail += error
    total, tail = exact_sum(total, tail)
    return _with_edges(x, total), tail


def _split(x: Term) -> tuple[Term, Term]:
    """k and f, with 1 + f between the roots of 1/2 and 2, for a positive finite x."""
    width = x.fraction_bits
    is_subnormal = x < 2.0 ** (1 - x.exponent_bias)
    bits = where(is_subnormal, x * 2.0**width, x).bits
    least = ((x.exponent_bias - 1) << width) + int((math.sqrt(2) - 1) * 2**width)
    above = bits - least
    mantissa = ((above & (1 << width) - 1) + least).bitcast(x.dtype)
    k = (above >> width).cast(INT32).cast(x.dtype)
    return k - where(is_subnormal, x.like(width), 0), mantissa - 1


def _log1p_near_zero(f: Term) -> Term:
    if f.dtype is FLOAT32:
        return fma(f * f, polynomial(f, fitted.LOG_FLOAT32), f)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    square = s * s
    return fma(s, fma(square, polynomial(square, fitted.ATANH_FLOAT64), -f), f)


def _with_edges(x: Term, ordinary: Term) -> Term:
    return where(x > 0, where(x < math.inf, ordinary, x), where(x.equals(0), x.like(-math.inf), math.nan))
