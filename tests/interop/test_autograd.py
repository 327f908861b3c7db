import gc
import math
import weakref

import custom_ops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import einkern as ek

DERIVED = [op for op in custom_ops.GALLERY if op not in custom_ops.SURROGATES]

multiply = ek.op(lambda a, b: a * b)


@ek.op
def dense(x, w, gain):
    return ek.tanh(x @ w) * gain


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).requires_grad_()


def assert_same_gradients(ours, theirs, inputs, **tolerances):
    seed = torch.randn(theirs.shape).to(theirs.dtype)
    torch.testing.assert_close(ours, theirs, **tolerances)
    found, wanted = (torch.autograd.grad(y, inputs, seed) for y in (ours, theirs))
    torch.testing.assert_close(found, wanted, **tolerances)


def saved_by(call):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(tuple(t.shape)) or t, lambda t: t):
        call()
    return sorted(shapes)


@pytest.mark.parametrize("op", DERIVED, ids=lambda op: op.__name__)
def test_the_gallery_passes_gradcheck_and_gradgradcheck(op):
    torch.manual_seed(0)
    tensors = [torch.tensor(array, requires_grad=True) for array in custom_ops.GALLERY[op]]
    assert gradcheck(op, tensors, fast_mode=True)
    assert gradgradcheck(op, tensors, fast_mode=True)


def test_a_rule_replaces_the_derived_gradient_even_after_a_call():
    @ek.op
    def quantise(x, *, step=1.0):
        return ek.round(x / step) * step

    x = randn(5)
    assert not torch.autograd.grad(quantise(x, step=0.5).sum(), x)[0].any()
    quantise.defvjp(lambda cotangent, output, x, *, step: cotangent * step)
    assert torch.autograd.grad(quantise(x, step=0.5).sum(), x)[0].tolist() == [0.5] * 5


@pytest.mark.parametrize("wanted", [(True, False), (False, True), (True, True)])
def test_only_the_inputs_that_need_it(wanted):
    x, w = randn(3, 4).requires_grad_(wanted[0]), randn(4, 5).requires_grad_(wanted[1])
    inputs = [tensor for tensor in (x, w) if tensor.requires_grad]
    for gain in (2.0, 3.0):
        assert_same_gradients(dense(x, w, gain), torch.tanh(x @ w) * gain, inputs)
    product = ek.op(lambda x, w: x @ w)
    assert saved_by(lambda: product(x, w)) == [(3, 4)] * wanted[1] + [(4, 5)] * wanted[0]


def test_what_the_forward_pass_stores():
    x, w = randn(3, 4), randn(4, 5)
    assert saved_by(lambda: dense(x, w, 1.0)) == [(3, 4), (3, 5), (4, 5)]
    assert saved_by(lambda: ek.op(lambda a, b: a + b)(x, x)) == []
    attention = ek.op(lambda q, k: ek.nn.softmax(q @ k.T, 1) @ k)
    assert (64, 64) not in saved_by(lambda: attention(randn(64, 2), randn(64, 2)))


def test_a_stored_window_lies_in_the_order_that_fills_vectors():
    x, w = randn(32, 4), randn(4, 3)
    y = dense(x, w, 1.0)
    assert [tensor.stride() for tensor in y.grad_fn.saved_tensors if tensor.shape == y.shape] == [(1, 32)]
    assert_same_gradients(y, torch.tanh(x @ w), [x, w])


def test_an_output_that_the_gradient_reads_is_not_stored_twice():
    total = ek.op(lambda x: (lambda s: (s, s * s))(ek.sum(x, axis=1)))
    x = randn(3, 4)
    sums, squares = total(x)
    assert sums.data_ptr() in [tensor.data_ptr() for tensor in sums.grad_fn.saved_tensors]
    assert_same_gradients(sums + squares, x.sum(1) + x.sum(1) ** 2, [x])


def test_extremes_of_recomputed_terms_keep_their_gradient():
    a, b = (randn(*shape, dtype=torch.float32) for shape in [(40, 3), (3, 50)])
    peak = ek.op(lambda a, b: ek.max(a @ b, axis=1))
    assert_same_gradients(peak(a, b), (a @ b).amax(1), [a, b])
    huge = ek.op(lambda a, b: ek.nn.softmax(a @ b * 1e20, 1) @ b.T)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(huge(a, b).sum(), [a, b]))


def test_a_scan_and_frozen_weights():
    w = randn(4, 4).detach()
    frozen = w.numpy()
    recur = ek.op(lambda xs: ek.scan(lambda h, x: (ek.tanh(h @ frozen + x), None), xs[0], xs)[0])
    xs = randn(6, 4)
    h = xs[0]
    for x in xs:
        h = torch.tanh(h @ w + x)
    assert_same_gradients(recur(xs), h, [xs])


def test_several_results_of_which_some_are_unused_or_integers():
    parts = ek.op(lambda x: {"twice": 2 * x, "root": ek.sqrt(x), "where": ek.argmax(x)})
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    results = parts(x)
    assert not results["where"].requires_grad
    assert torch.autograd.grad(results["twice"].sum(), x, retain_graph=True)[0].tolist() == [2, 2]
    assert torch.autograd.grad(results["twice"].sum() + results["root"].sum(), x)[0].tolist() == [math.inf, 2.25]
    assert not ek.op(lambda x: x > 0)(x).requires_grad


def test_double_backward_and_forward_mode():
    x, w = randn(3, 4), randn(4, 2)
    assert gradcheck(lambda x, w: dense(x, w, 2.0), (x, w), check_forward_ad=True)
    assert gradgradcheck(lambda x, w: dense(x, w, 2.0), (x, w), check_fwd_over_rev=True)
    unread = ek.op(lambda x, w, shift: ek.exp(x) + w[0, 0] + shift)
    assert gradgradcheck(lambda x, w: unread(x, w, 1.5), (x, w))


def test_cotangents_in_any_layout_share_one_kernel():
    x, y = randn(3, 4), randn(3, 4)
    torch.autograd.grad(multiply(x, y), x, torch.ones_like(x))
    before = ek.cache_info()
    for seed in (randn(4, 3).T, randn(1).expand(3, 4), randn(3, 8)[:, ::2]):
        torch.testing.assert_close(torch.autograd.grad(multiply(x, y), x, seed)[0], seed * y)
    assert ek.cache_info() == before


def test_saved_tensors_may_come_back_in_another_layout():
    base = randn(9)
    for x in (base.unfold(0, 3, 1), base.view(3, 3).T, base[::2]):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
            y = multiply(x, x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_and_channels_last(dtype):
    x = randn(2, 3, 4, 5, dtype=dtype).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    y = multiply(x, x)
    y += 1
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(x))
    assert torch.equal(gradient, 2 * x) and gradient.stride() == x.stride()


def test_an_input_changed_in_place_is_an_error_only_if_the_gradient_reads_it():
    x = randn(3)
    for change in (lambda y: y.add_(1), lambda y: multiply(y, 2, out=y)):
        y = x * 1
        z = multiply(y, y)
        with torch.no_grad():
            change(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            z.sum().backward()
    y = x * 1
    z = multiply(y, 3)
    y.add_(1)
    assert torch.autograd.grad(z.sum(), x)[0].tolist() == [3, 3, 3]


def test_out_is_seen_by_pytorchs_own_nodes():
    y = randn(3).exp()
    multiply(np.ones(3), 2, out=y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_refuses_what_requires_grad():
    x, plain = randn(3), torch.zeros(3, dtype=torch.float64)
    for source, out in ((x, plain), (plain, x)):
        with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
            multiply(source, 2, out=out)
    with torch.no_grad():
        assert not multiply(plain, 2, out=x).any()


def test_a_numpy_array_changed_after_the_call_leaves_the_gradient():
    x, scale = randn(3), np.full(3, 2.0)
    y = multiply(x, scale)
    scale[:] = 5
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2, 2]


def test_a_gradient_needs_a_dynamic_extent_of_an_argument_that_it_does_not_read():
    op = ek.op(lambda x, w, ids: ek.sum(x[ids]) + ek.sum(w) / x.shape[0], dynamic={"x": (0,)})
    for length in (4, 8):
        x, w = torch.ones(length, requires_grad=True), torch.ones(2, requires_grad=True)
        op(x, w, torch.tensor([3, 3])).backward()
        assert x.grad.tolist() == [2 * (at == 3) for at in range(length)] and w.grad.tolist() == [1 / length] * 2


def test_no_grad_and_inference_mode():
    x = randn(3)
    for _ in range(2):
        assert multiply(x, x).requires_grad
        with torch.no_grad():
            assert not multiply(x, x).requires_grad
        with torch.inference_mode():
            y = multiply(x, x)
            assert y.is_inference() and not y.requires_grad
            assert torch.equal(multiply(y, 2, out=y), 2 * x * x)


def test_autocast_leaves_an_op_in_the_types_it_is_given():
    x, w, gain = (randn(*shape, dtype=torch.float32) for shape in [(3, 4), (5, 4), (5,)])
    with torch.autocast("cpu"):
        hidden = F.linear(x, w)
        assert multiply(hidden, hidden).dtype == torch.bfloat16
        ours, theirs = multiply(hidden, gain), F.linear(x, w) * gain
    assert_same_gradients(ours, theirs, [x, gain])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x, w = randn(3, 4), randn(4, 4)
    checkpoint(dense, x, w, 2.0, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad((2 * torch.tanh(x @ w)).sum(), x)[0])


def test_the_graph_holds_no_cycle():
    gc.disable()
    try:
        result = weakref.ref(ek.op(lambda x: (lambda s: (s, s * s))(ek.sum(x, axis=1)))(randn(3, 4))[0])
        assert result() is None
    finally:
        gc.enable()


def test_vmap_and_grad_nest_either_way():
    xs, ws = randn(5, 3, 4).detach(), randn(4, 2, 5).detach()

    def both(transform, *args):
        ours = transform(lambda x, w: dense(x, w, 2.0).sum())(*args)
        torch.testing.assert_close(ours, transform(lambda x, w: (2 * torch.tanh(x @ w)).sum())(*args))

    both(lambda f: torch.vmap(f, (0, 2)), xs, ws)
    both(lambda f: torch.vmap(torch.vmap(f, (None, 2)), (0, None)), xs, ws)
    both(lambda f: torch.vmap(torch.func.grad(f, 1), (0, None)), xs, ws[..., 0])
    both(lambda f: torch.func.grad(lambda *args: torch.vmap(f, (0, 2))(*args).sum(), (0, 1)), xs, ws)
    both(torch.func.hessian, xs[0], ws[..., 0])
    both(torch.func.jacrev, xs[0], ws[..., 0])


def test_vmap_over_a_graph_that_was_recorded_outside_it():
    x = randn(3)
    y = multiply(x, x)
    rows = torch.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True)[0])(torch.eye(3).double())
    torch.testing.assert_close(rows, torch.diag(2 * x))


def test_einkerns_own_transforms_take_tensors():
    x = randn(3)
    slope = ek.grad(lambda x: ek.sum(x**3))(x)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], 6 * x)


def test_stop_gradient_outside_an_op_detaches():
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    assert torch.autograd.grad((ek.stop_gradient({"x": x})["x"] * x).sum(), x)[0].tolist() == [2, 3]


def test_a_pullback_of_plain_tensors_records_no_graph():
    a, b, cotangent = randn(3).detach(), randn(3).detach(), torch.ones(3, dtype=torch.float64)
    gradients = torch.func.vjp(multiply, a, b)[1](cotangent)
    assert not any(gradient.requires_grad for gradient in gradients)
    torch.testing.assert_close(gradients, (b, a))
    assert torch.func.vjp(multiply, a.requires_grad_(), b)[1](cotangent)[1].requires_grad
