"""Access patterns that have a path of their own: each gives NumPy's or PyTorch's values, and takes that path."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuzz.machines import CPUS
from test_kernels import assert_close, fenced, normal
from workloads import Workload, conv, max_pool

import einkern as ek
from einkern.compiler.cpu import shuffles
from einkern.ir.dtypes import INT8, INT32, INT64
from einkern.ir.loops import Assign, Lanes, Loop, When


@pytest.fixture(params=[name for name in CPUS if name != "x86-64-v3"])
def machine(request, monkeypatch):
    CPUS[request.param](monkeypatch)


def explained(function, *shapes):
    return ek.op(function).compile(*map(ek.spec, shapes), target="x86-64-v3")


def with_gradients(function):
    def step(*inputs):
        out, pullback = ek.vjp(function, *inputs)
        return out, *pullback(ek.tanh(out))

    return step


def check_gradients(ours, theirs, *arrays):
    tensors = [torch.from_numpy(array).double().requires_grad_() for array in arrays]
    out = theirs(*tensors)
    seed = normal(*out.shape, seed=9)
    wanted = [out.detach(), *torch.autograd.grad(out, tensors, torch.from_numpy(seed).double())]
    results = Workload("", "", [], ours, theirs, backward=True).op()(seed, *(fenced(a, True) for a in arrays))
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("width", [5, 33, 70])
def test_repeating_subscripts(machine, width):
    def body(x, y):
        i, j = ek.index("i", 2 * x.shape[0] - 1), ek.index("j", 3 * width - 1)
        return ek.tensor((i, j), x[i // 2, j // 3] + j % 3), ek.stack([x, y], -1).reshape(len(x), -1)

    x, y = normal(5, width), normal(5, width, seed=1)
    repeated, zipped = ek.op(body)(fenced(x, True), fenced(y, True))
    want = x.repeat(2, 0)[:-1].repeat(3, 1)[:, :-1] + (np.arange(3 * width - 1) % 3).astype(np.float32)
    np.testing.assert_array_equal(repeated, want)
    np.testing.assert_array_equal(zipped, np.stack([x, y], -1).reshape(5, -1))


@pytest.mark.parametrize("side", [37, 48])
def test_gradients_of_strided_windows(machine, side):
    x, w = normal(2, 3, side, side), normal(3, 1, 3, 3, seed=1)
    check_gradients(lambda x: max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), x)
    check_gradients(lambda x, w: conv(x, w, 2, 1, 3), lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 3), x, w)


def test_the_gradient_of_a_strided_window_is_one_nest_in_phases():
    plan = explained(with_gradients(lambda x: ek.nn.avg_pool2d(x, 3, 2, 1)), (8, 16, 64, 64)).explain()
    assert "each phase" in plan
    assert plan.count("= sum over") == 1


@pytest.mark.parametrize(("mode", "same"), [("replicate", "edge"), ("reflect", "reflect"), ("circular", "wrap")])
@pytest.mark.parametrize("width", [58, 201])
def test_edges(machine, mode, same, width):
    x = normal(3, 5, width)
    for at_end in (False, True):
        got = ek.nn.pad(fenced(x, at_end), (3, 3), mode)
        np.testing.assert_array_equal(got, np.pad(x, ((0, 0), (0, 0), (3, 3)), same))


@pytest.mark.parametrize("mode", ["replicate", "reflect", "circular"])
def test_an_edge_costs_the_middle_no_gather(mode):
    source = explained(lambda x: ek.nn.pad(x, (3, 3), mode), (8, 50, 1000)).source
    assert "load <8 x float>" in source
    assert "gather" not in source


@pytest.mark.parametrize("shape", [(1009, 131), (200_003,), (40_009, 3)])
def test_a_short_last_chunk_stops_at_the_end(machine, shape):
    x = np.round(4 * normal(*shape)) - 20
    total, greatest = ek.op(lambda x: (x.sum(axis=0), x.max(axis=0)))(fenced(x, True))
    np.testing.assert_array_equal(total, x.sum(0, np.float64))
    np.testing.assert_array_equal(greatest, x.max(0))


def test_only_a_test_that_ends_a_sum_shortens_its_loop():
    def tests(i, j):
        return 40 * i + j < 70, j - 40 * i < -70, (1 << 62) * i + j < 7, (40 * i + j).astype("float32") < 70.5, j < i

    def body(x):
        i, j = ek.indices("i j")
        return [ek.tensor(i, ek.sum(ek.where(test, x[i, j], 0), over=j)) for test in tests(i, j)]

    x = np.round(4 * normal(5, 40))
    np.testing.assert_array_equal(ek.op(body)(x), [(x * test).sum(1) for test in tests(*np.indices(x.shape))])


def normalise(x, gain, axis):
    centred = x - x.mean(axis=axis, keepdims=True)
    return centred * ((centred * centred).mean(axis=axis, keepdims=True) + 1e-5) ** -0.5 * gain


@pytest.mark.parametrize(
    ("shape", "gain", "axis"), [((2103, 1031), (1031,), 1), ((5, 7, 13, 4087), (7, 13, 1), (2, 3))]
)
def test_a_normalisation_and_its_gradients_store_nothing_large(shape, gain, axis):
    def function(x, gain):
        return normalise(x, gain, axis)

    assert explained(with_gradients(function), shape, gain).workspace_bytes < 4 * math.prod(shape) / 8
    check_gradients(function, function, normal(*shape), normal(*gain, seed=1))


def test_a_normalisation_down_columns_is_one_kernel():
    def function(x):
        return normalise(x, 1, 1)

    assert len(explained(with_gradients(function), (4, 256, 3136)).kernels) == 1
    check_gradients(function, function, normal(4, 256, 3136))


def test_long_rows_fuse_through_their_small_stages():
    def divergence(x, y):
        p, q = ek.nn.log_softmax(x, 1), ek.nn.log_softmax(y, 1)
        return ek.sum(ek.exp(p) * (p - q), axis=1)

    assert len(explained(with_gradients(divergence), (251, 10007), (251, 10007)).kernels) == 1


def test_reductions_split_by_memory_order_not_by_the_order_of_axes():
    x = np.zeros((16, 56, 56, 64), np.float32).transpose(0, 3, 1, 2)
    plan = ek.op(with_gradients(lambda x: normalise(x, 1, (0, 2, 3)))).compile(x).explain()
    assert ":50176) of" not in plan


def histogram(library, x, centres, widths):
    return library.exp(-(((x[:, :, None] - centres) * widths) ** 2)).mean(1)


def peaks(library, x, centres, widths):
    return (1 / (1 + ((x[:, :, None] - centres) * widths) ** 2)).mean(1)


@pytest.mark.parametrize("function", [histogram, peaks])
def test_sums_that_share_a_costly_term(machine, function):
    arrays = normal(5, 301), normal(11, seed=1), normal(11, seed=2)
    check_gradients(partial(function, ek), partial(function, torch), *arrays)


@pytest.mark.parametrize(("is_packed", "sums"), [(False, 1), (True, 2)])
def test_sums_share_a_division_unless_it_is_packed(is_packed, sums):
    def body(x, y, u, v):
        p, r = ek.index("p", 200), ek.index("r", 33)
        ratio = x[p + r] / y[p + r if is_packed else r]
        return [ek.tensor((p,), ek.sum(ratio * weights[r], over=r)) for weights in (u, v)]

    assert explained(body, (232,), (232,), (33,), (33,)).explain().count("sum over") == sums


def test_sums_compute_a_shared_term_once_unless_one_needs_the_other():
    shapes, function = [(29, 101), (47,), (47,)], partial(histogram, ek)
    independent = explained(Workload("", "", [], function, None, backward=True).op(), (29, 47), *shapes).explain()
    dependent = explained(with_gradients(function), *shapes).explain()
    assert (independent.count("/exp"), dependent.count("/exp")) == (2, 3)


@pytest.mark.parametrize("rows", [7, 13, 50, 56])
def test_a_short_last_tile(machine, rows):
    a, b = normal(rows, 40), normal(40, 16, seed=1)
    assert_close(ek.op(lambda a, b: a @ b)(fenced(a, True), b), a.astype(np.float64) @ b)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_large_results_go_past_the_caches_at_any_alignment(monkeypatch, offset):
    CPUS["tiny"](monkeypatch)
    op, x = ek.op(lambda x: 2 * x), normal(300, 1001)
    room = fenced(np.zeros(x.size + 4, np.float32), False)
    out = room[offset : offset + x.size].reshape(x.shape)
    np.testing.assert_array_equal(op(x, out=out), 2 * x)
    assert np.count_nonzero(room) == np.count_nonzero(x)


def test_only_large_results_go_past_the_caches():
    large, small = (explained(lambda x: 2 * x, (size,)).source for size in (1 << 23, 1 << 20))
    assert "nontemporal" in large and "sfence" in large
    assert "nontemporal" not in small


def test_a_concatenation_reads_one_part_for_each_tile(machine):
    parts = [normal(3, n, 70, seed=n) for n in (1, 5, 2, 9, 3)]
    got = ek.op(lambda parts: ek.concatenate(parts, 1))([fenced(part, True) for part in parts])
    np.testing.assert_array_equal(got, np.concatenate(parts, 1))
    assert "select <8 x i1>" not in explained(lambda *x: ek.concatenate(x, 1), *(p.shape for p in parts)).source


def test_a_scan_along_the_last_axis_reads_a_transposed_copy(machine):
    x = np.round(4 * normal(3, 17, 701))
    op = ek.op(lambda x: ek.scan(lambda c, y: (c + y, c + y), ek.zeros_like(x[..., 0]), ek.moveaxis(x, 2, 0))[0])
    np.testing.assert_array_equal(op(x), x.sum(2))
    assert "pack" in op.compile(x).explain()


@pytest.mark.parametrize("dtype", [INT8, INT32, INT64])
@pytest.mark.parametrize(("height", "width"), [(1, 4), (2, 16), (4, 8), (8, 8), (16, 16), (8, 4), (16, 2), (4, 1)])
def test_transposing_registers(dtype, height, width):
    def lanes(vector):
        if isinstance(vector, Lanes):
            return list(vector.values)
        joined = [value for source in vector.sources for value in lanes(source)]
        return [joined[n] for n in vector.picks]

    matrix = np.arange(height * width).reshape(height, width) - 128
    columns = shuffles.transpose([Lanes(tuple(row), dtype) for row in matrix.tolist()])
    assert list(map(lanes, columns)) == matrix.T.tolist()


@pytest.mark.parametrize(
    ("shape", "weights", "options"),
    [
        ((2, 8, 13, 29), (8, 8, 3, 3), {"pad": 1}),
        ((1, 16, 9, 37), (16, 8, 5, 5), {"pad": 2, "groups": 2}),
        ((2, 16, 17, 41), (16, 8, 3, 3), {"pad": 1, "stride": 2, "groups": 2}),
        ((2, 3, 23, 21), (3, 1, 7, 7), {"pad": 3, "groups": 3}),
    ],
)
def test_sliding_reads(machine, shape, weights, options):
    def theirs(x, w):
        return F.conv2d(x, w, None, options.get("stride", 1), options["pad"], 1, options.get("groups", 1))

    check_gradients(partial(conv, **options), theirs, normal(*shape), normal(*weights, seed=1))


def test_a_tile_takes_all_the_taps_of_a_sliding_read():
    plan = explained(partial(conv, pad=1), (8, 512, 7, 7), (512, 512, 3, 3)).explain()
    assert "4 of p1 x 3 of n x 3 of i1 x" in plan  # half a row of 7 in three images, and all three taps


@pytest.mark.parametrize("direction", [1, -1])
def test_sliding_reads_sum_in_one_order_wherever_an_output_lies(machine, direction):
    def body(x, w):
        k, c, s = ek.indices("k c s")
        q = ek.index("q", x.shape[1] - 4)
        return ek.tensor((q, k), ek.sum(x[c, q + 2 + direction * (s - 2)] * w[c, s, k], over=(c, s)))

    periodic = np.tile(normal(40, 7), 15)
    out = ek.op(body)(periodic, normal(40, 5, 8, seed=1))
    np.testing.assert_array_equal(out[:-7], out[7:])


def test_a_broadcast_operand_that_jumps_is_copied_in_rows(machine):
    a, b = normal(301, 263), normal(301, 131, seed=1)
    assert_close(ek.op(lambda a, b: a.T @ b)(fenced(a, True), fenced(b, True)), a.T.astype(float) @ b)


def test_a_broadcast_operand_is_copied_only_if_it_jumps():
    transposed = explained(lambda a, b: a.T @ b, (911, 1013), (911, 877))
    plain = explained(lambda a, b: a @ b, (1013, 911), (911, 877))
    assert [each.explain().count("= pack") for each in (transposed, plain)] == [2, 1]


def test_small_groups_of_long_rows_are_normalised_in_one_kernel():
    shapes = (8, 128, 56, 56), (128,), (128,)
    assert len(explained(lambda x, gain, bias: ek.nn.group_norm(x, 32, gain, bias), *shapes).kernels) == 1


def test_a_product_that_is_copied_whole(machine):
    def body(x, y):
        (i, j), k = ek.indices("i j"), ek.index("k", 33)
        return ek.tensor(i, ek.sum(x[j, i] * y[j, i], over=(j, k)))

    x, y = normal(2, 32), normal(2, 32, seed=1)
    assert_close(ek.op(body)(x, y), 33 * (x.astype(float) * y).sum(0))


MASKS = {
    "lower": lambda i, j: j <= i,
    "upper": lambda i, j: j > i + 1,
    "band": lambda i, j: (j >= i - 9) & (j < i + 3),
    "corners": lambda i, j: ~((2 * j < 150 - i) & (i - 3 * j <= 5)) | (i < 1),
    "blocks": lambda i, j: i // 20 <= j // 24,
    "diagonal": lambda i, j: i == j,
}


@pytest.mark.parametrize(("mask", "dynamic"), [*((mask, None) for mask in MASKS), ("band", {"a": (0,)})])
def test_masked_contractions(machine, mask, dynamic):
    def body(a, b):
        i, j, k = ek.indices("i j k")
        test = MASKS[mask](i, j)
        kept = ek.where(test, 2 * ek.sum(a[i, k] * b[k, j], over=k), -1)
        return ek.tensor((i, j), kept), ek.tensor((i, j), ek.where(test, 3, ek.max(a[i, k] + b[k, j], over=k)) + 1)

    a, b = normal(83, 21), normal(21, 77, seed=1)
    test = MASKS[mask](*np.ogrid[:83, :77])
    kept, dropped = ek.op(body, dynamic=dynamic)(a, b)
    assert_close(kept, np.where(test, 2 * a.astype(float) @ b, -1))
    assert_close(dropped, np.where(test, 3, (a[:, :, None] + b).max(1)) + 1)


def test_a_masked_tile_skips_its_reduction():
    def reduces_under_a_test(block, tested=False):
        return any(
            reduces_under_a_test(part.body, tested or (isinstance(part, When) and part.condition.op == "le"))
            if isinstance(part, Loop | When)
            else tested and isinstance(part, Assign)
            for part in block
        )

    def body(a, b, mask):
        i, j, k = ek.indices("i j k")
        return ek.tensor((i, j), ek.where(mask(i, j), ek.sum(a[i, k] * b[k, j], over=k), 0))

    for mask, skips in (("lower", True), ("diagonal", False)):
        kernel = explained(lambda a, b, mask=mask: body(a, b, MASKS[mask]), (96, 64), (64, 96)).kernels[-1]
        assert reduces_under_a_test(kernel.body) == skips


def test_lanes_avoid_the_axes_along_which_a_reader_slides():
    first, second = np.ones((96, 16, 1, 1), np.float32), np.ones((96, 1, 3, 3), np.float32)
    op = ek.op(lambda x: ek.nn.conv2d(ek.nn.silu(ek.nn.conv2d(x, first)), second, stride=2, groups=96).sum((2, 3)))
    text = op.compile(ek.spec((1, 16, 56, 56)), target="x86-64-v3").explain()
    assert "c:16); register tile" in text and "lanes along q" not in text.partition("sum over (c:16)")[2].split("\n")[1]
