"""`dynamic=`: one kernel for every size of an axis."""

import collections
import math

import numpy as np
import pytest
import torch

import einkern as ek
from einkern.jit.launcher import Device
from einkern.jit.memo import remember

SIZES = [5, 0, 1, 2, 64, 333, 2500]


def normal(*shape):
    return np.random.default_rng(math.prod(shape)).standard_normal(shape, dtype=np.float32)


@pytest.fixture
def builds():
    """How many signatures have been compiled or loaded since the test began."""
    before = sum(ek.cache_info())
    return lambda: sum(ek.cache_info()) - before


def test_a_batch_of_any_size_traces_and_compiles_once(builds):
    traces = []

    @ek.op(dynamic={"x": (0,)})
    def layer(x, w):
        traces.append(x.shape)
        return ek.tanh(x @ w), x.sum(axis=0), x.reshape(-1)[::2]

    w = normal(37, 50)
    for size in SIZES:
        x = normal(size, 37)
        for got, want in zip(layer(x, w), (np.tanh(x @ w), x.sum(0, np.float64), x.ravel()[::2]), strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, atol=1e-4)
    assert (len(traces), builds()) == (1, 1)


def test_axes_that_must_agree_become_dynamic_too(builds):
    @ek.op(dynamic={"q": 0})
    def attend(q, k, v):
        i, j, d, e = ek.indices("i j d e")
        weight = ek.exp(ek.sum((q + k)[i, d] * k[j, d], over=d) / 64)
        return ek.tensor((i, e), ek.sum(weight * v[j, e], over=j) / ek.sum(weight, over=j))

    for size in [16, *SIZES]:  # at first, the length happens to equal the width
        q, k, v = normal(size, 16), normal(size, 16) / 2, normal(size, 16) + 1
        weight = np.exp((q + k).astype(np.float64) @ k.T / 64)
        np.testing.assert_allclose(attend(q, k, v), weight @ v / weight.sum(1, keepdims=True), atol=1e-5)
    assert builds() == 1
    with pytest.raises(ek.ShapeError, match=r"\(4, 16\) and \(5, 16\)"):
        attend(normal(4, 16), normal(5, 16), normal(5, 16))


def test_axes_that_happen_to_be_equal_stay_apart(builds):
    outer = ek.op(lambda a, b: a[:, None] * b, dynamic={"a": (0,), "b": (-1,)})
    for m, n in [(4, 4), (3, 70), (1, 0), (100, 1)]:
        np.testing.assert_array_equal(outer(normal(m), normal(n)), np.outer(normal(m), normal(n)))
    assert builds() == 1


def test_a_dynamic_extent_never_broadcasts():
    with pytest.raises(ek.ShapeError, match="broadcast"):
        ek.op(lambda x, y: x + y, dynamic={"x": (0,)})(normal(1), normal(5))


def test_gradients_serve_every_size(builds):
    loss = ek.op(lambda w, x, y: ((x @ w - y) ** 2).mean(), dynamic={"x": (0,)})
    w = normal(7)
    for size in (3, 1, 200, 5000):
        x, y = normal(size, 7), normal(size)
        np.testing.assert_allclose(ek.grad(loss)(w, x, y), 2 * x.T @ (x @ w - y) / size, rtol=1e-4, atol=1e-5)
    assert builds() == 1


def test_autograd_serves_every_size(builds):
    norm = ek.op(lambda x, g: ek.nn.layer_norm(x, (9,), g), dynamic={"x": (0, 1)})
    for shape in [(2, 3), (1, 40), (17, 1)]:
        inputs = [torch.from_numpy(array).requires_grad_() for array in (normal(*shape, 9), normal(9))]
        got = torch.autograd.grad(norm(*inputs).sin().sum(), inputs)
        want = torch.autograd.grad(torch.layer_norm(inputs[0], (9,), inputs[1]).sin().sum(), inputs)
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert builds() == 2  # forward and backward


def test_a_scan_over_a_dynamic_length(builds):
    running = ek.op(lambda x: ek.cumsum(x, 0), dynamic={"x": (0,)})
    for size in SIZES:
        x = np.round(4 * normal(size, 3))
        np.testing.assert_array_equal(running(x), x.cumsum(0))
    assert builds() == 1


def test_long_dynamic_sums_do_not_drift():
    total = ek.op(lambda x: x.sum(axis=0), dynamic={"x": (0,)})
    for shape in [(1_000_000,), (1_000_003, 3)]:
        np.testing.assert_allclose(total(np.full(shape, 1 / 255, np.float32)), shape[0] / 255, rtol=2e-6)


def test_bounds_are_checked_at_the_call():
    third = ek.op(lambda x: x[2], dynamic={"x": (0,)})
    assert third(np.arange(4)) == 2
    with pytest.raises(ek.BoundsError):
        third(np.arange(2))

    @ek.op(dynamic={"x": (0,)})
    def window_maxima(x):
        i, r = ek.index("i", x.shape[0] - 2), ek.index("r", 3)
        return ek.tensor(i, ek.max(x[i + r], over=r))

    assert window_maxima(np.arange(5)).tolist() == [2, 3, 4]
    with pytest.raises(ek.ShapeError):
        window_maxima(np.arange(1))


@pytest.mark.parametrize("name", ["max", "argmax"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_maximum_of_nothing_is_refused(name, dtype):
    largest = ek.op(lambda x: getattr(ek, name)(x), dynamic={"x": (0,)})
    assert largest(np.arange(3, dtype=dtype)) == 2
    with pytest.raises(ek.ShapeError, match="no elements"):
        largest(np.zeros(0, dtype))


@pytest.mark.parametrize("use", [int, range, math.sqrt, lambda n: 1 if n > 2 else 0])
def test_python_cannot_read_a_dynamic_extent(use):
    with pytest.raises(ek.TraceError):
        ek.op(lambda x: (use(x.shape[0]), x)[1], dynamic={"x": (0,)})(normal(4))


def test_views_layouts_and_out():
    double = ek.op(lambda x: 2 * x, dynamic={"x": (0,)})
    for size in (4, 1, 9, 0):
        for x in (normal(size, 6, 5), normal(size, 5, 6).transpose(0, 2, 1), normal(2 * size, 6, 10)[::2, :, ::-2]):
            want = 2 * x
            np.testing.assert_array_equal(double(x), want)
            np.testing.assert_array_equal(double.reference(x), want)
            np.testing.assert_array_equal(double(x, out=np.empty((6, size, 10), "f")[..., ::2].swapaxes(0, 1)), want)
            np.testing.assert_array_equal(double(x, out=x), want)


def test_a_spec_may_name_a_dynamic_extent(builds):
    product = ek.op(lambda x, w: x @ w, dynamic={"x": (0,)})
    assert "float32[N,11]" in product.compile(ek.spec(("batch", 11)), ek.spec((11, 3))).explain()
    product(normal(6, 11), normal(11, 3))
    assert builds() == 1
    with pytest.raises(ek.ShapeError, match="does not declare"):
        product.compile(ek.spec((6, 11)), ek.spec((11, "width")))


def test_an_op_that_keeps_compiling_warns_once():
    negate = ek.op(lambda batch: -batch)
    with pytest.warns(RuntimeWarning, match='dynamic={"batch"') as warned:
        for size in range(2, 20):
            negate(normal(size))
    assert [warning.filename for warning in warned] == [__file__]


def test_the_gradient_of_a_read_that_a_dynamic_extent_scales():
    slope = ek.op(lambda x: ek.grad(lambda x: ek.nn.upscale(x, (6, 8)).sum())(x), dynamic={"x": (0,)})
    for size in (2, 3):
        for run in (slope, slope.reference):
            np.testing.assert_array_equal(run(normal(size, 4)), np.full((size, 4), 12 / size))


TABLE = normal(40, 3)
EQUAL_LENGTHS = {
    "differences": (lambda x: x[1:] - x[:-1], [5, 0, 1, 33]),
    "positions": (lambda x: x * ek.asarray(TABLE)[: x.shape[0]], [5, 0, 1, 40]),
    "product": (lambda x: x.T @ ek.asarray(TABLE)[: x.shape[0]], [5, 1, 40]),
    "pairs": (lambda x: x[::2] * x[1::2] + x.reshape(-1, 2, 3).sum(1), [4, 0, 34]),
    "scan": (lambda x: ek.scan(lambda c, pair: (c * pair[0] + pair[1], c), x[0], (x[::2], x[1::2]))[1], [4, 2, 10]),
    "skip": (lambda x: ek.concatenate([x, ek.stack([x[::2], x[::2]], 1).reshape(-1, 3)], 1), [4, 2, 34]),
}


@pytest.mark.parametrize(("function", "sizes"), EQUAL_LENGTHS.values(), ids=EQUAL_LENGTHS)
def test_lengths_that_are_spelled_differently_may_agree(function, sizes, builds):
    def both(x):
        return function(x), ek.grad(lambda x: ek.sin(function(x)).sum())(x)

    op = ek.op(both, dynamic={"x": (0,)})
    op.compile(ek.spec(("N", 3)))
    for size in sizes:
        for got, want in zip(op(normal(size, 3)), ek.op(both).reference(normal(size, 3)), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4, strict=True)
    assert builds() == 1


@pytest.mark.parametrize(
    ("name", "size", "message"), [("positions", 41, r"\(41, 3\) and \(40, 3\)"), ("pairs", 5, "2, 3")]
)
def test_a_size_at_which_they_disagree_is_refused(name, size, message):
    op = ek.op(EQUAL_LENGTHS[name][0], dynamic={"x": (0,)})
    op.compile(normal(4, 3))
    for x in (normal(size, 3), torch.ones(size, 3, requires_grad=True)):
        with pytest.raises(ek.ShapeError, match=message):
            op(x)


def test_an_op_of_an_op_keeps_its_constants(builds):
    softmax = ek.op(ek.nn.softmax, dynamic={"input": 0})
    for size in (2, 5):
        np.testing.assert_allclose(softmax(normal(size, 3), 1).sum(1), np.ones(size), rtol=1e-6)
    assert builds() == 1


def test_several_arguments_of_one_shape_all_follow_a_dynamic_axis(builds):
    @ek.op(dynamic={"x": (0,)})
    def total(x, others):
        n = ek.index("n")
        return ek.tensor(n, x[n] + sum(other[:, n].sum() for other in others))

    for size in (5, 7):
        np.testing.assert_array_equal(total(np.ones(size), [np.ones((2, size))] * 6), np.full(size, 13))
    assert builds() == 1


def test_a_first_call_at_size_one_finds_its_axis_among_many_of_that_size():
    @ek.op(dynamic={"x": (0,)})
    def total(x, others):
        n = ek.index("n")
        return ek.tensor(n, x[n] + sum(other[:, :, :, :, n].sum() for other in others))

    for size in (1, 3):
        others = [np.ones((n, 1, 1, 1, size, 1)) for n in (1, 1, 2, 2, 3, 3)]
        np.testing.assert_array_equal(total(np.ones(size), others), np.full(size, 13))


@pytest.mark.parametrize("total", [lambda x, ys: sum(ys, x), lambda x, ys: x + sum(ys)], ids=["first", "last"])
def test_any_number_of_axes_follow_a_dynamic_one_in_three_traces(total):
    traces = []
    op = ek.op(lambda x, ys: traces.append(1) or total(x, ys), dynamic={"x": (0,)})
    for rows in (8, 5):
        assert (op(np.ones((rows, 8)), [np.ones((rows, 8))] * 70) == 71).all()
    assert len(traces) == 3


def test_a_static_axis_of_the_same_size_may_still_go_to_numpy(builds):
    @ek.op(dynamic={"q": (0,)})
    def scores(q, k):
        return (q + k) @ k.T / np.sqrt(q.shape[1]) * np.arange(k.shape[1]).sum()

    for rows in (4, 7):
        q, k = normal(rows, 4), normal(rows, 4) + 1
        np.testing.assert_allclose(scores(q, k), (q + k) @ k.T * 3, rtol=1e-5, atol=1e-5)
    assert builds() == 1


def test_an_axis_of_one_that_broadcasts_is_not_tied_at_size_one(builds):
    op = ek.op(lambda x, bias, y: y.T @ (x + bias), dynamic={"x": (0,)})
    for rows in (1, 6):
        x, bias, y = normal(rows, 3), normal(1, 3), normal(rows, 2)
        np.testing.assert_allclose(op(x, bias, y), y.T @ (x + bias), atol=1e-5)
    assert builds() == 1


def test_a_carry_and_a_diagonal_tie_their_axes(builds):
    @ek.op(dynamic={"x": (0,)})
    def op(x, first, square):
        return ek.scan(lambda carry, _: (x * 2, carry), first, None, length=2)[0] + ek.einsum("ii->i", square)

    for size in (3, 5):
        assert op(np.ones(size), np.ones(size), np.eye(size)).tolist() == [3] * size
    assert builds() == 1


Pair = collections.namedtuple("Pair", "x gain")


@pytest.mark.parametrize(
    ("axes", "pack", "unpack"),
    [
        ({"x": (1,)}, lambda x, gain: {"x": x, "gain": gain}, lambda d: (d["x"], d["gain"])),
        ({"x": -1}, Pair, tuple),
        ({1: {0: (1,)}}, lambda x, gain: [gain, (x,)], lambda d: (d[1][0], d[0])),
    ],
    ids=["key", "field", "positions"],
)
def test_one_leaf_may_be_dynamic(axes, pack, unpack, builds):
    op = ek.op(lambda batch: math.prod(unpack(batch)), dynamic={"batch": axes})
    for width in (3, 5, 1):
        assert op(pack(np.ones((2, width)), np.full((2, 1), 2.0))).sum() == 4 * width
    assert builds() <= 1  # the three spellings are one program


@pytest.mark.parametrize(
    ("argument", "kind", "message"),
    [
        ({"X": np.ones(2)}, ek.TraceError, r"names batch\['x'\], but batch has only \['X'\]"),
        (np.ones(2), ek.TraceError, "batch has no parts"),
        ({"x": np.ones(2)}, ek.ShapeError, r"axis 1 of batch\['x'\]"),
    ],
)
def test_a_path_that_leads_nowhere_is_named(argument, kind, message):
    with pytest.raises(kind, match=message) as raised:
        ek.op(lambda batch: batch, dynamic={"batch": {"x": (1,)}})(argument)
    assert __file__ in str(raised.value)


@pytest.mark.parametrize("read", [lambda x: x[1:] * x[:-1], lambda x: x[::2], lambda x: x[::-1] * x], ids=range(3))
def test_the_gradient_of_a_shifted_read_is_no_scatter(read):
    slope = ek.grad(lambda x: ek.sin(read(x)).sum())
    dynamic = ek.op(slope, dynamic={"x": (0,)})
    assert "scatter" not in dynamic.compile(normal(9, 3)).explain()
    for size in (9, 0, 1, 2, 100):
        np.testing.assert_allclose(dynamic(normal(size, 3)), slope.reference(normal(size, 3)), atol=1e-5)


def test_a_dynamic_extent_cancels_from_the_size_that_reshape_works_out(builds):
    @ek.op(dynamic={"x": (0, 1)})
    def op(x, w):
        return (x.reshape(-1, 3) @ w).reshape(*x.shape[:2], -1) + w[0]

    w = normal(3, 5)
    for x in (normal(2, 7, 3), normal(4, 1, 3)):
        np.testing.assert_allclose(op(x, w), x @ w + w[0], atol=1e-5)
    assert builds() == 1


def test_a_sum_of_no_terms_is_zero_whatever_divides_them():
    @ek.op(dynamic={"v": (0,)})
    def op(w, v):
        i, j, e = ek.indices("i j e")
        return ek.tensor((i, e), ek.sum(w[i, j] / ek.sum(w[i, j], over=j) * v[j, e], over=j))

    np.testing.assert_allclose(op(np.ones((8, 5)), np.ones((5, 16))), 1)
    np.testing.assert_array_equal(op(np.ones((8, 0)), np.ones((0, 16))), np.zeros((8, 16)), strict=True)


def test_no_task_of_attention_projects_the_whole_sequence():
    def attention(x, w):
        q, k, v = ((x @ part).reshape(*x.shape[:2], 6, -1).swapaxes(1, 2) for part in w)
        return ek.nn.scaled_dot_product_attention(q, k, v)

    op = ek.op(attention, dynamic={"x": (0, 1)})
    plan = op.compile(ek.spec(("B", "T", 384)), [ek.spec((384, 384))] * 3, target="x86-64-v3").explain()
    assert "keeps only [1, N1, 384]" not in plan and "keeps only [1, N1, 64]" not in plan


def test_thousands_of_sizes_are_each_prepared_once(monkeypatch):
    op, x, made = ek.op(lambda x: x[:1] + x[-1:], dynamic={"x": (0,)}), np.arange(2000.0), []
    bind = Device.bind
    monkeypatch.setattr(Device, "bind", lambda *args: made.append(1) or bind(*args))
    for size in [*range(1, 2001)] * 2:
        assert op(x[:size]) == size - 1
    assert len(made) == 2000


def test_a_full_table_of_launches_keeps_half():
    table = {}
    for key in range(100_000):
        assert remember(table, key, key, arrays=1) == table[key]
    assert 3000 < len(table) < 10_000


@pytest.mark.parametrize(
    "prepare",
    [
        ek.sqrt,
        lambda w: w * ek.rsqrt(ek.sum(w * w)),
        lambda w: ek.scan(lambda c, v: (c + ek.sqrt(v), c), 0 * w[0], w)[1],
    ],
    ids=["elementwise", "reduction", "scan"],
)
def test_an_empty_batch_adds_nothing_to_a_gradient_whose_slope_is_infinite(prepare):
    def gradient(x, w):
        return ek.grad(lambda w: ek.sum(x * prepare(w)) + ek.sum(3 * w))(w)

    static, dynamic = ek.op(gradient), ek.op(gradient, dynamic={"x": (0,)})
    x, w = np.ones((5, 3), np.float32), np.float32([1, 4, 9])
    np.testing.assert_allclose(dynamic(x, w), static(x, w), rtol=1e-6)
    assert dynamic(x[:0], 0 * w).tolist() == static(x[:0], 0 * w).tolist() == [3, 3, 3]


def test_axes_are_tied_at_size_one_where_a_gradient_broadcasts_them():
    def gradient(x, y):
        n = ek.index("n")
        return ek.grad(lambda y: ek.sum(x[n] * ek.var(y, axis=0)[n, 0] * y[n, 0, 0], over=n))(y)

    static, dynamic = ek.op(gradient), ek.op(gradient, dynamic={"x": (0,)})
    for size in (1, 5):
        x, y = np.ones(size), np.arange(size * size * 3.0).reshape(size, size, 3)
        np.testing.assert_allclose(dynamic(x, y), static(x, y))


def test_a_static_axis_of_the_same_size_is_not_tied_by_a_reshape():
    def body(x, y):
        return (y.reshape(4 * x.shape[0]), x + y)

    static, dynamic = ek.op(body), ek.op(body, dynamic={"x": (0,)})
    calls = [(np.arange(float(size)), np.ones((4, size))) for size in (4, 7)]
    wanted, before = [static.reference(*call) for call in calls], sum(ek.cache_info())
    np.testing.assert_equal([dynamic(*call) for call in calls], wanted)
    assert sum(ek.cache_info()) == before + 1


def test_a_first_call_of_size_one_works_where_broadcasts_cannot_be_told_from_ties():
    def body(x, bias, state):
        n = ek.index("n")
        return ek.tensor(n, x[n] * ek.scan(lambda c, _: (bias + c, None), state, ek.arange(2))[0][n])

    static, dynamic = ek.op(body), ek.op(body, dynamic={"x": (0,)})
    for size in (1, 5, 1):
        call = np.arange(1.0, size + 1), np.ones(1), np.full(size, 3.0)
        np.testing.assert_equal(dynamic(*call), static(*call))

    def wide(x, bias, state):
        return body(x, bias, state), bias + ek.zeros(3)

    call = np.ones(1), np.ones(1), np.full(1, 3.0)
    np.testing.assert_equal(ek.op(wide, dynamic={"x": (0,)})(*call), ([5], [1, 1, 1]))


def test_a_first_call_on_empty_arrays_ties_the_axis_that_it_reads():
    @ek.op(dynamic={"x": (0,)})
    def weigh(x, weights):
        n = ek.index("n", x.shape[0])
        e = ek.index("e", start=weights[n], stop=n + 1)
        return ek.tensor(n, ek.sum(x[weights[e]], over=e))

    assert weigh(np.ones(0), np.zeros(0, int)).shape == (0,)
    assert weigh(np.arange(1.0, 4), np.array([0, 0, 2])).tolist() == [1, 2, 3]


def test_one_of_several_results_has_a_gradient_though_its_extent_is_derived():
    both = ek.op(lambda x: (ek.sin(x[::2]), x * 2), dynamic={"x": (0,)})
    for size in SIZES:
        x = torch.from_numpy(normal(size)).requires_grad_()
        (found,), (wanted,) = (torch.autograd.grad(y.sum(), x, create_graph=True) for y in (both(x)[0], x[::2].sin()))
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(slope.sum(), x) for slope in (found, wanted)))
