"""Extents as plain data, so that a size that depends on symbols can be stored and worked out without the IR."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from einkern.ir import traverse
from einkern.ir.nodes import Affine, Apply, Const, Extent, Symbol

# An integer, or a list of steps [operator, *arguments], the last of which is the result. The arguments of
# "number" and "symbol" are literal, those of "sum" are an offset and [step, factor] pairs, and all others are steps.
Formula: TypeAlias = int | list[list[Any]]


_Functions = dict[str, Callable[..., int]]

FUNCTIONS: _Functions = {
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "minimum": min,
    "maximum": max,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "cast": int,
    "where": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}
_TYPICALLY: _Functions = {**FUNCTIONS, "mod": min}  # a remainder is not typically 0, though typical sizes are round


def can_spell(extent: Extent) -> bool:
    nodes = () if isinstance(extent, int) else traverse.subexpressions(extent)
    return all(not node.dtype.is_float and (not isinstance(node, Apply) or node.op in FUNCTIONS) for node in nodes)


def spell(extent: Extent, symbols: Sequence[object]) -> Formula:
    if isinstance(extent, int):
        return extent
    steps = {node: position for position, node in enumerate(traverse.subexpressions(extent))}
    formula: list[list[Any]] = []
    for node in steps:
        match node:
            case Const(number):
                formula.append(["number", number])
            case Symbol():
                formula.append(["symbol", symbols.index(node)])
            case Affine(terms, offset):
                formula.append(["sum", offset, *([steps[term], factor] for term, factor in terms)])
            case Apply(op, args):
                formula.append([op, *(steps[arg] for arg in args)])
    return formula


def value(extent: Extent, sizes: Mapping[Symbol, int]) -> int:
    return evaluate(spell(extent, list(sizes)), list(sizes.values()))


def typical(extent: Extent) -> int:
    """At the typical values of its symbols. What is dynamic never counts as empty or single."""
    if isinstance(extent, int):
        return extent
    if not extent.typically:
        sizes = {node: node.typical for node in traverse.symbols(extent)}
        extent.typically = max(evaluate(spell(extent, list(sizes)), list(sizes.values()), _TYPICALLY), 2)
    return extent.typically


def evaluate(formula: Formula, symbols: Sequence[int], functions: _Functions = FUNCTIONS) -> int:
    """Exactly, with no overflow."""
    if isinstance(formula, int):
        return formula
    values: list[int] = []
    for op, *args in formula:
        if op in ("number", "symbol"):
            values.append(args[0] if op == "number" else symbols[args[0]])
        elif op == "sum":
            values.append(args[0] + sum(values[step] * factor for step, factor in args[1:]))
        else:
            values.append(functions[op](*(values[step] for step in args)))
    return int(values[-1])


def typical_count(extents: Iterable[Extent]) -> int:
    return math.prod(map(typical, extents))
