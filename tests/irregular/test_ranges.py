"""Indices whose ends are known at run time."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import arrays, assert_close, assert_matches_torch, assert_same, assert_second_order_matches_torch, normal

import einkern as ek

NAN, INF = math.nan, math.inf
POINTER = np.array([1, 4, 4, 5, 9])  # an empty row, and points outside all rows at both ends
ROWS = [slice(*ends) for ends in itertools.pairwise(POINTER)]


def rows_of(pointer):
    pointer = ek.asarray(pointer)
    n = ek.index("n", pointer.shape[0] - 1)
    return n, ek.index("e", start=pointer[n], stop=pointer[n + 1])


def spmm(pointer, column, value, x):
    n, e = rows_of(pointer)
    return ek.tensor(n, ek.sum(value[e] * x[column[e]], over=e))


def between(start, stop, x):
    n = ek.index("n")
    e = ek.index("e", start=start[n], stop=stop[n])
    return ek.tensor(n, ek.sum(x[e], over=e))


def reduced(*names):
    def each_row(pointer, x):
        n, e = rows_of(pointer)
        return [ek.tensor(n, getattr(ek, name)(x[e], over=e)) for name in names]

    return each_row


statistics = reduced("sum", "prod", "mean", "var", "std", "logsumexp", "norm")
extremes = reduced("max", "min", "argmax", "argmin", "any", "all", "sum")


def test_a_sparse_product_and_its_gradients(run):
    column = np.array([9, 2, 0, 2, 1, 0, 3, 3, 1, -5])

    def theirs(value, x):
        return torch.stack([value[row] @ x[column[row]] for row in ROWS])

    assert_matches_torch(
        run, lambda value, x: spmm(POINTER, ek.asarray(column), value, x), theirs, *arrays((10,), (4, 19))
    )


def test_ends_may_be_numbers_extents_data_and_other_indices(run):
    def sums(x, k, stop):
        i = ek.index("i", x.shape[0])
        ends = [(None, 3), (2, x.shape[0]), (k, stop), (i, i + 1), (i // 2, i), (ek.maximum(i - 2, 0), stop), (5, 2)]
        ranges = [ek.index("e", stop=b) if a is None else ek.index("e", start=a, stop=b) for a, b in ends]
        return [ek.tensor(i, ek.sum(x[e], over=e)) for e in ranges]

    x = normal(7)
    ends = [[(0, 3), (2, 7), (1, 4), (i, i + 1), (i // 2, i), (max(i - 2, 0), 4), (5, 2)] for i in range(7)]
    assert_close(np.stack(run(sums, x, 1, np.int32(4)), 1), [[x[a:b].sum() for a, b in row] for row in ends])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_narrow_ends_do_not_wrap(run, dtype):
    def count_and_total(ends):
        e = ek.index("e", start=ends[0], stop=ends[1])
        return ek.sum(1, over=e), ek.sum(e, over=e)

    low, high = max(np.iinfo(dtype).min, -300), min(np.iinfo(dtype).max, 300)
    assert run(count_and_total, np.array([low, high], dtype)) == (high - low, sum(range(low, high)))
    assert run(count_and_total, np.array([high, low], dtype)) == (0, 0)


def test_ranges_may_overlap_and_run_backwards_to_nothing(run):
    start, stop, x = np.array([0, 2, 6, 2**62, -4]), np.array([7, 5, 1, -(2**63), -4]), normal(7)
    assert_close(run(between, start, stop, x), [x.sum(), x[2:5].sum(), 0, 0, 0])


def pairs(x):
    n, e = rows_of(POINTER)
    f = ek.index("f", start=ek.asarray(POINTER)[n], stop=e + 1)
    return x[e] * ek.sin(x[f]), n, e, f


def pairs_twin(x):
    return [x[e] * x[row.start : e + 1].sin() for row in ROWS for e in range(row.start, row.stop)]


def test_ranges_nest(run):
    def ours(x):
        pair, n, e, f = pairs(x)
        return ek.sum(ek.max(pair, over=f), over=(n, e))

    assert_matches_torch(run, ours, lambda x: sum(row.max() for row in pairs_twin(x)), normal(10))


@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_one_reduction_may_bind_ranges_with_their_rows(run, name):
    def ours(x):
        pair, n, e, f = pairs(x)
        return getattr(ek, name)(pair, over=(f, n, e))

    assert_matches_torch(run, ours, lambda x: getattr(torch, name)(torch.cat(pairs_twin(x))), normal(10))


def test_a_value_has_the_indices_of_the_ends_even_if_it_ignores_the_range(run):
    def lengths(pointer):
        n, e = rows_of(pointer)
        return ek.tensor(n, ek.sum(1, over=e)), ek.tensor(n, ek.max(n, over=e, initial=-1)), ek.sum(2, over=(n, e))

    assert [each.tolist() for each in run(lengths, POINTER)] == [[3, 0, 1, 4], [0, -1, 2, 3], 16]


def test_statistics_of_rows_and_of_nothing(run):
    x = normal(10)
    x[[0, 9]] = NAN
    found = np.stack(run(statistics, POINTER, x), 1)
    assert_same(found[1], np.array([0, 1, NAN, NAN, NAN, -INF, 0]))
    for n in (0, 2, 3):
        row = x[ROWS[n]]
        wanted = [row.sum(), row.prod(), row.mean(), row.var(), row.std(), np.logaddexp.reduce(row), math.hypot(*row)]
        assert_close(found[n], wanted)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
)
def test_extremes_of_every_dtype(run, dtype):
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    x = np.array([99, 0, 5, 5, -7, -7, -4, -7, -4, 99]).astype(dtype)
    least, most = {"b": (False, True), "f": (-INF, INF), "V": (-INF, INF)}.get(dtype.kind) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    wanted = [
        (row.max(), row.min(), at.start + row.argmax(), at.start + row.argmin(), row.any(), row.all(), row.sum())
        if (row := x[at].astype("int64")).size
        else (least, most, -1, -1, False, True, 0)
        for at in ROWS
    ]
    found = run(extremes, POINTER, x)
    assert [each.tolist() for each in found] == [list(column) for column in zip(*wanted, strict=True)]
    assert [each.dtype for each in found[:6]] == [dtype, dtype, "int64", "int64", bool, bool]


def test_nan_is_the_extreme_and_an_infinity_has_a_position(run):
    x = np.float32([0, 1, NAN, NAN, -INF, INF, INF, INF, INF, 0])
    most, least, at_most, at_least, *_ = run(extremes, POINTER, x)
    assert_same(most, np.float32([NAN, -INF, -INF, INF]))
    assert_same(least, np.float32([NAN, INF, -INF, INF]))
    assert at_most.tolist() == at_least.tolist() == [2, -1, 4, 5]


def test_a_position_may_be_negative(run):
    def nearest(start, stop):
        e = ek.index("e", start=start, stop=stop)
        return ek.argmin(abs(e + 3), over=e)

    assert [run(nearest, *ends) for ends in [(-9, 4), (2**40, 2**40 + 3), (4, 4)]] == [-3, 2**40, -1]


def test_initial_counts_first_in_a_tie(run):
    def with_gradients(x, floor):
        def peaks(x, floor):
            n, e = rows_of(POINTER)
            return ek.tensor(n, ek.max(x[e], over=e, initial=floor) - ek.min(-x[e], over=e, initial=-floor))

        out, pullback = ek.vjp(peaks, x, floor)
        return out / 2, *pullback(ek.full_like(out, 0.5)), ek.max(x[:0], initial=floor), x.min(initial=-floor)

    found = run(with_gradients, np.array([9.0, 1, 2, 2, 1, 3, 5, 5, 0, 9]), np.float64(2))
    assert [each.tolist() for each in found] == [[2, 2, 2, 5], [0, 0, 0, 0, 0, 0, 1, 0, 0, 0], 3, 2, -2]


@pytest.mark.parametrize("name", ["prod", "mean", "var", "std", "logsumexp", "norm", "max"])
def test_points_outside_and_empty_rows_give_no_gradient(run, name):
    x = normal(10)
    x[[0, 9]], x[6] = NAN, 0
    twin = {"var": lambda r: r.var(False), "std": lambda r: r.std(False), "logsumexp": lambda r: r.logsumexp(0)}
    tensor, gain = torch.tensor(x, requires_grad=True), torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    sum(twin.get(name, getattr(torch, name))(gain * tensor[ROWS[n]]) for n in (0, 2, 3)).backward()

    def total(x, gain, pointer):
        n, e = rows_of(pointer)
        return ek.sum(getattr(ek, name)(gain * x[e], over=e), over=n)

    found = run(ek.grad(total, (0, 1)), x, np.float64(1.5), POINTER)
    assert_close(found[0], tensor.grad)
    assert_close(found[1], gain.grad)


def test_second_derivatives(run):
    def ours(x):
        n, e = rows_of(POINTER)
        return ek.tensor(n, ek.sum(ek.exp(x[e] - ek.logsumexp(x[e], over=e)) * x[e], over=e) + ek.prod(x[e], over=e))

    def theirs(x):
        return torch.stack([x[row].softmax(0) @ x[row] + x[row].prod() for row in ROWS])

    assert_second_order_matches_torch(run, ours, theirs, normal(10))


def test_points_outside_never_raise(run):
    def quotients(pointer, column, x):
        n, e = rows_of(pointer)
        return ek.tensor(n, ek.sum(100 // x[column[e]], over=e))

    column, x = np.array([-1, 1, 2, 1, 2, 1, 1, 2, 2, 0]), np.array([0, 5, 10])
    assert run(quotients, POINTER, column, x).tolist() == [50, 0, 10, 60]
    with pytest.raises(ZeroDivisionError):
        run(quotients, POINTER + 1, column, x)
    with pytest.raises(ek.BoundsError, match=r"(?s)-1.*x\[column\[e\]\]"):
        run(quotients, POINTER - 1, column, x)


@pytest.mark.parametrize(
    "ends", [(0, 8), (-1, 3), (0, 2**62), (-(2**63), 2**63 - 1), (2**62, 2**62 + 1), (-(2**62), 1)]
)
def test_an_end_out_of_bounds_raises(run, ends):
    with pytest.raises(ek.BoundsError, match=r"(?s)size 7.*ek\.sum\(x\[e\], over=e\)"):
        run(between, np.array([0, 0, 0, 0, ends[0]]), np.array([1, 1, 1, 1, ends[1]]), normal(7))


def test_only_an_empty_range_may_read_an_empty_array(run):
    assert run(between, np.array([3]), np.array([3]), normal(0)).tolist() == [0]
    with pytest.raises(ek.BoundsError):
        run(between, np.array([0]), np.array([1]), normal(0))


def test_a_padded_read_may_leave_the_array(run):
    def windows(x, radius):
        i = ek.index("i", x.shape[0])
        e = ek.index("e", start=i - radius, stop=i + radius + 1)
        return ek.tensor(i, ek.sum(x.padded(1)[e], over=e))

    x = normal(6)
    assert_close(run(windows, x, 8), np.convolve(np.pad(x, 8, constant_values=1), np.ones(17), "valid"))


def test_mapped_ends_under_a_gradient(run):
    def prefix(x, length):
        e = ek.index("e", stop=length)
        return ek.sum(x[e] ** 2, over=e)

    x, lengths = normal(5), np.array([2, 0, 5])
    found = run(lambda x, lengths: ek.vmap(ek.grad(prefix), (None, 0))(x, lengths), x, lengths)
    assert_close(found, 2 * x * (np.arange(5) < lengths[:, None]))


def test_layers_take_values_that_have_a_range_free(run):
    def network(nn, rows, w, gain):
        return nn.softmax(nn.layer_norm(nn.linear(rows, w), (4,), gain), -1)

    def ours(x, w, gain):
        n, e = rows_of(POINTER)
        return ek.tensor(n, ek.sum(network(ek.nn, x[e], w, gain), over=e))

    def theirs(x, w, gain):
        return torch.stack([network(F, x[row], w, gain).sum(0) for row in ROWS])

    assert_matches_torch(run, ours, theirs, *arrays((10, 3), (4, 3), (4,)))


def test_windows_and_losses_take_values_that_have_a_range_free(run):
    labels = np.array([-9, 0, 1, 2, 0, 1, 2, 0, 1, 77])

    def loss(nn, image, w, label):
        pooled = nn.max_pool1d(nn.conv1d(image[None], w, padding=1), 2)
        return nn.cross_entropy(pooled.sum(2), label[None])

    def ours(x, w):
        n, e = rows_of(POINTER)
        return ek.sum(loss(ek.nn, x[e], w, ek.asarray(labels)[e]), over=(n, e))

    def theirs(x, w):
        return sum(loss(F, x[e], w, torch.tensor(labels[e])) for e in range(1, 9))

    assert_matches_torch(run, ours, theirs, *arrays((10, 2, 6), (3, 2, 3)))


def test_a_rule_takes_values_that_have_a_range_free(run):
    @ek.op
    def rounded(x, gain):
        return ek.round(x * gain)

    @rounded.defvjp
    def straight_through(cotangent, output, x, gain):
        return cotangent * gain, cotangent * x

    def ours(x, gain):
        n, e = rows_of(POINTER)
        return ek.tensor(n, ek.sum(rounded(x[e], gain) ** 2, over=e))

    def theirs(x, gain):
        y = x * gain
        return torch.stack([((y + (y.round() - y).detach())[row] ** 2).sum(0) for row in ROWS])

    assert_matches_torch(run, ours, theirs, 3 * normal(10, 3), normal(3))


def test_sorts_and_writes_take_values_that_have_a_range_free(run):
    def ours(x):
        n, e = rows_of(POINTER)
        changed = ek.sort(x[e]).at[e % 3].set(ek.top_k(x[e], 2)[0].prod()).at[[0, 0]].max(x[e, :2] - 0.5)
        return ek.tensor(n, ek.sum(changed, over=e))

    def changed(row, e):
        row_sorted = row.sort().values.index_put((torch.tensor(e % 3),), row.topk(2).values.prod())
        return row_sorted.scatter_reduce(0, torch.tensor([0, 0]), row[:2] - 0.5, "amax")

    def theirs(x):
        every = torch.stack([changed(row, e) for e, row in enumerate(x)])
        return torch.stack([every[row].sum(0) for row in ROWS])

    assert_matches_torch(run, ours, theirs, normal(10, 4))


def test_running_totals_take_values_that_have_a_range_free(run):
    def totals(x):
        n, e = rows_of(POINTER)
        each = ek.cumsum(x[e]), ek.cumprod(x[e]), ek.nonzero(x[e] > 0, size=3, fill_value=-1)[0]
        return [ek.tensor(n, ek.sum(value, over=e)) for value in each]

    x = normal(10, 3)
    places = np.array([[*np.flatnonzero(row > 0), -1, -1, -1][:3] for row in x])
    for found, wanted in zip(run(totals, x), (x.cumsum(1), x.cumprod(1), places), strict=True):
        assert_close(found, [wanted[row].sum(0) for row in ROWS])


@pytest.mark.parametrize("stop", [lambda lengths, i: lengths[i], lambda lengths, i: -i], ids=["data", "indices"])
def test_an_id_that_no_range_reaches_is_not_checked(run, stop):
    def total(x, ids, lengths):
        i = ek.index("i", 3)
        e = ek.index("e", stop=stop(lengths, i))
        return ek.tensor(i, ek.sum(x[ids[e]], over=e))

    assert run(total, np.ones(4), np.array([9]), np.zeros(3, int)).tolist() == [0, 0, 0]


def test_the_gradient_over_two_ranges(run):
    def slopes(x, w, stop):
        def total(x, w):
            i = ek.index("i", 64)
            e, f = ek.index("e", stop=ek.minimum(2 * i + 1, 1)), ek.index("f", start=1, stop=stop)
            return ek.tensor(i, ek.sum(x[e] * w[f], over=(e, f)))

        y, pullback = ek.vjp(total, x, w)
        return pullback(y)

    dx, dw = run(slopes, np.ones(1, np.float32), np.ones(70, np.float32), 5)
    assert dx.tolist() == [1024] and dw.tolist() == [0, *[256] * 4, *[0] * 65]


def test_the_gradient_of_a_product_over_a_range_and_an_index(run):
    def total(x, stop):
        e, d = ek.index("e", stop=stop), ek.index("d", 8)
        return ek.prod(x[e, d], over=(e, d))

    assert run(lambda x, stop: ek.grad(total)(x, stop), np.ones((3, 8)), 2).tolist() == [[1] * 8, [1] * 8, [0] * 8]


def test_code_grows_no_faster_than_the_square_of_nested_statistics():
    def nested(x, w, n, *, depth):
        r, i = ek.index("r", 16), ek.index("i", 7)
        e, f = ek.index("e", stop=n[i]), ek.index("f", stop=n[i] - 1)
        v = ek.cos(x[r, e] * w[f])
        for _ in range(depth):
            v = v * ek.tanh(ek.sum(v, over=f))
        return ek.tensor((i, r), ek.var(ek.tanh(ek.sum(v, over=f)), over=e))

    specs = ek.spec((16, 40)), ek.spec(5), ek.spec(7, "int64")
    flat, deep = (ek.op(nested).compile(*specs, depth=depth).source.count("\n") for depth in (0, 2))
    assert deep < 9 * flat


def test_an_empty_range_reads_nothing_of_an_array_with_one_row(run):
    def total(q, k, stop):
        e = ek.index("e", stop=stop)
        return ek.sum(ek.exp(q @ k[e]), over=e)

    assert run(lambda *a: ek.grad(total)(*a), np.ones(2), np.full((1, 2), np.nan), 0).tolist() == [0, 0]


def test_a_range_that_starts_beyond_its_array_raises_promptly(run):
    def total(x, stop):
        e = ek.index("e", start=3, stop=stop)
        return ek.sum(x[e], over=e)

    assert run(total, np.ones(3), 3) == 0
    with pytest.raises(ek.BoundsError):
        run(total, np.ones(3), 2**62)
