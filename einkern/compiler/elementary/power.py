"""Powers, with the special cases of C's `pow`."""

import math

from einkern.compiler.elementary.exponential import exp
from einkern.compiler.elementary.logarithm import extended_log, log
from einkern.compiler.elementary.terms import Term, apply, exact_product, fma, where, with_sign_of
from einkern.ir.dtypes import FLOAT32, FLOAT64


def float_power(x: Term, y: Term) -> Term:
    """The tracer has already turned the constant exponents that it can into products and roots."""
    has_no_real_root = (x < 0) & (x > -math.inf)
    size = _positive_power(abs(x), y)
    is_whole = apply("floor", y).equals(y)
    is_odd = is_whole & apply("floor", y * 0.5).differs(y * 0.5)
    result = where(has_no_real_root & ~is_whole, math.nan, where(is_odd, with_sign_of(size, x), size))
    return where(x.equals(1) | y.equals(0), 1, result)


def repeated_product(x: Term, count: int) -> Term:
    if count <= 1:
        return x if count else x.like(1)
    half = repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _positive_power(x: Term, y: Term) -> Term:
    """exp(y log x). Its error is the absolute error of that product, so the product is taken in more precision."""
    y = y.at_least(-(2.0**70)).at_most(2.0**70)  # no result changes, and infinity no longer meets log 1
    if x.dtype is FLOAT32:
        return exp(y.cast(FLOAT64) * log(x.cast(FLOAT64))).cast(FLOAT32)
    logarithm, logarithm_tail = extended_log(x)
    product, product_tail = exact_product(y, logarithm)
    return exp(product, where(abs(product) < 1000, fma(y, logarithm_tail, product_tail), 0))
