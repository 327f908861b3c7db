"""Interval arithmetic on integers. A result that may overflow gets the whole range of its type."""

from collections.abc import Sequence
from typing import Any

from einkern.ir.dtypes import INT64, DType

Interval = tuple[int, int]


def of_sum(terms: Sequence[tuple[Interval, int]], offset: int) -> Interval:
    low = high = offset
    for (least, greatest), factor in terms:
        low += factor * (least if factor > 0 else greatest)
        high += factor * (greatest if factor > 0 else least)
    return _fit((low, high), INT64)


def of_operator(op: str, args: Sequence[Interval], dtype: DType) -> Interval:
    return _fit(_exact(op, args) or dtype.limits, dtype)


def _exact(op: str, args: Sequence[Interval]) -> Interval | None:
    call: tuple[Any, ...] = (op, *args)
    match call:
        case "cast", (a, b):
            return a, b
        case "neg", (a, b):
            return -b, -a
        case "abs", (a, b):
            return max(a, -b, 0), max(-a, b)
        case "add", (a, b), (c, d):
            return a + c, b + d
        case "sub", (a, b), (c, d):
            return a - d, b - c
        case "mul", (a, b), (c, d):
            return _hull(a * c, a * d, b * c, b * d)
        case "floordiv", (a, b), (c, d) if c > 0:
            return _hull(a // c, a // d, b // c, b // d)
        case "mod", (a, b), (c, d) if c > 0:
            return 0, min(b, d - 1) if a >= 0 else d - 1
        case "floordiv" | "mod", (a, b), (0, d) if a >= 0:  # by 0, both give 0
            return 0, b if op == "floordiv" else min(b, d)
        case "and", (a, b), (c, d) if a >= 0 or c >= 0:
            return 0, min(high for low, high in args if low >= 0)
        case "shr", (a, b), (c, d) if c >= 0:
            return _hull(a >> c, a >> d, b >> c, b >> d)
        case "minimum", (a, b), (c, d):
            return min(a, c), min(b, d)
        case "maximum", (a, b), (c, d):
            return max(a, c), max(b, d)
        case "where", _, (a, b), (c, d):
            return min(a, c), max(b, d)
    return None


def _hull(*values: int) -> Interval:
    return min(values), max(values)


def _fit(interval: Interval, dtype: DType) -> Interval:
    low, high = dtype.limits
    return interval if low <= interval[0] and interval[1] <= high else dtype.limits
