import numpy as np
import pytest
import torch
from oracles import arrays, assert_close, assert_matches_torch, assert_same, assert_second_order_matches_torch, normal

import einkern as ek


def loss(w, x):
    return ek.tanh(x @ w).sum()


def slope(w, x):
    """The gradient of `loss` with respect to `w`, for each row of `x`."""
    return x[..., None] * (1 - np.tanh(x @ w) ** 2)[..., None, :]


def test_nested_arguments_and_aux(run):
    def f(params, k, x):
        return (params["a"] * x).sum() * k, {"seen": params["b"][0] + 1}

    params, x = {"a": normal(3), "b": [normal(2), None]}, normal(3, seed=1)
    (value, aux), (dx, dparams) = run(ek.value_and_grad(f, (-1, 0), has_aux=True), params, 2, x)
    assert_close(value, 2 * params["a"] @ x)
    assert_close(aux["seen"], params["b"][0] + 1)
    assert_close(dx, 2 * params["a"])
    assert_close(dparams["a"], 2 * x)
    assert_same(dparams["b"][0], np.zeros(2))
    assert dparams["b"][1] is None


def test_a_closure_over_the_same_value_is_not_the_argument(run):
    def f(x):
        return ek.grad(lambda y: x * y)(x), ek.grad(lambda x: x * ek.grad(lambda y: x + y)(x))(x)

    assert run(f, np.float64(3)) == (3, 1)


def test_stop_gradient_holds_at_every_order(run):
    def f(x):
        return x * x * ek.stop_gradient({"x": x})["x"]

    assert run(lambda x: (f(x), ek.grad(f)(x), ek.grad(ek.grad(f))(x)), np.float64(3)) == (27, 18, 6)


def test_each_value_of_a_free_index_has_its_own_gradient(run):
    def f(w, x):
        n = ek.index("n")
        closed_over = ek.tensor(n, ek.grad(lambda w: loss(w, x[n]))(w))
        return (
            closed_over,
            ek.vmap(ek.grad(loss), (None, 0))(w, x),
            ek.grad(lambda w: ek.vmap(loss, (None, 0))(w, x).sum())(w),
        )

    w, x = arrays((3, 2), (5, 3))
    closed_over, mapped, summed = run(f, w, x)
    assert_close(closed_over, slope(w, x))
    assert_close(mapped, slope(w, x))
    assert_close(summed, slope(w, x).sum(0))


def test_an_index_that_is_both_bound_and_free_in_the_function(run):
    def f(w, x):
        n = ek.index("n")
        return ek.tensor(n, ek.grad(lambda w: w * x[n] * ek.sum(w * x[n], over=n))(w))

    x = normal(4)
    assert_close(run(f, np.float64(1.5), x), 3 * x * x.sum())


def test_a_mapped_pullback_gives_the_jacobian(run):
    def f(x, w, eye):
        return ek.vmap(ek.vjp(lambda x: ek.cumsum(ek.tanh(w @ x[ek.asarray([2, 0, 0])]), 0), x)[1])(eye)[0]

    x, w = arrays((3,), (4, 3))
    want = torch.func.jacrev(lambda x: (torch.from_numpy(w) @ x[[2, 0, 0]]).tanh().cumsum(0))(torch.from_numpy(x))
    assert_close(run(f, x, w, np.eye(4)), want)


def test_vmap_axes(run):
    def f(pair, scale):
        return pair[0] * pair[1].sum() * scale, scale

    a, b = arrays((2, 3), (3, 4))
    mapped, scale = run(ek.vmap(f, ((1, 0), None), (-1, None)), (a, b), 2)
    assert_close(mapped, a * b.sum(1) * 2)
    assert scale == 2


def test_outside_an_op():
    w, x = arrays((3, 2), (5, 3))
    assert_close(ek.grad(loss)(w, x), slope(w, x).sum(0))
    assert_close(ek.vmap(ek.grad(loss), (None, 0)).reference(w, x), slope(w, x))
    compiles = ek.cache_info().compiles
    ek.grad(loss)(w, x)
    assert ek.cache_info().compiles == compiles

    op = ek.op(lambda x, power: (x**power).sum(), static=("power",))
    assert ek.grad(op) is ek.grad(op)
    assert_close(ek.grad(op)(x, 3), 3 * x * x)


def test_a_pullback_outside_an_op_remembers_its_call():
    x, scale = np.array([1.0, 2.0]), 3
    out, pullback = ek.vjp(lambda x, k: x * x * k * scale, x, 2)
    x[:], scale = 0, 0
    assert_same(out, np.array([6.0, 24]))
    assert_same(pullback(np.ones(2))[0], np.array([12.0, 24]))
    assert pullback(np.ones(2))[1] is None


@ek.op
def surrogate(x, w, *, gain=2):
    return ek.round(x * w)


@surrogate.defvjp
def _(cotangent, output, x, w, *, gain):
    return cotangent * ek.cos(x) * gain, cotangent * x + output * 0


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(x)
        return (x * w).round()

    @staticmethod
    def backward(context, cotangent):
        (x,) = context.saved_tensors
        return cotangent * x.cos() * 2, cotangent * x


def test_a_rule_replaces_the_gradient_and_is_itself_differentiated(run):
    x, w = arrays((4,), (4,))
    assert_matches_torch(run, surrogate, Surrogate.apply, x, w)
    assert_second_order_matches_torch(run, surrogate, Surrogate.apply, x, w)


def test_a_rule_under_vmap_sums_for_a_shared_argument(run):
    def theirs(x, w):
        return torch.stack([Surrogate.apply(row, w) for row in x])

    assert_matches_torch(run, ek.vmap(surrogate, (0, None)), theirs, *arrays((3, 4), (4,)))


def test_a_rule_with_nested_results_and_none(run):
    split = ek.op(lambda x, y: {"a": x + y, "b": x - y})
    split.defvjp(lambda cotangent, output, x, y: (cotangent["a"] * 10 + cotangent["b"] + output["b"], None))
    assert run(ek.grad(lambda x, y: split(x, y)["a"], (0, 1)), np.float64(5), np.float64(2)) == (13, 0)


@pytest.mark.parametrize(
    ("rule", "message"), [(lambda g, out, x: (g, g), "one gradient or None"), (lambda g, out, x: g[:1], "shape of")]
)
def test_a_rule_that_does_not_fit_is_refused(interpret, rule, message):
    op = ek.op(lambda x: x * 2)
    op.defvjp(rule)
    with pytest.raises(ek.ShapeError, match=message):
        interpret(ek.grad(lambda x: op(x).sum()), normal(3))


def test_a_rule_cannot_silently_drop_a_closure(interpret):
    def f(w):
        scaled = ek.op(lambda x: x * w)
        scaled.defvjp(lambda cotangent, output, x: cotangent * w)
        return scaled(w)

    with pytest.raises(ek.TraceError, match="closes over"):
        interpret(ek.grad(f), 1.0)


def looped(step, carry, xs, reverse=False):
    ys = {}
    for t in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, xs[t])
    return carry, torch.stack([ys[t] for t in sorted(ys)])


def recurrent(xp, scan, rule, xs, h, w):
    def step(carry, x):
        h, total, count = carry
        return (xp.tanh(h @ w + x), total + h.sum() * count, count + 1), h * x

    (h, total, _), ys = scan(step, (h, h[0], 0), xs, reverse=True)
    return ys + h * total


def nested(xp, scan, rule, xs, h, w):
    def step(h, x):
        last, inner = scan(lambda c, row: (xp.sin(c * row + x), c.sum()), h, w)
        return last + inner, inner

    return scan(step, h, xs)[1]


def ruled(xp, scan, rule, xs, h, w):
    return scan(lambda h, x: (rule(h + x, w[0] * 3) / 3 + h * w[1], h), h, xs)[1]


@pytest.mark.parametrize("model", [recurrent, nested, ruled])
@pytest.mark.parametrize("check", [assert_matches_torch, assert_second_order_matches_torch], ids=["first", "second"])
def test_scans(run, check, model):
    check(
        run,
        lambda *values: model(ek, ek.scan, surrogate, *values),
        lambda *tensors: model(torch, looped, Surrogate.apply, *tensors),
        *arrays((4, 3), (3,), (3, 3)),
    )


def test_a_carry_that_no_result_uses_cannot_make_a_nan(run):
    def f(xs):
        return ek.scan(lambda c, x: ((c[0] + x, ek.sqrt(c[0])), None), (0.0, 0.0), xs)[0][0]

    assert_same(run(ek.grad(f), np.zeros(3)), np.ones(3))
    assert_same(run(ek.grad(f), np.zeros(0)), np.ones(0))
