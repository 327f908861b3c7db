import math

import numpy as np
import pytest
from oracles import arrays, assert_close, assert_same, normal

import einkern as ek


def test_an_index_can_be_used_again_outside_its_reduction(run):
    def softmax(x):
        i, j = ek.indices("i j")
        e = ek.exp(x[i, j] - ek.max(x[i, j], over=j))
        return ek.tensor((i, j), e / ek.sum(e, over=j))

    x = normal(3, 5)
    assert_close(run(softmax, x), np.exp(x) / np.exp(x).sum(1, keepdims=True))


def test_binding_never_captures_a_use_outside(run):
    def f(x):
        i, j = ek.indices(2)
        rows = ek.tensor(i, x[i, j])
        swapped = ek.tensor((i, j), x[i, j] * 2)[j, i]
        return ek.tensor((i, j), rows[j] + swapped + ek.sum(x[i, j], over=i))

    x = normal(4, 4)
    assert_close(run(f, x), np.diag(x) + 2 * x.T + x.sum(0))


def test_leftover_axes_stay_positional_and_axis_leaves_indices_alone(run):
    def f(x):
        i = ek.index("i")
        return ek.tensor(i, x[i].T - ek.mean(x[i], axis=0)[:, None])

    x = normal(2, 3, 4)
    assert_close(run(f, x), x.transpose(0, 2, 1) - x.mean(1)[:, :, None])


def test_an_index_that_a_value_lacks_broadcasts(run):
    def f(x):
        i, r = ek.index("i", 2), ek.index("r", 3)
        return ek.tensor((i, r), x[r]), ek.sum(x, over=r)

    x = normal(5)
    tiled, tripled = run(f, x)
    assert_same(tiled, np.tile(x[:3], (2, 1)))
    assert_close(tripled, 3 * x)


def test_an_extent_may_be_learnt_after_its_index_is_used(run):
    def f(x, y):
        i, r = ek.index("i"), ek.index("r", 2)
        early = ek.logsumexp(x[2 * i + r], over=r) + ek.sum(x[i // 2 + r][None].padded(0)[r], over=r)
        return ek.tensor(i, early * y[i])

    x, y = arrays((8,), (4,))
    assert_close(run(f, x, y), (np.logaddexp(x[::2], x[1::2]) + x[[0, 0, 1, 1]]) * y)


def test_subscripts_with_loose_bounds_are_not_refused(run):
    def f(x):
        i = ek.index("i", 9)
        j = i - 2
        reflected = ek.where(j < 0, -j, ek.where(j > 4, 8 - j, j))
        return ek.tensor(i, ek.stack([x[i - i // 2 * 2], x[reflected], x[ek.clip(j, 0, 4)]], 0))

    x = normal(5)
    assert_same(run(f, x).T, np.stack([x[np.arange(9) % 2], np.pad(x, 2, "reflect"), np.pad(x, 2, "edge")]))


@pytest.mark.parametrize("fill", [0, 2.5, -math.inf])
def test_padding_applies_to_the_value_not_to_the_memory_under_it(run, fill):
    def f(x):
        i, j = ek.index("i", 5), ek.index("j", 7)
        views = x, x[1:2], ek.exp(x), x.T[1:]
        return [ek.tensor((i, j), view.padded(fill)[i - 1, j - 2]) for view in views], x.padded(fill)[-1, 0]

    x = normal(3, 4)
    padded, literal = run(f, x)
    for got, view in zip(padded, (x, x[1:2], np.exp(x), x.T[1:]), strict=True):
        assert_close(got, np.pad(view, ((1, 9), (2, 9)), constant_values=fill)[:5, :7])
    assert literal == fill


def test_a_padded_slice_neither_wraps_nor_clamps(run):
    def f(x):
        row = (x + 1).padded(9)
        return row[-1:5], row[1:], row[4:-2:-2], ek.grad(lambda x: (x.padded(9)[-2:2] * ek.arange(4)).sum())(x)

    assert [y.tolist() for y in run(f, np.arange(3.0))] == [[9, 1, 2, 3, 9, 9], [2, 3], [9, 3, 1], [2, 3, 0]]


def test_gathers(run):
    def f(table, ids, k):
        n = ek.index("n")
        return table[ids], ek.tensor(n, table[ids[n, 0], n]), table[k], table.padded(7)[ids - 2, 0], table[:, [-1, 0]]

    table, ids = normal(5, 3), np.array([[4, 0], [2, 2], [1, 3]], np.int32)
    wanted = table[ids], table[ids[:, 0], range(3)], table[3], np.where(ids < 2, 7, table[ids - 2, 0]), table[:, [2, 0]]
    for got, want in zip(run(f, table, ids, 3), wanted, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("bad", [-1, 5, np.iinfo(np.int64).min, np.iinfo(np.int64).max])
def test_a_gather_outside_its_axis_raises(run, bad):
    with pytest.raises(ek.BoundsError, match=rf"(?s)subscript {bad} is outside axis 0.*size 5.*table\[ids\]"):
        run(lambda table, ids: table[ids], normal(5, 3), np.array([0, bad, 4]))


def test_a_run_time_scalar_does_not_wrap(run):
    with pytest.raises(IndexError, match="subscript -1"):
        run(lambda x, k: x[k], normal(5), -1)


def test_a_subscript_too_large_to_enumerate_is_checked_when_run(run):
    def f(x):
        i, j = ek.index("i", 2100), ek.index("j", 2100)
        return ek.sum(x[(i * j) % 7], over=(i, j))

    op = ek.op(f)
    op.compile(normal(6))
    with pytest.raises(ek.BoundsError, match="reaches 6"):
        run(f, normal(6))


def test_argmax_over_several_indices_follows_their_order(run):
    def f(x):
        i, j = ek.indices("i j")
        return ek.argmax(x[i, j], over=(i, j)), ek.argmax(x[i, j], over=(j, i)), ek.argmin(x.T)

    x = normal(5, 7)
    assert run(f, x) == (x.argmax(), x.T.argmax(), x.T.argmin())


def test_empty_axes(run):
    def f(x):
        i, j = ek.indices("i j")
        shifted = ek.tensor((i, j), x[i // 2, j] * x[i, j])
        return shifted, x.sum(0), x.prod(0), x.max(1), ek.any(x), ek.logsumexp(x), x.padded(3)[0], x.T @ x

    wanted = np.zeros((0, 2)), [0.0, 0], [1.0, 1], np.zeros(0), False, -np.inf, [3.0, 3], np.zeros((2, 2))
    for got, want in zip(run(f, np.zeros((0, 2))), wanted, strict=True):
        assert_same(got, np.asarray(want))


def test_scatter_add(run):
    def f(values, ids):
        b, n = ek.indices("b n")
        rows = ek.scatter_add((4, 3), ids[0, n], values[n], over=n)
        counts = ek.tensor(b, ek.scatter_add((4,), (ids[b, n],), 1, over=n))
        return rows, counts, ek.scatter_add((2, 6), (1, n + 1), values[n, 0], over=n)

    values, ids = normal(5, 3), np.array([[3, 0, 3, 1, 3], [2, 2, 2, 2, 0]])
    rows, counts, placed = run(f, values, ids)
    assert_close(rows, np.eye(4)[ids[0]].T @ values)
    assert_same(counts, np.array([[1, 1, 0, 3], [1, 0, 4, 0]]))
    assert_same(placed, np.pad(values[None, :, 0], ((1, 0), (1, 0))))
    with pytest.raises(ek.BoundsError, match="subscript 4"):
        run(f, values, ids + 1)


def test_random_is_splitmix64_of_its_arguments(run):
    def reference(*words):
        state = 0
        for word in words:
            state = (state + (word + 1) * 0x9E3779B97F4A7C15) % 2**64
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
            state ^= state >> 31
        return (state >> 40) / 2**24

    def f(seed):
        i, j = ek.index("i", 60), ek.index("j", 70)
        return ek.tensor((i, j), ek.random(seed, i, j))

    got = run(f, -3)
    assert_same(got, np.array([[reference(-3, i, j) for j in range(70)] for i in range(60)], np.float32))
    assert abs(got.mean() - 0.5) < 0.02
    assert abs(np.corrcoef(got[1:].ravel(), got[:-1].ravel())[0, 1]) < 0.05


def test_a_captured_array_is_copied_each_time_it_has_changed(run):
    buffer = np.zeros(3)

    def f(x):
        for value in (1, 2, 2):
            buffer[:] = value
            x = buffer * x + ek.asarray(buffer)[0]
        return x

    assert_same(run(f, np.ones(3)), np.full(3, 14.0))


def test_long_programs_need_no_recursion(interpret):
    def chain(x):
        for _ in range(10_000):
            x = x + 1
        return x

    def network(x, w):
        for _ in range(200):
            x = x + ek.tanh(x @ w) / 200
        return x.sum()

    assert_same(interpret(chain, np.zeros(2)), np.full(2, 10_000.0))
    assert_same(interpret(ek.grad(network), np.ones((2, 3)), np.zeros((3, 3))), np.ones((2, 3)))
