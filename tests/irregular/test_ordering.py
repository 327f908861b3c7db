"""Sorting, selecting and searching."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import assert_matches_torch, assert_same, normal

import einkern as ek

NAN, INF = math.nan, math.inf
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"]


def awkward(dtype, *shape):
    """Many ties, among the values that upset a sort."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(sum(shape))
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [low, low + 1, 0, 1, high - 1, high, *rng.integers(low, high, 9)]
    elif dtype.kind == "b":
        pool = [False, True]
    else:
        tiny, most = (float(getattr(ml_dtypes.finfo(dtype), name)) for name in ("smallest_subnormal", "max"))
        pool = [NAN, -NAN, INF, -INF, 0.0, -0.0, tiny, -tiny, most, -most, *rng.standard_normal(9)]
    return np.array(pool, dtype)[rng.integers(len(pool), size=shape)]


def widened(x):
    return x if x.dtype.kind in "biu" else x.astype("float64")


def order_of(x, axis=-1, descending=False):
    if not descending:
        return np.argsort(widened(x), axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(order_of(np.flip(x, axis), axis), axis)


def assert_taken(found, x, order, axis=-1):
    values, positions = found
    assert_same(positions, order)
    assert values.dtype == x.dtype
    got, want = widened(values), widened(np.take_along_axis(x, order, axis))
    assert_same(got, want)
    assert_same(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


def both_ways(x, *, axis=-1):
    return [(ek.sort(x, axis, descending), ek.argsort(x, axis, descending)) for descending in (False, True)]


def both_ends(x, *, k, axis=-1):
    return [ek.top_k(x, k, axis, largest) for largest in (False, True)]


def test_nan_is_greatest_and_the_zeros_are_equal(run):
    rising, falling = run(both_ways, np.float32([1, -NAN, 0.0, -0.0]))
    assert (rising[1].tolist(), falling[1].tolist()) == ([2, 3, 0, 1], [1, 0, 2, 3])
    least, most = run(both_ends, np.float32([NAN, INF, 5]), k=1)
    assert (least[0].tolist(), least[1].tolist(), most[1].tolist()) == ([5], [2], [0])


@pytest.mark.parametrize(("dtype", "length"), [*((dtype, 700) for dtype in DTYPES), ("float16", 48), ("int64", 19)])
def test_sorts_are_stable_in_both_directions(run, dtype, length):
    x = awkward(dtype, 3, length)
    for descending, found in enumerate(run(both_ways, x)):
        assert_taken(found, x, order_of(x, -1, descending))


@pytest.mark.parametrize(("shape", "axis"), [((60, 2, 3), 0), ((2, 7, 3), -2), ((3, 1), 1), ((3, 0), 1), ((0, 99), 1)])
def test_any_axis_of_any_length(run, shape, axis):
    x = awkward("float32", *shape)
    for descending, found in enumerate(run(both_ways, x, axis=axis)):
        assert_taken(found, x, order_of(x, axis, descending), axis)


def test_no_axis_flattens_and_a_constant_row_keeps_its_order(run):
    x = awkward("int32", 4, 5)
    assert_taken(run(both_ways, x, axis=None)[0], x.ravel(), order_of(x.ravel()))
    for _, positions in run(lambda x: both_ways(ek.broadcast_to(x[:, :1], (4, 70))), x):
        assert_same(positions, np.tile(np.arange(70), (4, 1)))


@pytest.mark.parametrize(
    ("dtype", "length", "k"), [("float32", 1003, 5), ("int64", 1003, 17), ("float16", 60, 60), ("float32", 9, 0)]
)
def test_top_k_is_the_start_of_the_sort(run, dtype, length, k):
    x = awkward(dtype, 5, length)
    x[1], x[2], x[3] = x[1, 0], np.arange(length), -np.arange(length)
    x[4, :-2] = NAN if dtype != "int64" else np.iinfo(dtype).max
    for largest, found in enumerate(run(both_ends, x, k=k)):
        assert_taken(found, x, order_of(x, -1, largest)[:, :k])


@pytest.mark.parametrize("length", [7, 130])
def test_gradients_follow_the_positions(run, length):
    def ours(x):
        return ek.concatenate([ek.sort(x, 0, True), ek.top_k(x, 3, 0, False)[0]])

    def theirs(x):
        return torch.cat([x.sort(dim=0, descending=True, stable=True)[0], x.sort(dim=0, stable=True)[0][:3]])

    assert_matches_torch(run, ours, theirs, normal(length, 2).round())


def both_sides(a, v):
    return [ek.searchsorted(a, v, side) for side in ("left", "right")]


@pytest.mark.parametrize(
    ("table", "wanted", "length"),
    [
        ("float32", "float32", 64),
        ("float32", "float64", 37),
        ("float16", ml_dtypes.bfloat16, 37),
        ("int64", "int64", 37),
        ("uint8", "int8", 37),
        ("bool", "bool", 5),
        ("float32", "float32", 1),
        ("float32", "float32", 0),
    ],
)
def test_searchsorted_is_numpys(run, table, wanted, length):
    a, v = awkward(table, length), awkward(wanted, 9, 11)
    a = a[order_of(a)]
    for side, found in zip(("left", "right"), run(both_sides, a, v), strict=True):
        assert_same(found, np.searchsorted(widened(a), widened(v), side))


def test_searchsorted_takes_numbers(run):
    assert run(both_sides, np.float32([1, 2]), NAN) == [2, 2]
    assert run(both_sides, np.float32([0.1, 2]), np.float32(0.1)) == [0, 1]
    assert run(both_sides, np.int8([1, 2, 100]), 300) == [3, 3]
    assert run(both_sides, np.array([1, 2, 3]), 2.5) == [2, 2]


def take(x, positions, *, axis):
    return ek.take_along_axis(x, positions, axis)


@pytest.mark.parametrize(("shape", "axis"), [((3, 7, 5), 1), ((1, 4, 2), -1), ((2, 1, 1), 0), ((6,), None)])
def test_take_along_axis_is_numpys(run, shape, axis):
    x, positions = normal(3, 4, 5), np.random.default_rng(0).integers(3, size=shape, dtype="int32")
    assert_same(run(take, x, positions, axis=axis), np.take_along_axis(x, positions, axis))


def test_take_along_axis_broadcasts_the_array_and_has_the_bounds_of_a_gather(run):
    x, positions = normal(1, 4), np.array([[3], [0]])
    assert_same(run(take, x, positions, axis=1), np.take_along_axis(x, positions, 1))
    for shift in (-1, 1):
        with pytest.raises(ek.BoundsError, match=r"(?s)size 4.*return ek\.take_along_axis"):
            run(take, x, positions + shift, axis=1)


def nonzero(x, *, size, fill_value=0):
    return ek.nonzero(x, size=size, fill_value=fill_value)


@pytest.mark.parametrize(
    ("shape", "size", "fill"),
    [((700,), 800, -1), ((4, 5), 3, 0), ((2, 3, 2), 14, (7, 8, 9)), ((3, 0), 2, -1), ((5,), 0, 0)],
)
def test_nonzero_cuts_or_fills_to_its_size(run, shape, size, fill):
    x = awkward("float32", *shape)
    found = run(nonzero, x, size=size, fill_value=fill)
    for got, want, extra in zip(found, np.nonzero(x), np.broadcast_to(fill, len(shape)), strict=True):
        assert_same(got, np.r_[want, np.full(size, extra)][:size])


def test_free_indices_stay_free(run):
    def each(x, v):
        i, j = ek.indices("i j")
        row = ek.sort(x[i])
        found = row, ek.top_k(x[i] * v[j], 2)[1], ek.searchsorted(row, v[j]), ek.nonzero(x[i] > v[j], size=2)[0]
        return [ek.tensor((i, j), value) for value in found]

    x, v = normal(3, 60), np.array([-0.5, 0.5])
    found = run(each, x, v)
    for i, j in np.ndindex(3, 2):
        row = np.sort(x[i])
        wanted = row, np.argsort(-x[i] * v[j])[:2], np.searchsorted(row, v[j]), np.flatnonzero(x[i] > v[j])[:2]
        for got, want in zip(found, wanted, strict=True):
            assert_same(got[i, j], want)


def test_k_is_checked_against_a_dynamic_axis():
    op = ek.op(lambda x: ek.top_k(x, 3)[1], dynamic={"x": (0,)})
    for length in (500, 3, 17):
        assert_same(op(normal(length)), np.argsort(-normal(length))[:3])
    with pytest.raises(ek.ShapeError, match="first 3"):
        op(normal(2))
