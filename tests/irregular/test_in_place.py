"""Indexed writes whose result goes to `out=x`, or replaces a carry."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from oracles import assert_close, assert_same, normal

import einkern as ek

SMALL = 1 << 16  # bytes, beside arrays of many megabytes


@ek.op
def append(cache, new, position):
    t = ek.index("t")
    return cache.at[:, position + t].set(new[:, t], over=t)


@ek.op
def append_and_read(cache, new, position):
    cache = append(cache, new, position)
    e = ek.index("e", stop=position + new.shape[1])
    return cache, ek.sum(cache[:, e], over=e)


@ek.op
def bump(x, ids, values):
    return x.at[ids].add(values).at[ids[0]].set(0)


def allocated_by(call):
    """The most that NumPy holds during a call, which is where a temporary for `out` would come from."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, "int8", "bool"])
def test_a_cache_is_not_copied(dtype):
    cache, new = np.zeros((4, 1 << 14, 16), dtype), np.ones((4, 3, 16), dtype)
    assert append.compile(cache, new, 0).workspace_bytes < SMALL
    assert allocated_by(lambda: append(cache, new, 5, out=cache)) < SMALL
    assert (cache[:, 5:8] == new).all() and np.count_nonzero(cache) == new.size


def test_the_new_array_may_be_read():
    cache, new, total = np.ones((4, 1 << 14, 16), "float32"), np.full((4, 3, 16), 2, "float32"), np.empty((4, 16), "f4")
    assert append_and_read.compile(cache, new, 0).workspace_bytes < SMALL
    assert allocated_by(lambda: append_and_read(cache, new, 5, out=(cache, total))) < SMALL
    assert (total == 5 + 3 * 2).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("count", [3, 6000])
def test_a_chain_of_writes_is_not_copied(dtype, count):
    x, ids, values = np.zeros(1 << 23, dtype), np.arange(count) * 7, np.ones(count, dtype)
    assert bump.compile(x, ids, values).workspace_bytes < x.nbytes // 16
    assert allocated_by(lambda: bump(x, ids, values, out=x)) < SMALL
    assert (x[ids[1:]] == 2).all() and np.count_nonzero(x) == count - 1


def test_a_view_with_gaps_is_written_in_place():
    whole, new = np.zeros((4, 1 << 14, 16), "float32"), np.ones((2, 3, 16), "float32")
    cache = whole[::2, ::-1]
    assert allocated_by(lambda: append(cache, new, 0, out=cache)) < SMALL
    assert (whole[::2, -3:] == 1).all() and np.count_nonzero(whole) == new.size


def fill(x, stop):
    return ek.while_loop(lambda c: c[0] < stop, lambda c: (c[0] + 1, c[1].at[c[0]].add(2)), (0, x))[1]


LOOPS = {
    "scan": lambda x, ids: ek.scan(lambda x, at: (x.at[at].set(x[at // 2] + 1), None), x, ids)[0],
    "fetch and add": lambda x, ids: ek.scan(lambda x, at: (x.at[at].add(1), x[at]), x, ids),
    "while": lambda x, ids: fill(x, ids[0]),
    "mapped while": ek.vmap(fill),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_carry_is_not_copied(name):
    op, x, ids = ek.op(LOOPS[name]), normal(4, 1 << 16), np.array([3, 0, 3, 1])
    x = x if name == "mapped while" else x.ravel()
    for target in ("cpu", "sm_90"):
        assert op.compile(x, ids, target=target).workspace_bytes < SMALL
    np.testing.assert_equal(op(x, ids), op.reference(x, ids))


def reverse(x):
    t = ek.index("t")
    return x.at[x.shape[0] - 1 - t].set(x[t], over=t)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (reverse, lambda x: x[::-1]),
        (lambda x: x.at[1:].add(x[:-1]), lambda x: x + np.r_[0, x[:-1]]),
        (lambda x: x.at[x].set(ek.arange(x.shape[0])), np.argsort),
        (lambda x: x.at[0].set(x[1]).at[1].set(x[0]), lambda x: np.r_[x[1], x[0], x[2:]]),
        (lambda x: x.at[:9].set(0) + x[::-1], lambda x: np.r_[[0] * 9, x[9:]] + x[::-1]),
        (
            lambda x: (y := x.at[:9].set(-1)).at[9:18].set(y[5:14] + x[:9]),
            lambda x: np.r_[[-1] * 9, np.r_[[-1] * 4, x[9:14]] + x[:9], x[18:]],
        ),
    ],
    ids=["reversal", "shift", "own subscripts", "swap", "old after new", "both versions"],
)
def test_a_write_never_reads_its_own_output(function, wanted):
    def twice(x):
        return ek.scan(lambda x, _: (function(x), None), x, length=2)[0]

    start = np.random.default_rng(0).permutation(300)
    x = start.copy()
    assert ek.op(function)(x, out=x) is x
    assert_same(x, wanted(start))
    assert_same(ek.op(twice)(start), wanted(wanted(start)))


def test_another_result_gets_the_old_array():
    x, old = normal(50), np.empty(50)
    ek.op(lambda x: (x.at[3].set(9), 2 * x))(x, out=(x, old))
    assert x[3] == 9
    assert_same(old, 2 * normal(50))


def test_out_may_be_another_array_or_overlap_in_any_way():
    ids, values = np.array([4, 2, 2]), normal(3)
    for view in (lambda m: m[10:], lambda m: m[1:11], lambda m: m[9::-1]):
        memory = normal(20)
        wanted = bump.reference(memory[:10], ids, values)
        assert_close(bump(memory[:10], ids, values, out=view(memory)), wanted)
    x = normal(10)
    wanted = bump.reference(x, ids, x[2:5])
    assert_close(bump(x, ids, x[2:5], out=x), wanted)


@pytest.mark.parametrize("position", [-2, 6, 2**32, 2**63 - 1])
def test_after_an_error_places_not_addressed_are_unchanged(position):
    cache = normal(2, 8, 3)
    with pytest.raises(ek.BoundsError, match="size 8"):
        append(cache, np.ones((2, 3, 3)), position, out=cache)
    others = [at for at in range(8) if not position <= at < position + 3]
    assert_same(cache[:, others], normal(2, 8, 3)[:, others])


def test_a_failed_lookup_of_a_place_addresses_nothing():
    paged = ek.op(lambda cache, pages, at: cache.at[pages[at // 4], at % 4].set(1))
    cache = np.zeros((3, 4))
    with pytest.raises(ek.BoundsError, match="size 2"):
        paged(cache, np.array([2, 1]), np.array([5, 9]), out=cache)
    assert not cache[[0, 2]].any()
