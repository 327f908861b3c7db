import numpy as np
import pytest
import torch
from differentiable import CASES, RULED, case, doubled_slope, grown, their_grown
from oracles import arrays, assert_close, assert_matches_torch, assert_same, normal

import einkern as ek


def their_jvp(function, primals, tangents):
    return torch.autograd.functional.jvp(function, tuple(primals), tuple(tangents), create_graph=True)


def directions(inputs):
    return [normal(*x.shape, seed=7 + n) for n, x in enumerate(inputs)]


def tensors(inputs):
    return [torch.tensor(x) for x in inputs]


@pytest.mark.parametrize("name", CASES | RULED)
def test_against_pytorch(interpret, name):
    ours, theirs, inputs = case(name)
    got = interpret(lambda primals, tangents: ek.jvp(ours, primals, tangents), inputs, directions(inputs))
    for pair in zip(got, their_jvp(theirs, tensors(inputs), tensors(directions(inputs))), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", CASES | RULED)
def test_mapped_tangents_give_the_jacobian(interpret, name):
    ours, theirs, (x, *rest) = case(name)

    def columns(basis, x, *rest):
        return ek.vmap(lambda t: ek.jvp(lambda x: ours(x, *rest), (x,), (t,)), out_axes=(None, -1))(basis)[1]

    got = interpret(columns, np.eye(x.size).reshape(-1, *x.shape), x, *rest)
    want = torch.autograd.functional.jacobian(lambda x: theirs(x, *tensors(rest)), torch.tensor(x))
    assert_close(got, want.reshape(got.shape))


@pytest.mark.parametrize("name", CASES)
def test_it_nests_with_gradients_and_itself(interpret, name):
    ours, theirs, inputs = case(name)
    along, places = directions(inputs), tuple(range(len(inputs)))

    def pushed(*primals):
        return ek.jvp(ours, primals, along)[1]

    def their_pushed(*primals):
        return their_jvp(theirs, primals, tensors(along))[1]

    assert_matches_torch(interpret, pushed, their_pushed, *inputs)
    twice = interpret(lambda *primals: ek.jvp(pushed, primals, along)[1], *inputs)
    assert_close(twice, their_jvp(their_pushed, tensors(inputs), tensors(along))[1])
    slopes = ek.grad(lambda *primals: ek.sin(ours(*primals)).sum(), places)
    want = torch.autograd.functional.vhp(lambda *x: theirs(*x).sin().sum(), (*tensors(inputs),), (*tensors(along),))
    for pair in zip(interpret(lambda *primals: ek.jvp(slopes, primals, along)[1], *inputs), want[1], strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "sqrt", "cos", "tan", "asin", "sigmoid", "erf", "abs"]
)
def test_functions(interpret, name):
    x, t = np.array([0.2, 0.7]), normal(2)
    got = interpret(lambda x, t: ek.jvp(lambda x: getattr(ek, name)(x) ** x / x, (x,), (t,))[1], x, t)
    assert_close(got, their_jvp(lambda x: getattr(torch, name)(x) ** x / x, tensors([x]), tensors([t]))[1])


def test_nested_arguments_integers_and_aux():
    def f(params, places):
        return {"y": params["a"][places] * params["b"], "at": params["a"].argmax()}, params["b"] + 1

    (a, t), places = arrays((3,), (3,)), np.array([2, 0])
    out, tangent, aux = ek.jvp(f, ({"a": a, "b": 2.0}, places), [{"b": None, "a": t}, None], has_aux=True)
    assert_close(out["y"], 2 * a[places])
    assert_close(tangent["y"], 2 * t[places])
    assert (out["at"], tangent["at"], aux) == (a.argmax(), None, 3)
    assert ek.jvp(lambda x: x**3, (2.0,), (1.0,)) == (8, 12)
    assert_same(ek.jvp(lambda x: ek.floor(x) + ek.stop_gradient(x), (a,), (t,))[1], np.zeros(3))


def test_a_tangent_has_the_dtype_of_its_result():
    x = np.float16([1, 2])
    _, (half, wide) = ek.jvp(lambda x: (x * x, x.astype("float64") * 3), (x,), (x,))
    assert_same(half, np.float16([2, 8]))
    assert_same(wide, np.float64([3, 6]))


def test_free_indices(interpret):
    def f(w, x, t):
        (i,) = ek.indices("i")
        own = ek.jvp(lambda w: ek.sin(w * x[i]), (w,), (t[i],))[1]
        shared = ek.jvp(lambda row: ek.sin(w * row), (x[i],), (t[0],))[1]
        rebound = ek.jvp(lambda w: ek.sum(ek.sin(w * x[i]), over=i), (w,), (t[i],))[1]
        return [ek.tensor(i, each) for each in (own, shared, rebound)]

    w, x, t = arrays((3,), (4, 3), (4, 3))
    slope = np.cos(w * x)
    for pair in zip(interpret(f, w, x, t), (slope * x * t, slope * w * t[0], (slope * x).sum(0) * t), strict=True):
        assert_close(*pair)


def test_a_closure_over_the_same_value_is_not_the_argument(interpret):
    def f(x):
        return ek.jvp(lambda x: x * ek.jvp(lambda y: x + y, (x,), (1.0,))[1], (x,), (1.0,))[1]

    assert interpret(f, np.float64(3)) == 1


def test_inside_a_scan_and_its_gradient(interpret):
    def ours(h, xs):
        return ek.scan(lambda h, x: (ek.jvp(lambda h: ek.sin(h * x), (h,), (x,))[1], None), h, xs)[0]

    def theirs(h, xs):
        for x in xs:
            h = (h * x).cos() * x * x
        return h

    assert_matches_torch(interpret, ours, theirs, *arrays((2,), (3, 2)))


def test_corners(run):
    def f(x):
        cut_off = ek.where(x > 0, ek.sqrt(x), x), ek.sqrt(ek.maximum(x - 3, 0)), ek.norm(x * 0), (x * x).max()
        return *cut_off, ek.sqrt(x * 0 + 1)[0] + ek.sqrt(ek.zeros(()))

    got = run(lambda x, t: ek.jvp(f, (x,), (t,))[1], np.array([-4.0, 0, 4]), np.array([1.0, 2, 4]))
    assert [each.tolist() for each in got] == [[1, 2, 1], [0, 0, 2], 0, -8, 0]


def test_a_while_loop_needs_no_limit(run):
    x, t = arrays((5,), (5,))
    got = run(lambda x, t: ek.jvp(lambda x: grown(x, None), (x,), (t,))[1], x, t)
    assert_close(got, their_jvp(their_grown, tensors([x]), tensors([t]))[1])


def test_a_scan_stores_no_steps_and_its_length_may_be_dynamic():
    @ek.op(dynamic={"xs": (0,)})
    def pushed(h, xs):
        return ek.jvp(lambda h: ek.scan(lambda h, x: (ek.sin(h) * x, None), h, xs)[0], (h,), (h,))[1]

    for steps in (0, 3, 6):
        h = t = normal(4)
        got = pushed(h, xs := normal(steps, 4))
        for x in xs:
            h, t = np.sin(h) * x, np.cos(h) * x * t
        assert_close(got, t)
    assert pushed.compile(h, ek.spec((100_000, 4), "float64")).workspace_bytes < 1000


def test_checks_still_raise():
    with pytest.raises(ek.BoundsError):
        ek.jvp(
            lambda x, at: ek.scan(lambda h, k: (h * x[k], None), x, at)[0], (normal(2), np.array([0, 2])), (1.0, None)
        )


def test_a_rule_in_a_scan_keeps_its_checks(interpret):
    doubled = ek.op(lambda h, at: h * 2)
    doubled.defvjp(lambda cotangent, output, h, at: (cotangent * h[at], None))

    def pushed(h, places):
        return ek.jvp(lambda h: ek.scan(lambda h, at: (doubled(h, at), None), h, places)[0], (h,), (h,))

    with pytest.raises(ek.BoundsError):
        interpret(pushed, normal(2), np.array([0, 2]))


def test_pytorch_goes_the_same_way():
    x, t = tensors(arrays((5,), (5,)))
    got = torch.func.jvp(ek.op(lambda x: grown(x, None)), (x,), (t,))[1]
    assert_close(got.numpy(), their_jvp(their_grown, [x], [t])[1])


@pytest.mark.parametrize(
    ("primals", "tangents", "kind", "message"),
    [
        (normal(3), normal(3), ek.TraceError, "primals in a tuple or list"),
        ((normal(3),), (normal(3), normal(3)), ek.ShapeError, r"tangents are \(\*, \*\), but the primals are \(\*,\)"),
        (({"a": normal(3)},), ({"b": normal(3)},), ek.ShapeError, "the tangents are"),
        ((normal(3),), (normal(1),), ek.ShapeError, r"must have the shape of <float64\[3\]>"),
        ((normal(3),), (np.float32([1, 2, 3]),), ek.TraceError, r"must have the dtype of <float64\[3\]>"),
        ((np.arange(3),), (normal(3),), ek.TraceError, "its tangent must be None"),
    ],
)
def test_mistakes_quote_the_line(primals, tangents, kind, message):
    with pytest.raises(kind, match=message + r"(.|\n)*ek.jvp\(ek.sin, primals, tangents\)"):
        ek.jvp(ek.sin, primals, tangents)


def test_a_rule_may_not_close_over_what_is_differentiated():
    def f(x):
        inner = ek.op(lambda y: doubled_slope(y, 2.0) * x)
        inner.defvjp(lambda cotangent, output, y: cotangent)
        return inner(x)

    with pytest.raises(ek.TraceError, match="closes over"):
        ek.jvp(f, (normal(3),), (normal(3),))
