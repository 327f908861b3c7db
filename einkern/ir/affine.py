"""Index arithmetic in one canonical form: a sum of terms, where `//` and `%` are as few and small as can be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache, reduce

from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Affine, Apply, Axis, Const, Expr, Extent, Symbol

_SAFE = 1 << 62  # identities of // and % hold only where nothing has overflowed


def index(value: Extent) -> Expr:
    return _constant(value) if isinstance(value, int) else value


@lru_cache(maxsize=4096)  # or else the common ones would be interned and dropped again all the time
def _constant(value: int) -> Expr:
    return Const(INT64.wrap(int(value)), INT64)


def extent(value: Extent) -> Extent:
    """The inverse of `index`: a plain int where the value is known."""
    return int(value.value) if isinstance(value, Const) else value


def terms(value: Extent) -> tuple[tuple[tuple[Expr, int], ...], int]:
    """Any integer as (terms with their coefficients, offset)."""
    if type(value) is Affine:
        return value.terms, value.offset
    if type(value) is Const:
        return (), int(value.value)
    return ((), value) if isinstance(value, int) else (((value, 1),), 0)


def combine(parts: Iterable[tuple[Extent, int]], offset: int = 0) -> Expr:
    """`offset + sum(part * factor)`."""
    total: dict[Expr, int] = {}
    for part, factor in parts:
        if type(part) is Axis:
            total[part] = total.get(part, 0) + factor
            continue
        inner, constant = terms(part)
        offset += constant * factor
        for term, coefficient in inner:
            total[term] = total.get(term, 0) + coefficient * factor
    if len(total) > 1 and (rejoined := _rejoin(total)):
        return combine(rejoined, offset)
    kept = [(term, wrapped) for term, factor in total.items() if (wrapped := INT64.wrap(factor))]
    if len(kept) > 1:
        kept.sort(key=lambda pair: _rank(pair[0]))
    return _of_canonical(tuple(kept), offset)


def shifted(value: Expr, distance: int) -> Expr:
    """`value + distance`, without a look at its terms."""
    parts, offset = terms(value)
    return _of_canonical(parts, offset + distance)


def add(*parts: Extent) -> Expr:
    return combine([(part, 1) for part in parts])


def subtract(left: Extent, right: Extent) -> Expr:
    return combine([(left, 1), (right, -1)])


def multiply(left: Extent, right: Extent) -> Expr:
    left, right = extent(left), extent(right)
    if isinstance(right, int):
        return combine([(left, right)])
    if isinstance(left, int):
        return combine([(right, left)])
    if not (is_symbolic(left) and is_symbolic(right)):
        return Apply("mul", (left, right), INT64)
    # A polynomial, so that extents that are equal are the same node however they were multiplied.
    (first, a), (second, b) = terms(left), terms(right)
    products = [(_monomial(x, y), m * n) for x, m in first for y, n in second]
    return combine([*products, (left, b), (right, a)], -a * b)


def is_symbolic(value: Expr) -> bool:
    """Whether `value` is a function of symbols alone."""
    return not (value.axes or value.reads or value.lanes > 1)


def floordiv(value: Expr, divisor: int) -> Expr:
    return _divide(value, divisor)[0]


def mod(value: Expr, divisor: int) -> Expr:
    return _divide(value, divisor)[1]


def quotient(value: Extent, divisor: int) -> Extent:
    """`value // divisor`, as an extent."""
    return value // divisor if isinstance(value, int) else extent(floordiv(value, divisor))


def cancelled(value: Extent, divisor: Extent) -> Extent | None:
    """`value / divisor`, if the divisor is one product of symbols that divides each term of the polynomial `value`."""
    (parts, offset), (below, rest) = terms(value), terms(divisor)
    if offset or rest or len(below) != 1:
        return None
    wanted, scale = Counter(_factors(below[0][0])), below[0][1]
    found = [(Counter(_factors(term)), factor) for term, factor in parts]
    if not all(wanted <= have and factor % scale == 0 for have, factor in found):
        return None
    return extent(combine([(product(*(have - wanted).elements()), factor // scale) for have, factor in found]))


def pieces(value: Extent, size: int) -> Extent:
    """How many pieces of `size` it takes to cover `value`."""
    return quotient(value + size - 1 if isinstance(value, int) else add(value, size - 1), size)


def product(*values: Extent) -> Extent:
    """Exact where all are known, however large."""
    total: Extent = math.prod(value for value in values if isinstance(value, int))
    for value in values:
        total = total if isinstance(value, int) else extent(multiply(total, value))
    return total


def greatest(value: Extent) -> int:
    return value if isinstance(value, int) else value.bounds[1]


def common_factor(value: Extent) -> int:
    """A number that always divides `value`: the value itself, but for its sign, where that is known."""
    parts, offset = terms(value)
    return math.gcd(offset, *(factor * math.prod(map(common_factor, _multiplied(term))) for term, factor in parts))


def coefficient(value: Expr, axis: Axis) -> int | None:
    """How far `value` moves for each step of `axis`, or None if that varies."""
    step = 0
    for term, factor in terms(value)[0]:
        if term is axis:
            step = factor
        elif axis in term.axes:
            return None
    return step


def as_division(value: Expr) -> tuple[str, Expr, int] | None:
    """(op, dividend, divisor) if `value` is a `//` or `%` by a positive constant."""
    if isinstance(value, Apply) and value.op in ("floordiv", "mod") and value.dtype is INT64:
        dividend, divisor = value.args
        if isinstance(divisor, Const) and divisor.value > 0:
            return value.op, dividend, int(divisor.value)
    return None


def cannot_overflow(*values: Expr) -> bool:
    return all(value.bounds[0] > -_SAFE and value.bounds[1] < _SAFE for value in values)


def _of_canonical(parts: tuple[tuple[Expr, int], ...], offset: int) -> Expr:
    if not parts:
        return index(offset)
    return parts[0][0] if len(parts) == 1 and parts[0][1] == 1 and offset == 0 else Affine(parts, INT64.wrap(offset))


def _multiplied(term: Expr) -> tuple[Expr, ...]:
    return term.args if isinstance(term, Apply) and term.op == "mul" else ()


def _rank(term: Expr) -> tuple[float, list[str]]:
    if isinstance(term, Axis):
        return term.serial, []
    return math.inf, [factor.name if isinstance(factor, Symbol) else "~" for factor in _factors(term)]


def _factors(term: Expr) -> list[Expr]:
    factors = []
    while isinstance(term, Apply) and term.op == "mul" and is_symbolic(term):
        term, last = term.args
        factors.append(last)
    return [term, *reversed(factors)]


def _monomial(left: Expr, right: Expr) -> Expr:
    return reduce(lambda a, b: Apply("mul", (a, b), INT64), sorted(_factors(left) + _factors(right), key=_rank))


def _divide(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    assert divisor > 0
    if divisor == 1:
        return value, index(0)
    whole, rest = _take_multiples(value, divisor)
    if not cannot_overflow(value, rest):
        return _opaque(value, divisor)
    low, high = (bound // divisor for bound in rest.bounds)
    if low == high:
        return add(whole, low), add(rest, -low * divisor)

    # (g*a + b) with 0 <= b < g, over g*d: b cannot carry.
    for common in sorted({math.gcd(factor, divisor) for _, factor in terms(rest)[0]} - {1}, reverse=True):
        coarse, fine = _take_multiples(rest, common)
        if fine.bounds[0] >= 0 and fine.bounds[1] < common:
            above, remainder = _divide(coarse, divisor // common)
            return add(whole, above), combine([(remainder, common), (fine, 1)])

    above, remainder = _opaque(rest, divisor)
    match as_division(rest):
        case "floordiv", inner, first if first * divisor < _SAFE:
            above = floordiv(inner, first * divisor)
        case "mod", inner, first if first % divisor == 0:
            remainder = mod(inner, divisor)
    return add(whole, above), remainder


def _opaque(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    args = (value, index(divisor))
    return Apply("floordiv", args, INT64), Apply("mod", args, INT64)


def _partner(dividend: Expr, divisor: int) -> Expr:
    """The `//` that goes with a `%` in canonical form. Unlike `floordiv`, it does not look deep into `dividend`."""
    match as_division(dividend):
        case "floordiv", inner, first if first * divisor < _SAFE:
            is_shallow = all(isinstance(term, Axis) for term, _ in terms(inner)[0])
            return floordiv(inner, first * divisor) if is_shallow else _opaque(inner, first * divisor)[0]
    return _opaque(dividend, divisor)[0]


def _take_multiples(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(whole, rest) such that `value == whole * divisor + rest`."""
    parts, offset = terms(value)
    whole = [(term, factor // divisor) for term, factor in parts if factor % divisor == 0]
    if not whole and 0 <= offset < divisor:
        return index(0), value
    rest = [(term, factor) for term, factor in parts if factor % divisor]
    return combine(whole, offset // divisor), combine(rest, offset % divisor)


def _rejoin(total: dict[Expr, int]) -> list[tuple[Extent, int]] | None:
    """Turns one `x // d * d + x % d` back into `x`."""
    for term, factor in total.items():
        match type(term) is Apply and as_division(term):
            case "mod", dividend, divisor if factor:
                partner = _partner(dividend, divisor)
                if total.get(partner) == factor * divisor:
                    others = [pair for pair in total.items() if pair[0] is not term and pair[0] is not partner]
                    return [*others, (dividend, factor)]
    return None
