"""exp, and the functions made from it. Each reduces its argument to `n log 2 + r` and takes a polynomial in r."""

import math
from fractions import Fraction

from einkern.compiler.elementary import coefficients as fitted
from einkern.compiler.elementary.terms import (
    Term,
    apply,
    exact_product,
    exact_sum,
    fma,
    pieces,
    polynomial,
    where,
    with_sign_of,
)

LOG_2 = sum((Fraction(2, odd * 3**odd) for odd in range(1, 80, 2)), Fraction())  # 2 atanh(1/3), to 125 bits


def exp(x: Term, tail: Term | None = None) -> Term:
    """exp(x + tail), for a `tail` of the size of a rounding error."""
    if x.has_avx512 and tail is None:
        return _exp_by_table(x)
    # 2^n is applied as two factors, which reaches subnormals and infinity. At the lower limit both are exactly
    # zero, so that masked logits raise no underflow, which Intel's cores handle in slow microcode.
    offset = 2 * x.exponent_bias
    holder, r = _reduce(x.at_least(-offset * math.log(2)).at_most(x.by_type(89, 710)), offset)
    if tail is not None:
        r += tail
    return _scaled(_exp_near_zero(r), holder)


def exp2(x: Term) -> Term:
    offset = 2 * x.exponent_bias
    x = x.at_least(-offset).at_most(x.exponent_bias + 1)
    holder = x + (x.rounder + offset)
    r = (x - (holder - (x.rounder + offset))) * math.log(2)
    return _scaled(_exp_near_zero(r), holder.bits)


def expm1(x: Term) -> Term:
    holder, r = _reduce(x.at_least(-40).at_most(x.by_type(89, 710)), x.exponent_bias - 1)
    half_scale = (holder << x.fraction_bits).bitcast(x.dtype)  # 2^n itself may overflow where the result does not
    half = fma(half_scale, _expm1_near_zero(r), half_scale - 0.5)
    return where(abs(x) < 2.0**-60, x, half + half)


def sigmoid(x: Term) -> Term:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (small + 1)


def tanh(x: Term) -> Term:
    size = abs(x).at_most(20)
    scale, fraction = _saturating_parts(size + size)
    grown = fma(scale, fraction, scale - 1)
    return with_sign_of(grown / (grown + 2), x)


def erf(x: Term) -> Term:
    if x.has_avx512:
        return with_sign_of(_erf_by_table(abs(x)), x)
    size = abs(x).at_most(x.by_type(4, 6))
    excess = polynomial(size, x.by_type(fitted.ERF_FLOAT32, fitted.ERF_FLOAT64))
    scale, fraction = _saturating_parts(-fma(size, excess, size))
    return with_sign_of(fma(-scale, fraction, 1 - scale), x)


def erfc(x: Term) -> Term:
    """exp(-x^2) times a slow quotient. The square and the quotient each carry their rounding error to the end."""
    size = abs(x).at_most(x.by_type(10.1, 27.3))
    square, square_tail = exact_product(size, size)
    holder, r = _reduce(-square, 2 * x.exponent_bias)

    u = size / (size + 3)
    excess = u * polynomial(u - 0.375, x.by_type(fitted.ERFC_FLOAT32, fitted.ERFC_FLOAT64))
    divisor, divisor_tail = exact_sum(size.at_least(0.5), size.at_most(0.5))
    inverse = 1 / divisor
    quotient = (excess + 0.5) * inverse
    product, product_tail = exact_product(quotient, divisor)
    quotient_tail = (((0.5 - product) + excess) - fma(quotient, divisor_tail, product_tail)) * inverse

    grown = _expm1_near_zero(r - square_tail)
    upper = _scaled(quotient + fma(quotient, grown, fma(quotient_tail, grown, quotient_tail)), holder)
    return where(x < 0, 2 - upper, upper)


def _reduce(x: Term, offset: int, precise: bool = True) -> tuple[Term, Term]:
    """An integer whose low bits are `n + offset`, and r. If not `precise`, r is off by about n rounding errors."""
    holder = fma(x, 1 / math.log(2), x.rounder + offset)
    n = holder - (x.rounder + offset)
    # The first of two pieces is short enough for its product with n to be exact without FMA.
    for piece in pieces(LOG_2, *x.by_type((16, 24), (41, 53))) if precise else [math.log(2)]:
        x = fma(n, -piece, x)
    return holder.bits, x


def _scaled(x: Term, holder: Term) -> Term:
    """x 2^n, where the low bits of `holder` are n plus twice the exponent's bias."""
    first = holder >> 1 << x.fraction_bits
    second = (holder << x.fraction_bits) - first
    return x * first.bitcast(x.dtype) * second.bitcast(x.dtype)


def _exp_near_zero(r: Term) -> Term:
    return polynomial(r, (1, *r.by_type(fitted.EXP_FLOAT32, fitted.EXP_FLOAT64)))


def _expm1_near_zero(r: Term) -> Term:
    return fma(r * r, polynomial(r, r.by_type(fitted.EXPM1_FLOAT32, fitted.EXPM1_FLOAT64)), r)


def _saturating_parts(x: Term) -> tuple[Term, Term]:
    """2^n and expm1(r), for a function that is flat wherever n is large."""
    holder, r = _reduce(x, x.exponent_bias, precise=False)
    return (holder << x.fraction_bits).bitcast(x.dtype), _expm1_near_zero(r)


def _exp_by_table(x: Term) -> Term:
    """Here n counts in 32nds. It needs no upper limit: the quadratic is positive whatever r comes to."""
    holder = fma(x, 1 / math.log(2), x.rounder / 32)
    n = holder - x.rounder / 32
    high, low = pieces(LOG_2, 24, 24)
    r = fma(n, -low, fma(n, -high, x))
    root = apply("lookup", holder, *[2 ** (step / 32) for step in range(32)])
    mantissa = fma(root * r, polynomial(r, fitted.EXP_32ND_FLOAT32), root)
    return where(x < -104, 0, apply("scale", mantissa, n))  # one masked instruction, so these lanes never underflow


def _erf_by_table(size: Term) -> Term:
    size = size.at_most(31 / 8)
    holder = size + size.rounder / 8
    columns = zip(*fitted.ERF_PIECES_FLOAT32, strict=True)
    return polynomial(size - (holder - size.rounder / 8), [apply("lookup", holder, *column) for column in columns])
