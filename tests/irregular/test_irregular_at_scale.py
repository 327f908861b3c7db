"""Large scatters, ranges and sorts: their bits, their accuracy and their workspace."""

import numpy as np
import pytest
from oracles import assert_same, normal

import einkern as ek
from einkern.compiler.passes import scatters
from einkern.compiler.passes.segments import Segments

MIB = 1 << 20


@pytest.fixture(autouse=True)
def restore_thread_count():
    count = ek.get_num_threads()
    yield
    ek.set_num_threads(count)


def at_every_thread_count(op, *args):
    results = []
    for threads in (1, 2, 5):
        ek.set_num_threads(threads)
        results.append(op(*args))
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    return results[0]


def skewed(places, count):
    """Some places get many terms, and some none."""
    return (np.random.default_rng(0).random(count) ** 4 * places).astype("int64")


def noting(function, notes, note):
    return lambda *args: notes.append(note) or function(*args)


@pytest.mark.parametrize(
    ("strategy", "method", "places", "count", "row"),
    [
        ("bins", "add", 100, 400_000, ()),
        ("bins", "max", 100, 100_000, (3,)),
        ("by place", "add", 900, 6_000, (67,)),
        ("by place", "min", 900, 6_000, (67,)),
        ("by run", "add", 1_000_000, 50_000, (2,)),
        ("direct", "set", 900, 6_000, (67,)),
        ("direct", "max", 200_000, 100_000, (8,)),
    ],
)
def test_each_way_to_scatter(monkeypatch, strategy, method, places, count, row):
    used = []
    for owner, name, label in [
        (Segments, "by_place", "by place"),
        (Segments, "by_run", "by run"),
        (scatters, "in_parts", "bins"),
    ]:
        monkeypatch.setattr(owner, name, noting(getattr(owner, name), used, label))
    op = ek.op(lambda x, ids, values: getattr(x.at[ids], method)(values, mode="drop"))
    x, values = normal(places, *row, dtype="float32"), normal(count, *row, dtype="float32", seed=1)
    ids = skewed(places + 9, count) - 1
    found = at_every_thread_count(op, x, ids, values)
    assert (used or ["direct"]) == [strategy]

    wanted, kept = x.astype("float64"), (ids >= 0) & (ids < places)
    if method == "set":
        wanted[ids[kept]] = values[kept]
    else:
        {"add": np.add, "max": np.maximum, "min": np.minimum}[method].at(wanted, ids[kept], values[kept].astype(float))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-6 * abs(wanted).max() * (method == "add"))


@ek.op
def row_sums(pointer, x):
    n = ek.index("n", pointer.shape[0] - 1)
    e = ek.index("e", start=pointer[n], stop=pointer[n + 1])
    return ek.tensor(n, ek.sum(x[e], over=e))


def test_ranges_their_gradients_and_sorts_have_the_same_bits_at_every_thread_count():
    x, pointer = normal(20_000, 19, dtype="float32"), np.sort(skewed(20_000, 3000))
    running = np.pad(x.astype("float64").cumsum(0), ((1, 0), (0, 0)))
    sums = np.diff(running[pointer], axis=0)
    np.testing.assert_allclose(at_every_thread_count(row_sums, pointer, x), sums, atol=2e-5)
    slope = at_every_thread_count(ek.grad(lambda x, pointer: (row_sums(pointer, x) ** 2).sum() / 2), x, pointer)
    np.testing.assert_allclose(slope[pointer[0] : pointer[-1]], sums.repeat(np.diff(pointer), 0), atol=2e-5)
    keys = x.round(1)
    assert_same(at_every_thread_count(ek.op(lambda x: ek.argsort(x, 0)), keys), np.argsort(keys, 0, kind="stable"))


@pytest.mark.parametrize("row", [(), (3,)])
def test_millions_of_float32_terms_in_a_range(row):
    x = np.full((5_000_000, *row), 0.1, "float32")
    np.testing.assert_allclose(
        row_sums(np.array([0, 7, len(x)]), x).T, np.broadcast_to([0.7, 499_999.3], (*row, 2)), 1e-6
    )


@pytest.mark.parametrize(
    ("places", "count", "row"), [(2, 5_000_000, ()), (2, 2_000_000, (32,)), (1 << 23, 2_000_000, ())]
)
@pytest.mark.parametrize("dynamic", [None, {"ids": (0,)}], ids=["static", "dynamic"])
def test_millions_of_float32_terms_for_one_place(places, count, row, dynamic):
    op = ek.op(lambda ids, term: ek.ones((places, *row)).at[ids].add(term)[:2], dynamic=dynamic)
    found = op(np.ones(count, "uint8"), np.full(row, 0.1, "float32"))
    np.testing.assert_allclose(found.T, np.broadcast_to([1, 1 + count / 10], (*row, 2)), 1e-6)


def test_millions_of_float32_terms_that_ignore_their_range():
    op = ek.op(lambda x, stop: ek.sum(x, over=ek.index("e", stop=stop)))
    np.testing.assert_allclose(op(np.float32(0.1), 20_000_000), 2e6, 1e-6)


def test_millions_of_overlapping_ranges_in_a_gradient():
    def total(x, stops):
        n = ek.index("n")
        e = ek.index("e", stop=stops[n])
        return ek.sum(0.1 * x[e], over=(n, e))

    np.testing.assert_allclose(ek.grad(total)(np.ones(3, "float32"), np.full(2_000_000, 2)), [2e5, 2e5, 0], 1e-6)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
class TestWorkspace:
    @pytest.mark.parametrize("dtype", ["int64", "float32"])
    def test_a_histogram(self, target, dtype):
        op = ek.op(lambda samples: ek.zeros(256, dtype).at[samples].add(1))
        assert op.compile(ek.spec(10**9, "uint8"), target=target).workspace_bytes < 16 * MIB

    @pytest.mark.parametrize("count", [100, 1 << 14])
    def test_the_gradient_of_eight_gathers_from_a_large_table(self, target, count):
        op = ek.grad(lambda table, ids: ek.sin(sum(table[ids[corner]] for corner in range(8))).sum())
        assert op.compile(ek.spec((1 << 24, 2)), ek.spec((8, count), "int64"), target=target).workspace_bytes < 16 * MIB

    def test_a_softmax_over_ranges_and_its_gradient_keep_nothing_for_each_pair(self, target):
        def total(x, starts):
            i = ek.index("i")
            j = ek.index("j", start=starts[i], stop=i + 1)
            score = x[i] @ x[j]
            return ek.sum(ek.exp(score - ek.logsumexp(score, over=j)) * x[j], axis=0, over=(i, j))

        compiled = ek.grad(total).compile(ek.spec((1 << 15, 8)), ek.spec(1 << 15, "int64"), target=target)
        assert compiled.workspace_bytes < 64 * MIB  # the pairs would take 4 GiB
