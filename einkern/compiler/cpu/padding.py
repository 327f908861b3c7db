"""A contraction skips the terms that its padding makes zero: over an image of 7 by 7, a fifth of 3 by 3 taps.

    for r, s, c:                                 for r, s:
        for q in tile:                               if p + r - 1 is outside x: pass
            y[q] += x[p+r-1, q+s-1, c] * w[...]      elif s - 1 is: for c: for q in tile[1:]: y[q] += ...
                                                     else: for c: for q in tile: y[q] += ...

Zero times an infinity is NaN. So it first adds up the terms as the padding makes them, and skips only if that is 0.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import TypeAlias

from einkern.compiler import costs
from einkern.compiler.measures import is_static, length, volume
from einkern.compiler.nests import Nest, fused_operator, loops_within
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import BOOL, INT64
from einkern.ir.nodes import Apply, Axis, Expr, Load, Stage, in_order

_DEPTH = 10  # how far into a factor to look
_MOST_DIMENSIONS = 3  # each triples the copies of the innermost loop

Edge: TypeAlias = Mapping[Axis, int]  # the points of a tile that have these values


def find_padding(nest: Nest) -> Iterator[tuple[tuple[Expr, ...], Stage]]:
    """For each factor whose padding is worth skipping: the tests that fail there, and the sum of such terms."""
    reduction = nest.reduction
    if not (reduction and nest.reuses and fused_operator(reduction) and nest.tile.vector in nest.axes):
        return
    if nest.stops or loops_within([reduction.body]):
        return
    for factor in reduction.body.operands[:2]:
        tests = tuple(test for test in _inside(factor) if _is_worth_testing(test, nest))
        if sum(1 / volume(test.axes) for test in tests) >= costs.SKIPPED_SHARE:
            term = traverse.replace(reduction.body, {factor: build.const(0, factor.dtype)})
            if term.axes:
                yield tests, Stage((), in_order(term.axes), "add", term)


def _inside(factor: Expr, depth: int = _DEPTH) -> list[Expr]:
    """Where any of these fails, `factor` is zero."""
    match factor:
        case Load(tensor, subscripts, True):
            return _conjuncts(build.inside(subscripts, tensor.shape))
        case Apply("where", (test, _, fill)) if fill is build.const(0, fill.dtype):
            return _conjuncts(test)
        case Apply("cast" | "bitcast" | "widen_signed" | "widen_unsigned" | "and" | "shl", (first, *_)) if depth:
            return _inside(first, depth - 1)
        case Apply("or", (low, high)) if depth:  # the word of a dot product
            others = _inside(high, depth - 1)
            return [test for test in _inside(low, depth - 1) if test in others]
    return []


def _conjuncts(test: Expr) -> list[Expr]:
    match test:
        case Apply("and", args, dtype) if dtype is BOOL:
            return [part for arg in args for part in _conjuncts(arg)]
        case Apply("lt" | "le", (left, right)) if left.dtype is INT64 and affine.cannot_overflow(left, right):
            return [test] if all(isinstance(term, Axis) for term, _ in affine.terms(_excess(test))[0]) else []
    return []


def _excess(test: Expr) -> Expr:
    return affine.subtract(*test.operands)


def _is_worth_testing(test: Expr, nest: Nest) -> bool:
    """Whether it is the same in all lanes, and for many steps on end."""
    looped = [axis for axis in reversed(nest.over) if axis not in nest.tile.sizes]
    steps = volume(itertools.takewhile(lambda axis: axis not in test.axes, looped))
    return nest.tile.vector not in test.axes and is_static(*test.axes) and steps >= costs.SKIPPED_STEPS


def edges_of(tests: Sequence[Expr], local: Set[Axis]) -> list[dict[Expr, list[Edge]]]:
    """The edges of a tile with the `local` axes, by the condition that puts them in the padding, for each dimension."""
    dimensions: dict[frozenset[Axis], dict[Expr, list[Edge]]] = {}
    for test in tests:
        steps = {axis: affine.coefficient(_excess(test), axis) or 0 for axis in test.axes & local}
        edge = {axis: (length(axis) - 1) * (step > 0) for axis, step in steps.items()}
        fails = build.apply("not", traverse.substitute(test, {axis: affine.index(at) for axis, at in edge.items()}))
        if fails is not build.FALSE:
            dimensions.setdefault(frozenset(edge), {}).setdefault(fails, []).append(edge)
    return [dimensions[axes] for axes in sorted(dimensions, key=len)[:_MOST_DIMENSIONS]]
