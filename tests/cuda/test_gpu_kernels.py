"""Each kind of kernel, at sizes that take each of its paths. Whole numbers make every order of summing exact."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
from gpu_checks import check, normal, run, whole, with_gradients
from workloads import conv

import einkern as ek
from einkern.compiler.gpu import cooperative, split_reductions, tensor_cores, tiles

pytestmark = pytest.mark.usefixtures("gpu")

HALVES = [np.float16, ml_dtypes.bfloat16]


def notes_of(op, *arguments):
    return [kernel.notes for kernel in op.compile(*arguments, target="sm_86").kernels]


def exactly(function, *arguments):
    return "\n".join(notes_of(check(function, *arguments, tolerance=0), *arguments))


@pytest.fixture
def small_gpu(monkeypatch):
    """One that small arrays keep busy, so that they get the tiles of large ones."""
    monkeypatch.setattr(cooperative, "BUSY_THREADS", 8)
    monkeypatch.setattr(tiles, "PROCESSORS", 1)
    monkeypatch.setattr(tensor_cores, "PROCESSORS", 1)


def softmax(x):
    e = ek.exp(x - ek.max(x, axis=-1, keepdims=True))
    return e / ek.sum(e, axis=-1, keepdims=True)


def max_plus(a, b):
    i, j, k = ek.indices("i j k")
    return ek.tensor((i, j), ek.max(a[i, k] + b[k, j], over=k))


@pytest.mark.parametrize("length", [1, 2, 31, 33, 1026, 4100])
def test_elementwise_results_share_a_kernel(length):
    op = check(lambda x, y: (x + y, x * y - 1, x > y), whole(length), whole(length)[::-1].copy(), tolerance=0)
    assert len(notes_of(op, whole(length), whole(length))) == 1


@pytest.mark.parametrize("shape", [(70, 3), (37, 10), (9, 67), (5, 768), (3, 1001), (2, 8192), (2, 5001)], ids=str)
def test_rows_fuse(shape):
    function, *arguments = with_gradients(softmax, normal(*shape))
    assert len(notes_of(check(function, *arguments), *arguments)) == 1


def test_a_row_does_not_take_in_a_result_of_another_length():
    exactly(lambda x, y: ek.concatenate([x * ek.max(x), y]), whole(3), whole(1))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("shape", [(3, 20001), (1300, 20)], ids=str)
def test_reductions(shape, axis):
    exactly(lambda x: (ek.sum(x, axis=axis), ek.argmax(x, axis=axis), ek.any(x > 2, axis=axis)), whole(*shape))


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((2, 10**6), 1)], ids=str)
def test_long_sums_take_two_passes_and_do_not_drift(shape, axis):
    x, total = np.full(shape, 1 / 255, "float32"), ek.op(lambda x: ek.sum(x, axis=axis))
    np.testing.assert_allclose(run(total, x), 10**6 / 255, rtol=1e-6)
    assert len(notes_of(total, x)) == 2


@pytest.mark.parametrize("flips", ["", "a", "b", "ab"])
@pytest.mark.parametrize("sizes", [(128, 16, 128), (130, 19, 67)], ids=str)
def test_large_tiles(small_gpu, sizes, flips):
    a, b = whole(*sizes[:2]), whole(*sizes[1:])
    a, b = (np.asfortranarray(x) if name in flips else x for name, x in zip("ab", (a, b), strict=True))
    assert "a thread holds 8 x" in exactly(lambda a, b: ek.maximum(a @ b, -5) + b[0], a, b)


def test_a_long_contraction_is_blocked(small_gpu):
    a = np.full((16, 4000), 0.1, "float32")
    np.testing.assert_allclose(run(ek.op(lambda a: a @ a.T), a), 40, rtol=4e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64"])
def test_any_combiner_is_tiled_and_ignores_the_padding_of_its_tiles(dtype):
    a, b = whole(33, 21, dtype=dtype) - 9, whole(21, 18, dtype=dtype) - 9
    assert "shared memory" in exactly(max_plus, a, b)


def test_an_infinity_stays_in_its_own_row_and_column():
    a, b = np.ones((17, 9), "float32"), np.ones((9, 17), "float32")
    a[16, 8] = b[0, 0] = math.inf
    check(lambda a, b: a @ b, a, b, tolerance=0)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 4), (1, 16)])
def test_convolutions_and_their_gradients(small_gpu, stride, groups, channels_last):
    x, w = whole(2, 16, 8, 8), whole(16, 16 // groups, 3, 3)
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if channels_last else x
    function, cotangent, *_ = with_gradients(lambda x, w: conv(x, w, stride, 1, groups), x, w)
    assert (exactly(function, np.round(cotangent), x, w).count("shared memory") >= 3) == (groups == 1)


@pytest.mark.parametrize(
    ("sizes", "flips", "dtype"),
    [((128, 32, 128), "", 0), ((33, 50, 70), "a", 1), ((40, 72, 24), "b", 0), ((64, 16, 32), "ab", 1)],
    ids=str,
)
def test_tensor_cores(small_gpu, sizes, flips, dtype):
    a, b = whole(*sizes[:2], dtype=HALVES[dtype]), whole(*sizes[1:], dtype=HALVES[dtype])
    a, b = (np.asfortranarray(x) if name in flips else x for name, x in zip("ab", (a, b), strict=True))
    assert "tensor cores" in exactly(lambda a, b: ek.maximum(a @ b, -5) + b[0], a, b)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_convolution_and_its_gradients_on_tensor_cores(dtype):
    x, w = whole(1, 16, 6, 6, dtype=dtype), whole(16, 16, 3, 3, dtype=dtype)
    function, cotangent, *_ = with_gradients(lambda x, w: conv(x, w, pad=1), x, w)
    assert exactly(function, np.round(cotangent).astype(dtype), x, w).count("tensor cores") == 3


def test_a_float32_operand_is_not_rounded_for_tensor_cores():
    a, b = normal(16, 16), whole(16, 16, dtype="float16")
    assert "tensor cores" not in "".join(notes_of(check(lambda a, b: a @ b, a, b), a, b))


@pytest.mark.parametrize(("precision", "kind", "error"), [("high", "TF32", 1e-3), ("medium", "bfloat16", 1e-2)])
def test_tensor_cores_take_float32_at_a_lower_precision(small_gpu, precision, kind, error):
    op, a, b = ek.op(lambda a, b: (a @ b, b.T @ a.T), precision=precision), normal(70, 45), normal(45, 40)
    assert all(kind in notes for notes in notes_of(op, a, b))
    assert "tensor cores" not in op.compile(a, b, target="sm_75").explain()
    assert error / 20 < np.linalg.norm(run(op, a, b)[0] - a @ b) / np.linalg.norm(a @ b) < error
    a[3, 7], b[0, 0] = math.inf, math.nan
    np.testing.assert_array_equal(np.isfinite(run(op, a, b)[0]), np.isfinite(op.reference(a, b)[0]))


def test_a_long_sum_on_tensor_cores_is_blocked(small_gpu, monkeypatch):
    monkeypatch.setattr(split_reductions, "_BLOCKS", 1)
    a = np.full((16, 12_000), 0.1, "float16")
    found = run(ek.op(lambda a: a.astype("float32") @ a.astype("float32").T), a)
    np.testing.assert_allclose(found, 12_000 * float(a[0, 0]) ** 2, rtol=2e-6)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_transposes(small_gpu, dtype):
    exactly(lambda x, y: x + y.T, whole(24, 40, dtype=dtype), whole(40, 24, dtype=dtype))


@pytest.mark.parametrize(
    ("count", "places", "width", "dtype", "how"),
    [
        (200, 150, 12, "float32", "its terms in order"),
        (1024, 3, 1, "float64", "its terms in order"),
        (3000, 1000, 5, "float32", "run:range"),
        (700, 9000, 1, "float32", "run:range"),
        (700, 1000, 3, "int32", "atomically"),
        (9000, 4, 1, "int64", "atomically"),
    ],
)
def test_scatter(count, places, width, dtype, how):
    def scatter(rows, labels):
        n, j = ek.indices("n j")
        return ek.scatter_add((places, width), (labels[n], j), rows[n, j], over=(n, j))

    notes = exactly(scatter, whole(count, width, dtype=dtype), np.random.default_rng(0).integers(0, places, count))
    assert how in notes and "owners" not in notes


def test_a_scan_of_independent_elements_is_one_launch():
    def smooth(first, xs):
        return ek.scan(lambda carry, x: (ek.sign(carry) + x, carry), first, xs, reverse=True)

    assert "all 9 steps" in exactly(smooth, whole(70), whole(9, 70))


@pytest.mark.parametrize(
    "step",
    [
        lambda carry, x: ek.sign(carry[::-1]) + x,
        lambda carry, x: ek.sign(carry - ek.max(carry)) + x,
        lambda carry, x: ek.sign(ek.cumsum(carry)) + x,
    ],
)
def test_scans_whose_elements_mix_are_one_launch(step):
    def scan(first, xs):
        return ek.scan(lambda carry, x: (step(carry, x), ek.sum(carry)), first, xs)

    assert "all 3 steps of the scan run in one launch" in exactly(scan, whole(400), whole(3, 400))


def test_nested_scans_are_one_launch_with_a_block_for_each_part_of_the_batch():
    def warp(costs):
        def row(above, costs):
            def cell(left, inputs):
                return (total := inputs[0] + ek.minimum(left, ek.minimum(inputs[1], inputs[2]))), total

            return ek.scan(cell, above[0], (costs, above, ek.roll(above, 1, 0)))[1], None

        return ek.scan(row, costs[0], costs)[0]

    notes = notes_of(op := check(warp, whole(5, 6, 512), tolerance=0), whole(5, 6, 512))
    assert re.search(r"^(?!1 )\d+ blocks .* all 5 steps", "\n".join(notes), re.MULTILINE)
    assert "launched" not in op.compile(whole(5, 6, 512), target="sm_86").explain()


def test_a_loop_of_large_steps_is_queued_with_no_wait(standin):
    op, x = ek.op(lambda x: ek.scan(lambda c, _: (ek.sign(c - c.mean()), None), x, None, length=3)[0]), whole(70_000)
    check(op, x)
    assert "launched 3 times" in op.compile(x, target="sm_86").explain()
    there = ek.to_device(x, "cuda")
    standin.take_log()
    op(there)
    assert {"download 0", "synchronise 0"}.isdisjoint(standin.take_log())


def test_what_depends_on_captured_arrays_is_computed_once():
    weights = whole(20, 30)
    op = check(lambda x: x @ (ek.asarray(weights) @ ek.asarray(weights).T), whole(17, 20), tolerance=0)
    assert len(notes_of(op, whole(17, 20))) == 1


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)], ids=str)
def test_empty_arrays(shape):
    check(lambda x: (x + 1, ek.sum(x, axis=0), ek.sum(x)), np.zeros(shape, "float32"))


def test_a_very_long_chain():
    def chain(x):
        for _ in range(1500):
            x = 1 - x
        return x

    check(chain, whole(5), tolerance=0)


def test_the_names_of_indices_cannot_upset_the_code():
    def named(a, b):
        i, j, k = ek.index("for", 3), ek.index("é\n\\", 5), ek.index("0 thread", 40)
        return ek.tensor((i, j), ek.sum(a[i, k] * b[k, j], over=k))

    exactly(named, whole(3, 40), whole(40, 5))
