"""Proves that a mask discards its terms, by interval arithmetic.

Where `where(j <= i, s, -inf)` fails, `exp(-inf - m[i]) / l[i] * v[j, d]` is 0 only if `m`, `1 / l` and `v` are finite.
So the proof takes such leaves to be moderate, and lists them for the program to check as it runs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from einkern.compiler.passes.families import Family, Part
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from einkern.ir.nodes import Apply, Const, Expr, Load, identity_of

_LIMITS = (2.0**30, 2.0**20, 2.0**10)  # on the leaves: a larger one fails less often, but proves less
_DEEPEST = 150
_MOST_TESTS = 6


class Interval(NamedTuple):
    """Inclusive. Where the value may be NaN, there is None in its place."""

    low: float
    high: float


_EITHER, _FALSE, _TRUE = Interval(0, 1), Interval(0, 0), Interval(1, 1)
_MASKED = Interval(-math.inf, -1e9)  # a term of a sum that is meant as a mask
_MONOTONIC: dict[str, Callable[..., float]] = {
    "keep": float,
    "cast": float,
    "exp": np.exp,
    "exp2": np.exp2,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "add": np.add,
    "mul": np.multiply,
    "maximum": max,
    "minimum": min,
}


class Discards(NamedTuple):
    """No point fails `kept` and still counts, provided that none of `leaves` is larger than its limit."""

    kept: Expr
    leaves: dict[tuple[Part, Expr], float]


def find_discards(family: Family, parts: Sequence[Part], only: Sequence[Part] = ()) -> Discards | None:
    """What all of `parts` can do without, or if any are named, what those can."""
    kept, leaves = build.TRUE, dict[tuple[Part, Expr], float]()
    for (fact, outcome), passes in list(_tests(family, parts).items())[:_MOST_TESTS]:
        proofs = (_Proof(family, {fact: outcome}, passes, limit) for limit in _LIMITS)
        if proof := next((proof for proof in proofs if all(map(proof.discards, only or parts))), None):
            kept = build.apply("and", kept, passes)
            leaves |= {leaf: min(proof.limit, leaves.get(leaf, math.inf)) for leaf in proof.leaves}
    return None if kept is build.TRUE else Discards(kept, leaves)


def _tests(family: Family, parts: Sequence[Part]) -> dict[tuple[Expr, Interval], Expr]:
    """What may be true of a discarded point and is known before the loop, with a test that it is not."""
    coordinates, found = {*family.grid.outer, family.grid.column}, dict[tuple[Expr, Interval], Expr]()
    for part in parts:

        def is_early(value: Expr, part: Part = part) -> bool:
            is_own = any(family.sources[part][load] for load in traverse.loads(value))
            return family.grid.column in value.axes and value.axes <= coordinates and not is_own

        for node in traverse.subexpressions(part.terms[-1]):
            match node:
                case Apply("where", (test, *_)) | Apply("cast", (test,)) if test.dtype is BOOL and is_early(test):
                    found |= {(test, _FALSE): test, (test, _TRUE): build.apply("not", test)}
                case Apply("add", args) if node.dtype.is_float:
                    for arg in args:
                        loaded = arg.args[0] if isinstance(arg, Apply) and arg.op == "cast" else arg
                        if isinstance(loaded, Load) and is_early(arg):
                            is_masked = build.apply("le", arg, build.const(_MASKED.high, arg.dtype))
                            found[arg, _MASKED] = build.apply("not", is_masked)
    return found


class _Proof:
    def __init__(self, family: Family, facts: Mapping[Expr, Interval], passes: Expr, limit: float) -> None:
        self.family, self.facts, self.passes, self.limit = family, facts, passes, limit
        self.leaves: dict[tuple[Part, Expr], None] = {}
        self._known: dict[tuple[Part, Expr], Interval | None] = {}
        self._depth = 0

    def discards(self, part: Part) -> bool:
        """Whether `part` comes to the same without the columns at which the facts hold."""
        tensor, column, term = part.tensor, self.family.grid.column, part.terms[-1]
        for load, source in self.family.sources[part].items():
            if source and column in source.places and column not in load.axes and self._of_part(source) != _FALSE:
                return False  # it picks columns of its own, and will find zeros in place of those left out
        is_bound = any(column in role.axes for _, role in part.roles) and part in self.family.binders
        if not is_bound:
            return True
        assert tensor.combiner and tensor.combiner != "set"
        found, nothing = self._of(part, term), identity_of(tensor.combiner, term.dtype)
        if found == (nothing, nothing):
            return True
        if found and tensor.combiner == "maximum" and tensor in self.family.statistics and term.dtype.is_float:
            self.leaves[part, Load(tensor, tuple(part.places), False)] = None  # then it is above all of these terms
            return found.high <= -self.limit
        return False

    def _of_part(self, part: Part) -> Interval | None:
        found, stage = self._of(part, part.terms[-1]), part.tensor
        if not found or stage.combiner in (None, "maximum", "minimum"):
            return found
        count = 1.01 * math.prod(affine.greatest(axis.extent) for axis in stage.over)
        total = Interval(min(found.low * count, 0), max(found.high * count, 0))
        is_safe = stage.combiner == "add" and stage.dtype.is_float and _is_finite(total, stage.dtype)
        return total if is_safe else None

    def _of(self, part: Part, node: Expr) -> Interval | None:
        if (part, node) not in self._known:
            self._depth += 1
            found = self._evaluate(part, node) if self._depth < _DEEPEST else None
            self._known[part, node] = found if found or node.dtype.is_float else Interval(*node.bounds)
            self._depth -= 1
        return self._known[part, node]

    def _is_leaf(self, part: Part, node: Expr) -> bool:
        """It is the same along the columns, or is known before the loop and the same along the rows."""
        grid = self.family.grid
        is_own = any(self.family.sources[part][load] for load in traverse.loads(node))
        is_outer = grid.column not in node.axes or not (
            is_own or (grid.row in node.axes and not isinstance(node, Load))
        )
        return node.dtype.is_float and is_outer and self.facts.keys().isdisjoint(traverse.subexpressions(node))

    def _leaf(self, part: Part, node: Expr) -> Interval:
        self.leaves[part, node] = None
        return Interval(-self.limit, self.limit)

    def _is_chosen(self, part: Part, chosen: Expr, at: Expr) -> bool:
        """Whether this tests for one column of each row, such as that of its maximum. It is taken to be a kept one."""
        column = self.family.grid.column
        if not isinstance(chosen, Load) or column in chosen.axes or chosen.dtype not in (INT32, INT64):
            return False
        if at is not build.cast(column, chosen.dtype) or column.bounds[1] > chosen.dtype.limits[1]:
            return False
        passes = traverse.guard_loads(traverse.substitute(self.passes, {column: build.cast(chosen, INT64)}))
        return bool(self._leaf(part, build.where(passes, build.const(0, FLOAT32), build.const(math.inf, FLOAT32))))

    def _evaluate(self, part: Part, node: Expr) -> Interval | None:
        if node in self.facts:
            return self.facts[node]
        if isinstance(node, Const):
            return None if math.isnan(node.value) else Interval(node.value, node.value)
        if self._is_leaf(part, node):
            return self._leaf(part, node)
        match node:
            case Load() if self.family.grid.column in node.axes and (source := self.family.sources[part][node]):
                found = self._of_part(source)
                return _hull(found, _FALSE) if node.guarded else found
            case Apply("where", (test, chosen, otherwise)):
                outcome = self._of(part, test)
                if outcome in (_TRUE, _FALSE):
                    return self._of(part, chosen if outcome == _TRUE else otherwise)
                return _hull(self._of(part, chosen), self._of(part, otherwise))
            case Apply("div", (value, divisor)) if self._is_leaf(part, divisor):
                reciprocal = self._leaf(part, build.apply("div", build.const(1, node.dtype), divisor))
                return _applied("mul", [self._of(part, value), reciprocal], node.dtype)
            case Apply("eq" | "ne" as op, (value, same)) if value is same:
                return (_TRUE if op == "eq" else _FALSE) if self._of(part, value) else None
            case Apply("eq", (one, other)) if self._is_chosen(part, one, other) or self._is_chosen(part, other, one):
                return _FALSE
            case Apply("mul", (value, same)) if value is same:
                found = _applied("mul", [self._of(part, value)] * 2, node.dtype)
                return found and Interval(0, found.high)
            case Apply(op, args) if node.dtype.is_float or node.dtype is BOOL:
                return _applied(op, [self._of(part, arg) for arg in args], node.dtype)
        return None


def _applied(op: str, given: Sequence[Interval | None], dtype: DType) -> Interval | None:
    args = [arg for arg in given if arg]
    if len(args) < len(given):
        return None
    first, last = args[0], args[-1]
    if dtype is BOOL:
        return _decided(op, first, last)
    with np.errstate(all="ignore"):
        if op in ("neg", "sub"):
            negated = Interval(-last.high, -last.low)
            return negated if op == "neg" else _applied("add", [first, negated], dtype)
        if op == "abs":
            return Interval(max(first.low, -first.high, 0), max(-first.low, first.high))
        if op == "mul":
            has_zero, has_infinity = ([test(arg) for arg in args] for test in (_has_zero, _has_infinity))
            if (has_zero[0] and has_infinity[1]) or (has_zero[1] and has_infinity[0]):
                return None
        if not (function := _MONOTONIC.get(op)):
            return None
        corners = [function(a, b) for a in first for b in last] if len(args) == 2 else list(map(function, first))
        if np.isnan(corners).any():
            return None
        # Widened, for the compiled code's own rounding.
        low, high = min(corners), max(corners)
        wide = np.array([low * (0.99 if low > 0 else 1.01), high * (1.01 if high > 0 else 0.99)]).astype(dtype.numpy)
    return Interval(float(wide[0]), float(wide[1]))


def _decided(op: str, left: Interval, right: Interval) -> Interval | None:
    is_apart = left.high < right.low or right.high < left.low
    outcomes = {
        "not": Interval(1 - left.high, 1 - left.low),
        "and": Interval(min(left.low, right.low), min(left.high, right.high)),
        "or": Interval(max(left.low, right.low), max(left.high, right.high)),
        "lt": Interval(left.high < right.low, left.low < right.high),
        "le": Interval(left.high <= right.low, left.low <= right.high),
        "eq": _FALSE if is_apart else _EITHER,
        "ne": _TRUE if is_apart else _FALSE if left == right == _FALSE else _EITHER,
    }
    return outcomes.get(op)


def _hull(one: Interval | None, other: Interval | None) -> Interval | None:
    return one and other and Interval(min(one.low, other.low), max(one.high, other.high))


def _has_zero(interval: Interval) -> bool:
    return interval.low <= 0 <= interval.high


def _has_infinity(interval: Interval) -> bool:
    return not all(map(math.isfinite, interval))


def _is_finite(interval: Interval, dtype: DType) -> bool:
    return max(-interval.low, interval.high) < float(np.finfo(dtype.numpy).max)
