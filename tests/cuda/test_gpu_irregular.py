"""Run-time ranges, indexed writes, sorts and while loops on a GPU."""

import math

import irregular
import numpy as np
import pytest
import torch
from gpu_checks import assert_close, check, normal, on_gpu, run, whole, with_gradients

import einkern as ek
from einkern.compiler import costs
from einkern.compiler.gpu import loops

pytestmark = pytest.mark.usefixtures("gpu")

NAN, INF = math.nan, math.inf
METHODS = ("set", "add", "multiply", "max", "min")


def integers(stop, *shape):
    return np.random.default_rng(stop).integers(stop, size=shape)


@pytest.mark.parametrize("op", irregular.GALLERY, ids=lambda op: op.__name__)
def test_the_gallery(op):
    args = [each.numpy() if torch.is_tensor(each) else each for each in irregular.GALLERY[op][1]]
    floats = [each for each in args if np.asarray(each).dtype.kind == "f"]
    if op in (irregular.sample_top_p, irregular.suppress):
        check(op, *args)
    else:
        check(*with_gradients(lambda *values: op(*values, *map(ek.asarray, args[len(floats) :])), *floats))


def test_ranges_that_are_empty_long_and_out_of_bounds():
    def reductions(pointer, x):
        n = ek.index("n", pointer.shape[0] - 1)
        e = ek.index("e", start=pointer[n], stop=pointer[n + 1])
        return [ek.tensor(n, reduce(x[e], over=e)) for reduce in (ek.sum, ek.mean, ek.max, ek.argmin, ek.all)]

    x = whole(3000, dtype="float16") - 4
    x[[0, -1]] = NAN
    op = check(reductions, np.array([1, 4, 4, 2, 2999]), x)
    for pointer in ([0, 1, 2, 3, 2**62], [-1, 1, 2, 3, 4]):
        with pytest.raises(ek.BoundsError, match="size 3000"):
            run(op, np.array(pointer), x)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 40), ("float16", 40), ("int8", 70_000)])
def test_writes_with_duplicates_and_dropped_subscripts(dtype, count):
    def every_way(x, ids, values):
        return [getattr(x.at[ids], method)(values, mode="drop") for method in METHODS]

    ids = integers(13, count) - 1
    ids[-1] = 2**32
    check(every_way, whole(11, 3, dtype=dtype), ids, whole(count, 3, dtype=dtype))


def test_the_winner_of_a_tie_gets_the_gradient():
    def every_way(x, values):
        return ek.stack([getattr(x.at[integers(5, 12)], method)(values) for method in METHODS])

    check(*with_gradients(every_way, whole(6, 2), whole(12, 2)))


def test_a_sparse_scatter_is_sorted_into_runs():
    check(lambda x, ids, v: x.at[ids].add(v), whole(200_000), integers(50, 3000) * 4000, whole(3000))


def test_a_write_in_place_does_not_read_its_own_output():
    def reverse(x):
        t = ek.index("t")
        return x.at[x.shape[0] - 1 - t].set(x[t], over=t)

    x = on_gpu(normal(700))
    ek.op(reverse)(x, out=x)
    assert_close(ek.to_device(x, "cpu"), normal(700)[::-1], 0)


def test_after_an_error_places_not_addressed_are_unchanged():
    x, ids = on_gpu((normal(9), np.array([4, -1, 2**32])))
    with pytest.raises(ek.BoundsError):
        ek.op(lambda x, ids: x.at[ids].set(0))(x, ids, out=x)
    assert_close(np.delete(ek.to_device(x, "cpu"), 4), np.delete(normal(9), 4), 0)


@pytest.mark.parametrize("length", [11, 1300])
def test_order_with_ties_nan_and_both_zeros(length):
    def orders(x):
        found = ek.argsort(x), ek.argsort(x, descending=True), ek.top_k(x, 3, largest=False)
        return found, ek.searchsorted(ek.sort(x[0]), x[1]), ek.nonzero(x, size=30)

    check(orders, np.float32([NAN, -NAN, INF, -INF, 0.0, -0.0, 1, -2])[integers(8, 2, length)][:, ::-1])


@pytest.mark.parametrize("dtype", ["int16", "float64"])
def test_a_long_row_takes_a_radix_sort_and_a_top_k_its_best_groups(dtype):
    x = (30 * normal(2, 1100)).round().astype(dtype)
    x[0, -40:] = np.iinfo(dtype).max if dtype == "int16" else NAN
    check(lambda x: (ek.argsort(x), ek.top_k(x, 45), ek.top_k(x, 20, largest=False)), x)


def test_rows_that_choose_alike_share_tiles():
    def experts(x, w):
        r, d, f = ek.indices("r d f")
        return ek.tensor((r, f), ek.sum(x[r, d] * w[ek.asarray(chosen)[r], d, f], over=d))

    chosen = np.minimum(integers(5, 300), 2)  # the last expert has no rows
    function, *arguments = with_gradients(experts, normal(300, 32), normal(4, 32, 40))
    assert check(function, *arguments).compile(*arguments, target="sm_86").explain().count("shared memory") == 3


def test_a_dynamic_number_of_rows_that_choose_may_be_none():
    op = ek.op(lambda x, w, ids: (x[:, None] @ w[ids])[:, 0], dynamic={"x": (0,), "ids": (0,)})
    for count in (800, 0, 1):
        arguments = whole(count, 16), whole(3, 16, 16), integers(3, count)
        assert_close(run(op, *arguments), op.reference(*arguments), 0)
    assert "shared memory" in op.compile(*arguments, target="sm_86").explain()


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_gradient_of_ranges_that_may_overlap(monkeypatch, overlaps):
    def bags(table, ids, starts, stops):
        n = ek.index("n", starts.shape[0])
        e = ek.index("e", start=starts[n], stop=stops[n])
        return (ek.tensor(n, ek.sum(table[ids[e]], over=e)) ** 2).sum()

    monkeypatch.setattr(costs, "TASK_POINTS", 100)
    cuts = np.sort(integers(600, 51))
    check(lambda *a: ek.grad(bags)(*a), whole(90, 4), integers(90, 600), cuts[:-1] // (1 + overlaps), cuts[1:].copy())


@pytest.mark.parametrize("steps", [0, 3, 21])
def test_the_host_runs_ahead_of_a_while_loop_of_large_steps(steps):
    def halve(x, limit):
        def inner(c):
            return ek.while_loop(lambda y: y.max() > c[0].max() / 2, lambda y: y / 2, c[0]), c[1] + 1

        return ek.while_loop(lambda c: c[1] < limit, inner, (x, 0))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "_LAUNCH_POINTS", 0)
        check(halve, whole(50), np.array(steps))


def test_a_subscript_that_is_proved_inside_costs_no_wait(standin):
    def picks(x, table):
        order = ek.argsort(x.reshape(-1))
        return table[order // 4], table[ek.top_k(x, 2)[1].reshape(-1)[order[:3] % 8]], table[x.argmax(axis=1)]

    op, arguments = check(picks, whole(6, 4), whole(6, 3)), on_gpu((whole(6, 4), whole(6, 3)))
    standin.take_log()
    op(*arguments)
    assert not [line for line in standin.take_log() if line.split()[0] == "download"]
    with pytest.raises(ek.BoundsError):
        run(op, whole(6, 4), whole(5, 3))


def test_lanes_stop_on_their_own_and_a_failed_check_stops_them_all():
    def follow(links, start):
        return ek.while_loop(lambda c: c[0] != -1, lambda c: (links[c[0]], c[1] + 1), (start, 0))[1]

    op = check(ek.vmap(follow, (None, 0)), np.array([-1, 0, 1, 2]), np.array([3, -1, 0]))
    with pytest.raises(ek.BoundsError, match="size 4"):
        run(op, np.array([1, 0, 7, 2]), np.array([0, 3, 1]))  # the first lane goes round for ever


def test_a_finished_lane_puts_no_nan_in_a_gradient():
    logarithms = ek.vmap(lambda x: ek.while_loop(lambda y: y > 0, ek.log, x, max_steps=3))
    check(*with_gradients(logarithms, np.array([-1, 0, 0.5, 2, 1e9])))


def test_one_cubin_serves_every_size():
    def mixed(x, ids):
        n = ek.index("n", x.shape[0])
        e = ek.index("e", start=ids[n], stop=n + 1)
        sums = ek.tensor(n, ek.sum(x[e], over=e))
        return x.at[ids].max(sums), ek.argsort(x), ek.while_loop(lambda y: y.sum() > 1, lambda y: y / 2, abs(x))

    op, before = ek.op(mixed, dynamic={"x": (0,)}), sum(ek.cache_info())
    for size in (37, 0, 1, 300):
        arguments = whole(size), integers(max(size, 1), size)
        assert_close(run(op, *arguments), ek.op(mixed).reference(*arguments))
    assert sum(ek.cache_info()) == before + 1
