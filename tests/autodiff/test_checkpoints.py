import pickle

import numpy as np
import pytest
import torch
from differentiable import CASES, RULED, case, scanned, their_nested_scans, their_scanned
from oracles import arrays, assert_close, assert_matches_torch, assert_same, assert_second_order_matches_torch, normal

import einkern as ek
from einkern.compiler.pipeline import compile_program
from einkern.ir.canonical import fingerprint
from einkern.jit.arguments import layout_of
from einkern.runtime.targets import gpu_named, target_named

ROWS, WIDTH, HIDDEN = 512, 16, 256


def block(x, up, down):
    return x + ek.sigmoid(x @ up) @ down


def their_block(x, up, down):
    return x + (x @ up).sigmoid() @ down


def stack(layer):
    def function(weights, x):
        for up, down in weights:
            x = layer(x, up, down)
        return (x * x).sum()

    return function


@ek.checkpoint
def decorated(x, w, *, power=1):
    return ek.tanh(x @ w) ** power


@pytest.mark.parametrize("name", CASES | RULED)
def test_nested_and_closing_over_everything(interpret, name):
    ours, theirs, inputs = case(name)

    def inner(*values):
        values = [value * 2 for value in values]
        return ek.sin(ek.checkpoint(lambda: ours(*values))())

    assert_matches_torch(interpret, ek.checkpoint(inner), lambda *x: theirs(*(2 * v for v in x)).sin(), *inputs)


@pytest.mark.parametrize("name", ["layers", "max at", "range sum", "scan", "while"])
def test_higher_derivatives(interpret, name):
    ours, theirs, (x, *rest) = case(name)
    assert_second_order_matches_torch(interpret, ek.checkpoint(ours), theirs, x, *rest)

    def curvature(function):
        def pushed(x):
            return ek.jvp(lambda x: function(x, *rest), (x,), (x,))[1].sum()

        slope = ek.grad(lambda x: ek.sin(function(x, *rest)).sum())
        return interpret(
            lambda x: (ek.jvp(slope, (x,), (x,))[1], ek.grad(pushed)(x), ek.jacobian(function)(x, *rest)), x
        )

    for pair in zip(curvature(ek.checkpoint(ours)), curvature(ours), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", ["layers", "sort", "set", "range max", "scan", "while", *RULED])
def test_in_the_step_of_a_scan(interpret, name):
    ours, theirs, (x, *rest) = case(name)

    def looped(h, xs, *rest):
        step = ek.checkpoint(lambda h, x: (ek.sin(h + ours(x * h, *rest).sum()), h * x))
        return ek.scan(step, h, xs)[1]

    def their_looped(h, xs, *rest):
        ys = []
        for x in xs:
            h, y = (h + theirs(x * h, *rest).sum()).sin(), h * x
            ys.append(y)
        return torch.stack(ys)

    assert_matches_torch(interpret, looped, their_looped, np.float64(0.9), np.stack([x, -x, x / 2]), *rest)


def test_scans_of_checkpoints(run, interpret):
    step = ek.checkpoint(lambda h, x, w: ek.tanh(h @ (w * w) + x))
    theirs, inputs = their_scanned(lambda h, x, w: (h @ (w * w) + x).tanh()), arrays((3,), (4, 3), (3, 3))
    assert_matches_torch(run, scanned(step), theirs, *inputs)
    assert_second_order_matches_torch(interpret, scanned(step), theirs, *inputs)

    def nested(h, xs):
        inner = ek.checkpoint(lambda h, x: ek.scan(lambda c, v: (ek.sin(c * v) + h, None), h, x)[0])
        return ek.scan(lambda h, x: (inner(h, x), None), h, xs)[0]

    assert_matches_torch(run, nested, their_nested_scans, *arrays((2,), (3, 4)))


def test_arguments_of_every_kind(run):
    def f(params, places, name, *, scale, over):
        return {"y": ek.sum(getattr(ek, name)(params["w"][0][places] * scale), over=over), "at": places + 1, "no": None}

    def ours(w, scale):
        (i,) = ek.indices("i")
        out = ek.checkpoint(f)({"w": [w[i], 3]}, ek.asarray([2, 0]), "sin", scale=scale, over=i)
        return out["y"] * out["at"]

    def theirs(w, scale):
        return (w[:, [2, 0]] * scale).sin().sum(0) * torch.tensor([3, 1])

    assert_matches_torch(run, ours, theirs, *arrays((4, 3), ()))


def test_free_indices_and_ranges(interpret):
    x, up, down = arrays((5, 3), (3, 4), (4, 3))
    rows = ek.vmap(ek.grad(lambda up, row: ek.checkpoint(block)(row, up, down).sum()), in_axes=(None, 0))
    want = torch.autograd.functional.jacobian(
        lambda up: their_block(torch.tensor(x), up, torch.tensor(down)).sum(1), torch.tensor(up)
    )
    assert_close(interpret(rows, up, x), want)

    def ranged(x, w):
        n = ek.index("n", 5)
        e = ek.index("e", stop=n + 1)
        rows = ek.checkpoint(lambda row: ek.tanh(row @ w))(x[e])
        return ek.tensor(n, ek.checkpoint(lambda rows: ek.sum(ek.sin(rows), over=e))(rows))

    assert_matches_torch(interpret, ranged, lambda x, w: (x @ w).tanh().sin().cumsum(0), x, up)


def test_dynamic_axes():
    slope = ek.grad(ek.op(stack(ek.checkpoint(block)), dynamic={"x": (0,)}))
    up, down = arrays((3, 4), (4, 3))
    for rows in (5, 9, 0):
        x, weights = normal(rows, 3), [(torch.tensor(up, requires_grad=True), torch.tensor(down))]
        (want,) = torch.autograd.grad(stack(their_block)(weights, torch.tensor(x)), weights[0][0])
        assert_close(slope([(up, down)], x)[0][0], want)


def test_a_scan_of_dynamic_length():
    def slope(wrap):
        loss = ek.op(
            lambda h, xs, w: scanned(wrap(lambda h, x, w: ek.sin(h @ w + x)))(h, xs, w).sum(), dynamic={"xs": 0}
        )
        return ek.grad(loss, (0, 1, 2)).reference

    ours, plain = slope(ek.checkpoint), slope(lambda step: step)
    for steps in (4, 1, 0):
        inputs = arrays((3,), (steps, 3), (3, 3))
        for pair in zip(ours(*inputs), plain(*inputs), strict=True):
            assert_close(*pair)


def test_a_branch_not_taken_stays_out_of_the_gradient(run):
    def f(x):
        return ek.where(x > 0, ek.checkpoint(ek.sqrt)(x), x) + ek.checkpoint(ek.where)(x > 0, ek.sqrt(x), 0)

    assert run(ek.grad(lambda x: f(x).sum()), np.array([-1.0, 0, 4])).tolist() == [1, 1, 0.5]


def test_dropout_has_one_mask():
    def f(x, seed):
        y = ek.checkpoint(lambda x: ek.nn.dropout(x, 0.5, seed=seed))(x)
        return y.sum(), y

    slope, x = ek.grad(f, has_aux=True), np.ones(200)
    (first, kept), (second, others) = slope(x, 1), slope(x, 2)
    assert_same(first, kept)
    assert_same(second, others)
    assert (first != second).any()


def test_half_types():
    x, up, down = arrays((5, 3), (3, 4), (4, 3), dtype=np.float16)

    def slope(wrap):
        return ek.op(lambda x, up, down: ek.grad(lambda x: wrap(lambda x: block(x, up, down))(x).sum())(x))(x, up, down)

    assert_same(slope(ek.checkpoint), slope(lambda f: f))


def test_checks_still_raise():
    slope = ek.grad(lambda x, at: ek.checkpoint(lambda x: ek.sin(x[at]))(x).sum())
    with pytest.raises(ek.BoundsError, match=r"subscript 3(.|\n)*x\[at\]"):
        slope(normal(3), np.array([0, 3]))


def test_outside_an_op_it_is_an_op():
    x, w = arrays((2, 3), (3, 4))
    on_an_op = ek.checkpoint(ek.op(lambda x, w, power: ek.tanh(x @ w) ** power, static="power"))
    for op in (decorated, decorated.reference, pickle.loads(pickle.dumps(decorated)), on_an_op):
        assert_close(op(x, w, power=2), np.tanh(x @ w) ** 2)
    assert torch.autograd.gradgradcheck(decorated, [torch.tensor(each, requires_grad=True) for each in (x, w)])
    with pytest.raises(ek.TraceError, match="checkpoint takes a function"):
        ek.checkpoint(x)


def specs(depth):
    return [(ek.spec((WIDTH, HIDDEN)), ek.spec((HIDDEN, WIDTH)))] * depth, ek.spec((ROWS, WIDTH))


def test_without_a_gradient_it_is_the_same_program():
    plain, marked = (ek.op(stack(layer)).compile(*specs(2))._program for layer in (block, ek.checkpoint(block)))
    assert fingerprint(plain) == fingerprint(marked)


def layers(weights, x):
    return stack(ek.checkpoint(block))(weights, x)


def shared(weights, x):
    (up, down), *_ = weights
    return stack(lambda x, *_: ek.checkpoint(lambda x: block(x, up, down))(x))(weights, x)


def side_by_side(weights, x):
    return sum(ek.checkpoint(block)(x, *pair).sum() for pair in weights)


def pushed_stack(weights, x):
    return ek.jvp(lambda x: layers(weights, x), (x,), (x,))[1]


def workspace(op, *arguments, target):
    """What `op.compile` would report, without the time that it takes to generate code."""
    flat, leaves = op._parse(arguments, {})
    variant = flat.variant(tuple(map(layout_of, leaves)))
    return compile_program(variant.program(variant.results), gpu_named(target) or target_named(target)).workspace_bytes


@pytest.mark.parametrize(
    ("loss", "target", "arrays_kept"),
    [
        (layers, "cpu", 1),
        (layers, "sm_80", 1),
        (shared, "cpu", 1),
        (side_by_side, "sm_80", 0),
        (pushed_stack, "sm_80", 2),
    ],
)
def test_the_workspace_grows_with_the_arguments_only(loss, target, arrays_kept):
    shallow, deep = (workspace(ek.value_and_grad(loss), *specs(n), target=target) for n in (3, 5))
    assert deep - shallow <= 2 * 4 * (arrays_kept * ROWS * WIDTH + 2 * WIDTH * HIDDEN) + 4096


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_scan_of_checkpointed_scans_holds_its_carries_and_one_inner_run(target):
    def loss(w, h, xs):
        inner = ek.checkpoint(lambda h, xs: ek.scan(lambda h, x: (ek.tanh(h @ w + x), None), h, xs)[0])
        return ek.scan(lambda h, xs: (inner(h, xs), None), h, xs)[0].sum()

    shapes = (WIDTH, WIDTH), (ROWS, WIDTH), (100, 50, WIDTH)
    needed = workspace(ek.grad(loss), *map(ek.spec, shapes), target=target)
    assert needed <= (100 + 4 * 50 + 10) * 4 * ROWS * WIDTH


def test_a_rule_in_a_checkpointed_step_keeps_its_checks():
    shifted = ek.op(lambda h, at: h * 2)
    shifted.defvjp(lambda cotangent, output, h, at: (cotangent * cotangent[at], None))
    slope = ek.grad(lambda h, at: ek.scan(ek.checkpoint(lambda h, k: (shifted(h, k), None)), h, at)[0].sum())
    with pytest.raises(ek.BoundsError):
        slope.reference(normal(2), np.array([0, 2]))


def test_pytorch_saves_the_arguments_only():
    x, *flat = (torch.tensor(each / 4, requires_grad=True) for each in arrays((6, 3), *[(3, 5), (5, 3)] * 3))
    weights, saved = list(zip(flat[::2], flat[1::2], strict=True)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = ek.op(stack(ek.checkpoint(block)))(weights, x)
    made = [tensor for tensor in saved if not any(tensor is leaf for leaf in (x, *flat))]
    assert [tuple(tensor.shape) for tensor in made] == [(6, 3)] * 3
    found = [torch.autograd.grad(each, (x, *flat)) for each in (loss, stack(their_block)(weights, x))]
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-11)
