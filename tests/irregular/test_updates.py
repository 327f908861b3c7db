"""Indexed writes: `x.at[...]`."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import arrays, assert_close, assert_matches_torch, assert_same, normal

import einkern as ek

NAN = math.nan
UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
METHODS = ["set", *UFUNCS]
IDS = np.array([3, 1, 3, 0, 3, 1])


def written(method, x, key, values):
    x = x.copy()
    if method == "set":
        x[key] = values
    else:
        with np.errstate(invalid="ignore"):
            UFUNCS[method].at(x, key, values)
    return x


def every_way(x, ids, values, *, mode="raise"):
    return [getattr(x.at[ids], method)(values, mode=mode) for method in METHODS]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
)
def test_duplicates_in_every_dtype(run, dtype):
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    x, values = (np.array(each).astype(dtype) for each in ([0, 2, -3, 4, 0], [-2, 0, 64, 7, 2, -1]))
    for method, found in zip(METHODS, run(every_way, x, IDS, values), strict=True):
        assert_same(found, written(method, x, IDS, values))


def test_nan_spreads_unless_it_is_overwritten(run):
    x, values = np.float32([NAN, 1, NAN, 1, 1]), np.float32([NAN, 2, 5, 3, 4, NAN])
    for method, found in zip(METHODS, run(every_way, x, IDS, values), strict=True):
        assert_same(found, written(method, x, IDS, values))


def test_places_not_addressed_keep_their_bits(run):
    x = np.float32([1, 1, -0.0, 1, -NAN])
    for found in run(every_way, x, IDS, np.ones(6, "float32")):
        assert found[[2, 4]].tobytes() == x[[2, 4]].tobytes()


def test_half_sums_do_not_stall(run):
    found = run(lambda x, ids: x.at[ids].add(1), np.zeros(2, "float16"), np.zeros(5000, "int32"))
    assert_same(found, np.float16([5000, 0]))


KEYS = [
    np.s_[1],
    np.s_[-1, -2],
    np.s_[1:3, ::-2],
    np.s_[..., 0],
    np.s_[None, 2, :, None],
    np.s_[2:2],
    np.s_[...],
    np.s_[:, [2, 0, 2]],
    np.s_[[[0], [3]], :, [1, 1, 2]],
    np.s_[1, :, [0, 2]],
]


@pytest.mark.parametrize("method", ["set", "add"])
def test_subscripts_are_those_of_a_read(run, method):
    x = normal(4, 5, 3)
    values = [normal(*x[key].shape[n % 2 :]) for n, key in enumerate(KEYS)]  # every other one broadcasts

    def write(x, values):
        return [getattr(x.at[key], method)(v) for key, v in zip(KEYS, values, strict=True)]

    for key, v, found in zip(KEYS, values, run(write, x, values), strict=True):
        assert_close(found, written(method, x, key, np.broadcast_to(v, x[key].shape)))
    assert_same(x, normal(4, 5, 3))


def test_values_take_the_dtype_of_the_array(run):
    def write(small, half, flags, wide):
        return small.at[0].set(wide.astype("int64")), half.at[0].set(wide).astype("float64"), flags.at[0].set(2)

    small, half, flags = run(write, np.int8([1, 2]), np.float16([1, 2]), np.zeros(2, bool), np.float64(300.1))
    assert_same(small, np.int8([44, 2]))
    assert half.tolist() == [300, 2]
    assert_same(flags, np.array([True, False]))


def test_the_last_write_is_by_over_and_then_by_the_subscript_arrays(run):
    def write(x, ids, values):
        i, j = ek.indices("i j")
        return [x.at[ids[i, j]].set(values[i, j], over=over) for over in ((i, j), (j, i))]

    ids, values = np.random.default_rng(0).integers(0, 9, (3, 4, 2)), normal(3, 4, 2)
    for found, order in zip(run(write, normal(10), ids, values), [(0, 1, 2), (1, 0, 2)], strict=True):
        assert_same(found, written("set", normal(10), ids.transpose(order).ravel(), values.transpose(order).ravel()))


def test_other_indices_stay_free_and_an_unused_one_repeats_the_write(run):
    def write(x, ids):
        n, r = ek.index("n"), ek.index("r", 3)
        return ek.tensor(n, x.at[ids[n]].add(n + 1, over=r))

    assert_same(run(write, np.arange(4), IDS), np.arange(4) + 3 * np.eye(4, dtype=int)[IDS] * np.arange(1, 7)[:, None])


def test_a_range_may_be_written_over(run):
    def ours(x, v):
        n = ek.index("n", 3)
        e = ek.index("e", start=ek.asarray([0, 4, 1])[n], stop=ek.asarray([3, 2, 5])[n])
        return ek.stack([getattr(x.at[e], method)(v[n] * (e + 1), over=(n, e)) for method in METHODS])

    def theirs(x, v):
        n, e = torch.tensor([0, 0, 0, 2, 2, 2, 2]), torch.tensor([0, 1, 2, 1, 2, 3, 4])
        last = torch.cat([v[:1], v[2] * torch.arange(2, 6), x[5:]])
        ways = ("sum", "prod", "amax", "amin")
        return torch.stack([last, *(x.scatter_reduce(0, e, v[n] * (e + 1), way) for way in ways)])

    assert_matches_torch(run, ours, theirs, *arrays((6,), (3,)))


def gradients(x, ids, values, *, mode="raise"):
    def total(method):
        return lambda x, values: getattr(x.at[ids], method)(values, mode=mode).sum()

    return {method: ek.grad(total(method), (0, 1))(x, values) for method in METHODS}


def listed(found):
    return {method: [each.tolist() for each in pair] for method, pair in found.items()}


def test_only_the_winner_gets_the_gradient(run):
    assert listed(run(gradients, np.float32([7, 2, 5, 1, 5]), IDS, np.float32([4, 2, 4, 7, 0, 2]))) == {
        "set": [[0, 0, 1, 0, 1], [0, 0, 0, 1, 1, 1]],
        "add": [[1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]],
        "multiply": [[7, 4, 1, 0, 1], [0, 4, 0, 7, 16, 4]],
        "max": [[1, 1, 1, 0, 1], [1, 0, 0, 0, 0, 0]],
        "min": [[1, 1, 1, 0, 1], [0, 0, 0, 0, 1, 0]],
    }


def test_nan_is_the_extreme_and_the_zeros_tie(run):
    found = listed(run(gradients, np.float32([-0.0, NAN, 0, 1, 0]), IDS, np.float32([4, NAN, NAN, 0, NAN, 2])))
    assert found["max"] == found["min"] == [[1, 1, 1, 0, 1], [0, 0, 1, 0, 0, 0]]


def test_a_lost_write_gives_no_nan(run):
    slope = ek.grad(lambda v: ek.zeros(3).at[[1, 1]].set(ek.sqrt(v)).sum())
    assert run(slope, np.float32([-1, 4])).tolist() == [0, 0.25]


def test_dropped_subscripts_do_not_wrap(run):
    x, values, ids = (
        np.float32([1, 2, 3]),
        np.float32([NAN] * 5 + [8]),
        np.array([-1, 2**32, 3, -(2**63), 2**63 - 1, 1]),
    )
    for method, found in zip(METHODS, run(every_way, x, ids, values, mode="drop"), strict=True):
        assert_same(found, written(method, x, 1, np.float32(8)))
    for for_x, for_values in listed(run(gradients, x, ids, values, mode="drop")).values():
        assert for_x[::2] == [1, 1] and for_values[:5] == [0] * 5


def test_dropping_goes_by_each_axis_and_by_literals(run):
    def write(x, rows, columns):
        i = ek.index("i", 4)
        dropped = x.at[-1].set(5, mode="drop").at[0, 3].set(5, mode="drop").at[rows, columns].set(1, mode="drop")
        return dropped.at[1, 2 * i - 2].add(i + 1, over=i, mode="drop")

    found = run(write, np.zeros((2, 3), int), np.array([0, 1, 0, 2**62]), np.array([3, -1, 1, 0]))
    assert found.tolist() == [[0, 1, 0], [2, 0, 3]]


@pytest.mark.parametrize("bad", [-1, 5, 2**32, -(2**63)])
def test_a_subscript_out_of_bounds_raises(run, bad):
    with pytest.raises(ek.BoundsError, match=r"(?s)size 5.*x\.at\[ids\]"):
        run(every_way, np.ones(5, "float32"), np.array([0, 1, bad, 2, 3, 4]), np.ones(6, "float32"))


def test_no_writes_and_no_places(run):
    for found in run(every_way, normal(3), IDS[:0], normal(0)):
        assert_same(found, normal(3))
    assert [each.shape for each in run(every_way, normal(0), IDS, normal(6), mode="drop")] == [(0,)] * 5
    with pytest.raises(ek.BoundsError):
        run(every_way, normal(0), IDS, normal(6))


def test_a_padded_read_of_a_half_update(run):
    def shifted(x, y):
        i = ek.index("i", 4)
        return ek.tensor(i, x.at[:].max(y).padded(0)[i - 1])

    assert run(shifted, np.float16([1, 5, 2]), np.float16([3, 3, 3])).tolist() == [0, 3, 5, 3]
