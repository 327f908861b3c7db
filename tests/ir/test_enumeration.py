"""Index arithmetic is simplified, bounded and proved without trying it. Here every point is tried, in plain Python."""

import itertools
import operator
import os

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

import einkern as ek
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import INT64
from einkern.ir.nodes import Affine, Axis, Const

SEARCH = int(os.environ.get("EINKERN_SEARCH", 0))  # how many times more formulas to try, with no fixed seed

OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "minimum": min,
    "maximum": max,
    "where": lambda test, chosen, otherwise: chosen if test else otherwise,
}

SMALL = st.integers(-12, 12)
HUGE = st.sampled_from([2**31, 2**48, 2**61, 2**62 - 1, 2**62, 2**63 - 1, -(2**62), -(2**63), 3**39])
DIVISORS = st.sampled_from([1, 2, 2, 3, 4, 4, 5, 6, 8, 12, -1, -3])
EXTENTS = st.tuples(st.integers(1, 13), st.integers(1, 5), st.integers(1, 4))


def examples(count):
    return settings(max_examples=count * max(SEARCH, 1), derandomize=not SEARCH, deadline=None, database=None)


def formulas(numbers=SMALL, divisors=DIVISORS):
    """A formula is a number, the name of an index, or (operator, *formulas)."""

    def scaled(term, factor, rest):
        return "add", ("mul", term, factor), rest

    def rejoined(value, divisor, factor):
        return scaled(("floordiv", value, divisor), factor or divisor, ("mod", value, divisor))

    def extend(inner):
        tests = st.tuples(st.sampled_from(["lt", "le", "eq", "ne"]), inner, inner)
        return st.one_of(
            st.tuples(st.sampled_from(["floordiv", "mod"]), inner, divisors),
            st.builds(scaled, inner, numbers, inner),
            st.builds(rejoined, inner, divisors, st.none() | SMALL),
            st.tuples(st.sampled_from(["add", "sub", "mul", "minimum", "maximum"]), inner, inner),
            st.tuples(st.sampled_from(["neg", "abs"]), inner),
            st.tuples(st.just("where"), tests, inner, inner),
        )

    indices = st.sampled_from("ijk")
    sums = st.builds(scaled, indices, numbers, st.builds(scaled, indices, numbers, numbers))
    leaves = st.one_of(indices, sums, st.tuples(st.sampled_from(["floordiv", "mod"]), sums, divisors), numbers)
    return extend(st.recursive(leaves, extend, max_leaves=4))


def fold(formula, indices, number, apply):
    if isinstance(formula, tuple):
        return apply(formula[0], *(fold(part, indices, number, apply) for part in formula[1:]))
    return indices["ijk".index(formula)] if isinstance(formula, str) else number(formula)


def wrapping(op, *args):
    return INT64.wrap(OPERATORS[op](*args))


def points(extents):
    return itertools.product(*map(range, extents))


def table(formula, extents):
    return np.reshape([fold(formula, point, int, wrapping) for point in points(extents)], extents)


def evaluate(root, axes, point):
    """Also holds every subexpression to its bounds."""
    values = dict(zip(axes, point, strict=True))
    for node in traverse.subexpressions(root):
        if isinstance(node, Const):
            values[node] = node.value
        elif isinstance(node, Affine):
            values[node] = INT64.wrap(node.offset + sum(values[term] * factor for term, factor in node.terms))
        elif node not in values:
            values[node] = wrapping(node.op, *(values[arg] for arg in node.args))
        assert node.bounds[0] <= values[node] <= node.bounds[1], node
    return values[root]


def check_simplified(formula, extents):
    axes = list(map(Axis, "ijk", extents))
    expr = fold(formula, axes, affine.index, build.apply)
    assert [evaluate(expr, axes, point) for point in points(extents)] == table(formula, extents).ravel().tolist(), expr


def traced(formula, indices):
    def apply(op, *args):
        return getattr(ek, op)(*args) if op in ("minimum", "maximum", "where") else OPERATORS[op](*args)

    return fold(formula, indices, ek.asarray, apply) + 0  # never bare, so it may subscript any axis


@examples(300)
@given(formulas(), EXTENTS)
def test_simplifying_keeps_every_value_and_bounds_hold(formula, extents):
    check_simplified(formula, extents)


@examples(200)
@given(formulas(SMALL | HUGE, DIVISORS | HUGE), EXTENTS)
def test_they_hold_where_int64_wraps(formula, extents):
    check_simplified(formula, extents)


@examples(150)
@given(formulas(), formulas(), EXTENTS)
def test_substituting_is_composing(outer, inner, extents):
    axes = list(map(Axis, "ijk", extents))
    inner = ("mod", inner, extents[0])
    expr, replacement = (fold(formula, axes, affine.index, build.apply) for formula in (outer, inner))
    composed = traverse.substitute(expr, {axes[0]: replacement})
    for point in points(extents):
        moved = (fold(inner, point, int, wrapping), *point[1:])
        assert evaluate(composed, axes, point) == fold(outer, moved, int, wrapping)


@examples(200)
@given(formulas(), EXTENTS, st.sampled_from([0, 0, 1]), st.sampled_from([0, 0, 1]), st.booleans())
@example(("sub", ("mod", "i", 4), ("mod", "i", 2)), (8, 1, 1), 0, 0, True)  # inside, though its bounds are not
def test_a_subscript_is_refused_exactly_when_it_leaves_its_axis(formula, extents, below, above, extents_come_late):
    reached = table(formula, extents)
    start, size = int(reached.min()) + below, min(int(np.ptp(reached)) + 1, 1 << 20) - below - above

    @ek.op
    def read(x, model):
        indices = ek.indices("i j k") if extents_come_late else tuple(map(ek.index, "ijk", extents))
        return ek.tensor(indices, x[traced(formula, indices) - start] + model[indices])

    x, model = np.arange(max(size, 0)), np.zeros(extents, np.int64)
    if start <= reached.min() and reached.max() < start + size:
        np.testing.assert_array_equal(read.reference(x, model), reached - start)
    else:
        with pytest.raises(ek.BoundsError):
            read.compile(x, model)


@examples(40)
@given(formulas(), EXTENTS, st.integers(1, 9))
def test_compiled_padded_reads_and_their_gradients(formula, extents, size):
    def read(x):
        indices = tuple(map(ek.index, "ijk", extents))
        return ek.tensor(indices, x.padded(-1)[traced(formula, indices)])

    reached, seed = table(formula, extents), np.arange(float(np.prod(extents))).reshape(extents)
    inside = (reached >= 0) & (reached < size)
    values, (gradient,) = ek.op(lambda x, seed: (read(x), ek.vjp(read, x)[1](seed)))(np.arange(float(size)), seed)
    np.testing.assert_array_equal(values, np.where(inside, reached, -1))
    np.testing.assert_array_equal(gradient, np.bincount(reached[inside], seed[inside], size))
