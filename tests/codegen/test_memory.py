"""Masked accesses touch only their own lanes: the pages on both sides of each array fault."""

import itertools

import numpy as np
import pytest
from machine import RUNNABLE, argument, fenced, kernel, load

from einkern.ir import affine
from einkern.ir.build import apply
from einkern.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8
from einkern.ir.loops import Fetch, Lanes, Plan, Shuffle, Store, Write

pytestmark = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)


def counting(size, dtype):
    return np.arange(1, size + 1).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", [BOOL, UINT8, BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("is_constant", [True, False])
def test_masked_lanes_are_not_touched_and_read_as_zero(target, dtype, is_constant):
    masks = ["0", "1", "110", "0000", "0100", "1011", "11100000", "00011111", "11110000", "1" * 13 + "000", "1" * 16]
    masks.append("0" + "1" * 19 + "0000")
    writes, cases = [], []
    for at, text in enumerate(masks):
        source, whole, masked, flags = (argument(4 * at + n, kind) for n, kind in enumerate([dtype] * 3 + [BOOL]))
        lanes, first = len(text), len(text) - len(text.lstrip("0"))
        mask = Lanes(tuple(map(int, text)), BOOL) if is_constant else Fetch(flags, affine.index(0), None, lanes)
        value = Fetch(source, affine.index(-first), mask, lanes)
        writes += [Write(whole, affine.index(0), value), Write(masked, affine.index(-first), value, mask)]
        cases.append((np.array([bit == "1" for bit in text]), slice(first, first + len(text.strip("0")))))
    run = load(Plan(4 * len(masks), (), (kernel(Store(tuple(writes))),)), target)

    for at_end in (False, True):
        arrays, expected = [], []
        for flags, kept in cases:
            values, before = counting(len(flags), dtype), counting(len(flags), dtype)[::-1].copy()
            arrays += [fenced(values[kept], at_end), before, fenced(before[kept], at_end), flags]
            zeros = np.zeros_like(values)
            expected += [values[kept], np.where(flags, values, zeros), np.where(flags, values, before)[kept], flags]
        run(*arrays)
        assert [array.tobytes() for array in arrays] == [array.tobytes() for array in expected]


@pytest.mark.parametrize("dtype", [UINT8, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("index_type", [INT32, INT64], ids=str)
def test_gathers_and_scatters_skip_masked_lanes_and_write_in_order(target, dtype, index_type):
    offsets = np.array([3, -(10**9), 0, 3, 4, 10**9, 1], index_type.numpy)
    flags, zero, lanes = np.abs(offsets) < 5, affine.index(0), len(offsets)
    where, mask = Fetch(argument(0, index_type), zero, None, lanes), Fetch(argument(1, BOOL), zero, None, lanes)
    gather = Write(argument(3, dtype), zero, Fetch(argument(2, dtype), where, mask, lanes))
    scatter = Write(argument(2, dtype), where, Fetch(argument(3, dtype), zero, None, lanes), mask)
    table, row = fenced(10 * counting(5, dtype), at_end=True), counting(lanes, dtype)
    load(Plan(4, (), (kernel(Store((gather, scatter))),)), target)(offsets, flags, table, row)
    assert row.tolist() == [40, 0, 10, 40, 50, 0, 20]
    assert table.tolist() == [3, 7, 30, 4, 5]


@pytest.mark.parametrize("is_open", [False, True])
def test_one_condition_may_guard_every_lane(target, is_open):
    source, whole, masked = (argument(slot, FLOAT32) for slot in range(3))
    guard = Fetch(argument(3, BOOL), affine.index(0), None, 1)
    masks = [Shuffle((guard,), (0,) * 4), apply("and", guard, Lanes((1, 1, 1, 0), BOOL))]
    writes = []
    for mask, offset in itertools.product(masks, [affine.index(0), Lanes((0, 1, 2, 3), INT32)]):
        value, at = Fetch(source, offset, mask, 4), affine.index(2 * len(writes))
        writes += [Write(whole, at, value), Write(masked, at, value, mask)]
    values = fenced(counting(4 * is_open, FLOAT32), at_end=True)
    results = np.full((2, 16), 9, np.float32)
    load(Plan(4, (), (kernel(Store(tuple(writes))),)), target)(values, *results, np.array([is_open]))
    expected = [[1, 2, 3, 4] * 2 + [1, 2, 3, rest] * 2 if is_open else [rest] * 16 for rest in (0, 9)]
    assert results.tolist() == expected


@pytest.mark.parametrize("dtype", [INT32, FLOAT32, INT64, FLOAT64], ids=str)
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("gathers", [False, True])
def test_a_mask_that_leaves_a_whole_register_empty(target, dtype, lanes, gathers):
    positions, zero = Lanes(tuple(range(lanes)), INT32), affine.index(0)
    below = apply("lt", positions, Fetch(argument(2, INT32), zero, None, 1))
    runs = [(0, 1), (0, lanes // 4), (0, lanes // 2), (lanes // 2, lanes), (lanes - 1, lanes)]
    flags = np.array([[start <= lane < stop for lane in range(lanes)] for start, stop in runs])
    writes = []
    for row in flags:
        mask = apply("and", below, Lanes(tuple(map(int, row)), BOOL))
        values = [Fetch(argument(slot, dtype), positions if gathers else zero, mask, lanes) for slot in (0, 3)]
        writes.append(Write(argument(1, dtype), affine.index(lanes * len(writes)), apply("add", *values)))
    run = load(Plan(4, (), tuple(kernel(Store((write,))) for write in writes)), target)
    for limit in (1, lanes - 1, lanes):
        results = np.full(flags.shape, 99, dtype.numpy)
        values = fenced(counting(limit, dtype), at_end=True)
        run(values, results, np.array([limit], np.int32), values)
        np.testing.assert_array_equal(results, 2 * counting(lanes, dtype) * (flags & (np.arange(lanes) < limit)))


def test_strided_reads_and_shuffles(target):
    source, out = argument(0, FLOAT32), argument(1, FLOAT32)
    strided = Fetch(source, apply("add", affine.index(9), Lanes((0, -3, -6), INT64)), None, 3)
    first, second = (Fetch(source, affine.index(at), None, 1) for at in (0, 1))
    values = [strided, Shuffle((strided, apply("neg", strided)), (5, 0, 3, 1)), Shuffle((first, second), (1, 0))]
    values.append(Shuffle((strided,), (1,)))
    writes = tuple(Write(out, affine.index(at), value) for at, value in zip((0, 3, 7, 9), values, strict=True))
    result = np.zeros(10, np.float32)
    load(Plan(2, (), (kernel(Store(writes)),)), target)(counting(10, FLOAT32), result)
    assert result.tolist() == [10, 7, 4, -4, 10, -10, 7, 2, 1, 7]
