"""Compiled code at sizes that reach the tiled, packed, blocked and threaded paths, against NumPy and PyTorch."""

import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest
import torch
from workloads import suite

import einkern as ek
from einkern.runtime.targets import missing_features, target_named

TARGETS = ["cpu", *(name for name in ("x86-64-v2", "x86-64-v3") if not missing_features(target_named(name)))]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    monkeypatch.setenv("EINKERN_TARGET", request.param)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def assert_close(got, want):
    want = np.asarray(want)
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= 1e-5 * np.linalg.norm(want)


def check_workload(work):
    arrays = work.inputs()
    tensors = [torch.from_numpy(array).double().requires_grad_(work.backward) for array in arrays]
    wanted = [work.theirs(*tensors)]
    seed = normal(*wanted[0].shape, seed=1)
    if work.backward:
        wanted += torch.autograd.grad(wanted[0], tensors, torch.from_numpy(seed).double())
    for got, want in zip(work.op()(seed, *arrays), wanted, strict=True):
        assert_close(got, want.detach())


@pytest.mark.parametrize("work", suite(small=True), ids=lambda work: work.name)
def test_workload(work, monkeypatch):
    """On the host, and on the other targets in turn."""
    turn = [each.name for each in suite(small=True)].index(work.name)
    for name in {"cpu", TARGETS[-1 - turn % max(len(TARGETS) - 1, 1)]}:
        monkeypatch.setenv("EINKERN_TARGET", name)
        check_workload(work)


@pytest.mark.parametrize("work", [w for w in suite() if not w.backward and w.group != "custom"], ids=lambda w: w.name)
def test_workload_at_full_size(work):
    check_workload(work)


@pytest.mark.parametrize("sizes", [(127, 131, 137), (1, 1031, 517), (523, 1, 6007), (7, 9, 20011), (1021, 67, 3)])
@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
def test_products_of_prime_sizes(target, sizes, order):
    m, n, k = sizes
    a, b = np.asarray(normal(m, k), order=order[0]), np.asarray(normal(k, n, seed=1), order=order[1])
    assert_close(ek.op(lambda a, b: a @ b)(a, b), a.astype(np.float64) @ b)


@pytest.mark.parametrize("shape", [(1_000_000,), (1_000_000, 3), (3, 1_000_000), (1_000_003, 17), (1000, 1000)])
def test_long_sums_do_not_drift(target, shape):
    axis = tuple(n for n, size in enumerate(shape) if size >= 1000)
    x = np.full(shape, 1 / 255, np.float32)
    np.testing.assert_allclose(ek.op(lambda x: x.sum(axis=axis))(x), x.sum(axis, np.float64), rtol=1e-6)


def test_long_contractions_do_not_drift(target):
    a, b = np.full((8, 1_000_000), 1 / 255, np.float32), np.ones((1_000_000, 8), np.float32)
    np.testing.assert_allclose(ek.op(lambda a, b: a @ b)(a, b), 1_000_000 * float(a[0, 0]), rtol=3e-6)


def test_a_recomputed_product_rounds_the_same(target):
    @ek.op
    def softmax(x):
        e = ek.exp(0.1 * x - (0.1 * x).max(axis=1, keepdims=True))
        return e / e.sum(axis=1, keepdims=True)

    np.testing.assert_array_equal(softmax(1e20 * (2 + normal(40, 100) / 10)).max(axis=1), 1)


def test_a_product_with_two_uses_is_not_fused(target):
    a, b = normal(1000, 1).repeat(2, 1), normal(1000, 1, seed=1) * np.float32([1, -1])
    _, total = ek.op(lambda a, b: (a * b, (a * b).sum(axis=1)))(a, b)
    np.testing.assert_array_equal(total, 0)


def test_variance_does_not_cancel(target):
    @ek.op
    def normalise(x):
        centred = x - x.mean()
        return centred * ek.rsqrt((centred * centred).mean() + 1e-5)

    assert normalise(100 + normal(32768) / 100).std() == pytest.approx(0.953, abs=0.01)


def fenced(values, at_end):
    """A copy of `values` that touches a page which may be neither read nor written."""
    page = mmap.PAGESIZE
    room = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = page + (room - values.nbytes if at_end else 0)
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("width", [1, 2, 3, 5, 7, 8, 9, 15, 17, 31, 33, 47, 64, 67])
def test_tails_stay_inside_their_arrays(target, width):
    def body(x):
        return x.T + 1, x[:, ::-1] * 2, x[:, ::2] + 0, x.max(axis=1), x.min(axis=0), x @ x.T, x.T @ x

    op, values = ek.op(body), np.round(4 * normal(9, width)) - 20
    wanted = body(values)
    for at_end in (False, True):
        out = tuple(fenced(np.zeros(want.shape, np.float32), at_end) for want in wanted)
        for got, want in zip(op(fenced(values, at_end), out=out), wanted, strict=True):
            np.testing.assert_array_equal(got, want)


def test_offsets_beyond_32_bits():
    x = np.zeros((3, 1 << 30), np.int8)  # pages that are never written cost nothing
    x[2, -1], x[1, 5] = 7, 3
    assert [int(v) for v in ek.op(lambda x: (x.sum(), x[2, -1], x[:, 5].max()))(x)] == [10, 7, 3]


def test_a_long_chain_compiles():
    def chain(x):
        y = x
        for step in range(10_000):
            y = x - y if step % 2 else y * -1
        return y

    x = np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(ek.op(chain)(x), chain(x))


def test_a_long_chain_of_index_arithmetic_compiles():
    def scrambled(i):
        j = i
        for _ in range(300):
            j = (j * 3 + 1) % 7 + i // 4
        return j

    def body(x):
        i = ek.index("i", 20)
        return ek.tensor(i, x[scrambled(i)])

    x = normal(11)
    np.testing.assert_array_equal(ek.op(body)(x), x[scrambled(np.arange(20))])


def test_a_value_reused_at_each_step_does_not_blow_up():
    def stencil(x):
        for _ in range(50):
            x = (x[:-1] + x[1:]) * 0.5
        return x

    x = normal(500)
    np.testing.assert_array_equal(ek.op(stencil)(x), stencil(x))


def update(w, g, v):
    v = 0.9 * v + g + 0.01 * w
    return w - 0.1 * v, v


@pytest.mark.parametrize(
    ("body", "inputs", "overwritten"),
    [
        (lambda x: (ek.nn.softmax(x, 1),), 1, [0]),
        (lambda x: (x - x.mean(axis=1)[:, None],), 1, [0]),
        (update, 3, [0, 2]),
    ],
)
def test_updates_in_place_make_no_copy(body, inputs, overwritten):
    op, arrays = ek.op(body), [normal(1000, 1000, seed=n) for n in range(inputs)]
    wanted, out = op(*arrays), tuple(arrays[n] for n in overwritten)
    np.testing.assert_array_equal(op(*arrays, out=out), wanted)
    tracemalloc.start()
    op(*arrays, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays[0].nbytes / 10


@pytest.mark.parametrize("width", [2, 4, 6, 8, 12, 20, 24])
def test_zero_over_zero_in_spare_lanes_neither_leaks_nor_vanishes(target, width):
    def body(a, b):
        i, j = ek.index("i"), ek.index("j", 2 * width)
        quotient = a.padded(0)[i, 0, j] / b.padded(0)[i, 0, j]
        return (a / b).sum(axis=(1, 2)), ek.tensor((i, j), quotient), ek.tensor((i, j), (a / b).padded(0)[i, 0, j])

    a, b = normal(5, 6, width + 1)[..., 1:], 3 + np.abs(normal(5, 6, width, seed=1))
    op = ek.op(body)
    for got, want in zip(op(a, b), op.reference(a, b), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
