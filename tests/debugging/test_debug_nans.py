"""`ek.debug_nans`. The line that should be blamed ends in `# here`."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import einkern as ek


def floats(*values):
    return np.array(values, np.float32)


def message(function, *args, **kwargs):
    with pytest.raises(FloatingPointError) as caught, ek.debug_nans():
        function(*args, **kwargs)  # the call
    print(caught.value)
    return str(caught.value)


def assert_blames(text, *parts, gradient=False):
    headline, _, line, *_ = text.splitlines()
    assert line.endswith("# here") and ("in the gradient" in headline) == gradient, text
    assert all(part in headline for part in parts), text


def logs(x):
    shifted = x - 1
    y = ek.log(shifted)  # here
    return y * 2


def roots(x):
    y = ek.sqrt(x)  # here
    return (y * x).sum()


def test_an_op_that_was_compiled_before():
    op, x = ek.op(logs), floats([[2, 2, 2], [2, 2, 0]])
    assert np.isnan(op(x)).any()
    for function in (op, op.reference):
        assert_blames(message(function, x), "result[0, 1, 2]", "log(-1.0)", "position [0, 1, 2]")
    assert np.isnan(op(x)).any()
    with ek.debug_nans():
        assert (op(x + 2) == op.reference(x + 2)).all() and op(floats(1)) == -np.inf


def test_equal_programs_each_have_their_own_lines():
    first = ek.op(lambda x: ek.log(x))  # first
    second = ek.op(lambda x: ek.log(x))  # second
    for x in (np.float32(-1), floats(-1, 1)):
        assert message(first, x).endswith("# first") and message(second, x).endswith("# second")


def test_indices_have_the_users_names():
    @ek.op
    def distances(a, b):
        i, j, d1 = ek.indices("i j d1")
        gap = a[i, d1] - b[j, d1]  # here
        return {"total": ek.tensor((i, j), ek.sum(gap * gap, over=d1))}

    a, b = np.ones((3, 4), np.float32), np.ones((5, 4), np.float32)
    a[2, 1] = b[3, 1] = np.inf
    assert_blames(message(distances, a, b), "result['total'][2, 3]", "inf - inf", "i=2, j=3, d1=1")


def test_what_where_discards_is_not_blamed():
    def other_value(x):
        safe = ek.where(x > 0, ek.log(x), 0)
        return safe + ek.sqrt(x + 1)  # here

    def same_value(x):
        safe = ek.where(x > 0, ek.log(x), 0)
        bad = ek.log(x)  # here
        return safe + bad

    assert_blames(message(ek.op(other_value), floats(-0.5, -2)), "sqrt(-1.0)", "position [1]")
    assert_blames(message(ek.op(same_value), floats(1, -2)), "log(-2.0)")


def test_a_literal_and_reductions():
    def literal(x):
        y = ek.where(x > 0, x, np.nan)  # here
        return y + 1

    def total(x):
        return x.sum(axis=1)  # here

    def product(x):
        return x.prod()  # here

    def overflow(a, b):
        return a @ b  # here

    assert_blames(message(ek.op(literal), floats(1, -1)), "constant", "position [1]")
    filled = ek.op(lambda x: ek.full((2,), np.nan))  # here
    assert_blames(message(filled, floats(1)), "the constant nan")
    assert_blames(message(ek.op(total), floats([1, 2], [np.inf, -np.inf])), "sum", "inf and -inf")
    assert_blames(message(ek.op(product), floats(2, 0, np.inf)), "product", "0.0 and inf")
    # A multiply-add onto an infinity keeps it, so the halves must be too long for one set of accumulators.
    halves = np.repeat(floats(1e30, -1e30), 1 << 15)
    assert_blames(message(ek.op(overflow), halves, abs(halves)), "inf and -inf")


def test_an_infinite_operand_is_followed_too():
    def ratio(x):
        large = ek.exp(x)
        return large / large.sum()  # here

    text = message(ek.op(ratio), floats(1, 100))
    assert_blames(text, "inf / inf")
    assert f"infinity was made by exp(100.0), at position [1], on line {ratio.__code__.co_firstlineno + 1}" in text
    assert "infinity came in with the argument x, at x[1]" in message(ek.op(ratio), floats(1, np.inf))


def test_a_nan_that_came_in():
    captured = floats(1, np.nan)

    @ek.op
    def layer(x, params, gain, *, power=2):
        y = x * params["w"][1] * gain  # here
        return y**power + ek.asarray(captured)

    x, clean = floats(1, 1), {"w": [floats(np.nan, 1), floats(1, 1)]}
    text = message(layer, x, {"w": [x, floats(np.nan, 1)]}, 1.0, power=3)
    assert_blames(text, "argument params['w'][1], at params['w'][1][0]")
    assert_blames(message(layer, x, clean, float("nan")), "argument gain")
    assert "captures, at [1]" in message(layer, x, clean, 1.0)


def test_out_may_overwrite_the_argument():
    for x in (floats(2, 0, 3), torch.tensor([2.0, 0, 3])):
        assert_blames(message(ek.op(logs), x, out=x), "log(-1.0)", "position [1]")


def test_dynamic_axes_views_and_half_types():
    op = ek.op(logs, dynamic={"x": (0,)})
    for size in (3, 7):
        assert_blames(message(op, np.arange(size, dtype=np.float32)[::-1]), f"position [{size - 1}]")
    assert_blames(message(op, floats(2, 0).astype(ml_dtypes.bfloat16)), "log(-1.0)")


def test_transforms():
    x = floats(1, 0, 4)
    assert_blames(message(ek.grad(roots), x), "0.0 / 0.0", "of sqrt", "position [1]", gradient=True)
    assert_blames(message(ek.vjp(roots, x)[1], np.float32(1)), "position [1]", gradient=True)
    assert_blames(message(ek.grad(roots), -x), "sqrt(-1.0)")
    assert_blames(message(ek.vmap(logs), floats([2, 2], [0, 2])), "batch=1, position [0]")


def test_a_layer_is_blamed_on_its_caller():
    def model(x):
        y = ek.nn.softmax(x, -1)  # here
        return y + 1

    x = floats([1, 2], [np.inf, 1])
    assert_blames(message(ek.op(model), x), "inf - inf")
    ek.nn.softmax(x, -1)
    assert message(ek.nn.softmax, x, -1).splitlines()[2].endswith("# the call")


def test_the_step_of_a_scan_and_of_its_gradient():
    def total(xs):
        def step(carry, x):
            root = ek.sqrt(carry * x)  # here
            return root + 1, root

        return ek.scan(step, ek.ones(2), xs)[0].sum()

    xs = np.ones((7, 2), np.float32)
    xs[2, 1] = -1
    assert_blames(message(ek.op(total), xs), "step 2, position [1]")

    def damped(xs):
        def step(carry, x):
            root = ek.sqrt(carry * x)  # here
            return root * x + 1, None

        return ek.scan(step, xs[0], xs)[0].sum()

    xs[2, 1] = 0
    assert_blames(message(ek.grad(damped), xs), "step 2, position [1]", gradient=True)

    def apart(xs):
        return ek.scan(lambda carry, x: (carry + ek.sqrt(x) * x, None), ek.zeros(2), xs)[0].sum()  # here

    assert_blames(message(ek.grad(apart), xs), "step 2, position [1]", gradient=True)


def test_the_earliest_step_is_blamed():
    def total(xs):
        return ek.scan(lambda carry, x: (ek.log(x) + carry, None), 0.0, xs)[0]  # here

    assert_blames(message(ek.op(total), floats(1, -2, 1, -4)), "log(-2.0), at step 1")


def test_nested_scans_and_while_loops(monkeypatch):
    monkeypatch.setattr("einkern.ir.blame._HISTORY_BYTES", 0)

    def nested(xs):
        def row(carry, xs):
            return ek.scan(lambda total, x: (total + ek.log(x), None), carry, xs)[0], carry  # here

        return ek.scan(row, 0.0, xs)[1]

    xs = np.ones((9, 6), np.float32)
    xs[3, 4] = -1
    assert_blames(message(ek.op(nested), xs), "result[4]", "step 3, step 4")

    def countdown(x, stop):
        def body(carry):
            n, total = carry
            return n + 1, total + ek.sqrt(x[i] - n)  # here

        i = ek.index("i")
        return ek.tensor(i, ek.while_loop(lambda carry: carry[0] < stop[i], body, (0, x[i]))[1])

    assert_blames(message(ek.op(countdown), floats(1, 4), np.array([2, 9])), "sqrt(-1.0)", "step 5, i=1")


def test_what_lies_outside_a_range_is_not_blamed():
    @ek.op
    def segments(x, starts, stops):
        n = ek.index("n")
        e = ek.index("e", start=starts[n], stop=stops[n])
        terms = ek.log(x[e])  # here
        return ek.tensor(n, ek.sum(terms / ek.sum(x[e] * x[e], over=e), over=e))

    text = message(segments, floats(-1, 1, 1, -2, 1, -3), np.array([1, 4]), np.array([3, 6]))
    assert_blames(text, "log(-3.0)", "n=1, e=5")


def test_indexed_writes():
    def write(x, at, values):
        k = ek.index("k")
        old = ek.sqrt(x)
        return old.at[at[k]].set(ek.log(values[k]), over=k)  # here

    def add(x, at, values):
        k = ek.index("k")
        return x.at[at[k]].add(values[k], over=k)  # here

    at = np.array([0, 1, 0, 1])
    assert_blames(message(ek.op(write), floats(-1, -1), at, floats(-1, -2, 1, -4)), "log(-4.0)", "k=3")
    assert_blames(message(ek.op(add), floats(0, np.inf), at, floats(1, 1, 1, -np.inf)), "inf and -inf")


def test_a_gradient_rule():
    @ek.op
    def double(x):
        return 2 * x

    @double.defvjp
    def _(cotangent, output, x):
        return cotangent * ek.log(x)  # the rule

    def loss(x):
        y = double(x)  # here
        return y.sum()

    text = message(ek.grad(loss), floats(1, -1))
    assert_blames(text, "log(-1.0)", "position [1]", gradient=True)
    assert text.endswith("# the rule")


def test_pytorch():
    op, x = ek.op(roots), torch.tensor([1.0, 0], requires_grad=True)
    assert_blames(message(op, -x), "sqrt(-1.0)")
    assert_blames(message(op(x).backward), "0.0 / 0.0", "position [1]", gradient=True)
    assert_blames(message(torch.autograd.grad, op(x), x, create_graph=True), gradient=True)
    assert_blames(message(torch.func.grad(op), x), gradient=True)
    assert_blames(message(torch.func.vmap(op), -x), "sqrt(-1.0)")
    assert "came in with the gradient of a result" in message(op(x + 1).backward, torch.tensor(np.nan))


def test_tensors_without_values_pass():
    with ek.debug_nans():
        assert ek.op(logs)(torch.empty(2, device="meta")).is_meta
        with FakeTensorMode():
            assert ek.op(logs)(torch.empty(2)).shape == (2,)


def test_backward_on_another_thread_belongs_to_the_block_of_its_forward():
    op, x = ek.op(roots), torch.tensor([1.0, 0], requires_grad=True)
    with ThreadPoolExecutor(1) as other:
        with ek.debug_nans():
            first, second = op(x), op(x)
            assert_blames(str(other.submit(first.backward).exception()), gradient=True)
            other.submit(lambda: op(x).backward()).result()
        second.backward()


def test_blocks_nest_and_belong_to_their_thread():
    op, x, results = ek.op(logs), floats(0), []
    with ek.debug_nans():
        message(op, x)
        thread = threading.Thread(target=lambda: results.append(op(x)))
        thread.start()
        thread.join()
        with pytest.raises(FloatingPointError):
            op(x)
    assert np.isnan([*results, op(x)]).all()


def test_a_body_that_has_changed_since_its_trace():
    parts = [ek.log, 1.0]
    op = ek.op(lambda x: parts[0](x - parts[1]))  # here
    op(floats(0))
    parts[1] = 5.0
    assert_blames(message(op, floats(0)), "log(-1.0)")
    parts[0] = ek.exp
    assert "log(-1.0)" in (text := message(op, floats(0))) and "retrace" in text


def test_a_deep_program():
    def chain(x, w):
        x = ek.log(x)  # here
        for _ in range(70):
            x = x + ek.tanh(x @ w)
        return x

    x = np.ones((520, 8), np.float32)
    x[500, 3] = -1
    assert_blames(message(ek.op(chain).reference, x, np.eye(8, dtype=np.float32)), "position [500, 3]")


def test_attention_never_holds_its_scores():
    @ek.op
    def attend(q, k, v):
        return ek.nn.scaled_dot_product_attention(q, k, v)  # here

    q, k, v = np.ones((3, 8, 2048, 16), np.float32)
    attend(q, k, v)
    q[5, 2000, 3] = np.inf
    tracemalloc.start()
    try:
        assert_blames(message(attend, q, k, v), "inf - inf", "[5, 2000, 0]")
        assert tracemalloc.get_traced_memory()[1] < 8 * 2048 * 2048
    finally:
        tracemalloc.stop()
