"""What autograd saves of an op with a large intermediate."""

import pytest
import torch
import torch.nn.functional as F

import einkern as ek


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def saved_by(op, *arguments):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(tuple(x.shape)) or x, lambda x: x):
        return op(*arguments), shapes


def test_attention_saves_nothing_for_each_pair():
    qkv = leaves(*[(2, 1024, 8)] * 3)
    out, shapes = saved_by(ek.op(lambda *qkv: ek.nn.scaled_dot_product_attention(*qkv, is_causal=True)), *qkv)
    assert max(torch.Size(shape).numel() for shape in shapes) == out.numel()
    wanted = F.scaled_dot_product_attention(*qkv, is_causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), qkv) for y in (out, wanted)))


@pytest.mark.parametrize("scale", [3.0, 0.0])
def test_a_loss_finds_its_gradient_as_it_runs(scale):
    (x, w), labels = leaves((200, 4), (300, 4)), torch.arange(200)
    loss, shapes = saved_by(ek.op(lambda x, w, y: ek.nn.cross_entropy(x @ w.T, y)), x, w, labels)
    assert shapes.count((300, 4)) == 2

    def first_and_second(loss):
        first = torch.autograd.grad(loss * scale, (x, w), retain_graph=True)
        again = torch.autograd.grad(loss, x, create_graph=True)[0]
        return first, torch.autograd.grad(again.square().sum(), w)

    torch.testing.assert_close(first_and_second(loss), first_and_second(F.cross_entropy(x @ w.T, labels)))


def test_a_scaled_loss_keeps_half_gradients_that_would_underflow():
    x, w = leaves((200, 4), (300, 4), dtype=torch.float16)
    (ek.op(lambda x, w: ek.tanh(x @ w.T).astype("float32").sum() * 1e-11)(x, w) * 1e9).backward()
    wide = w.detach().double().requires_grad_()
    ((x.double() @ wide.T).tanh().sum() * 1e-2).backward()
    torch.testing.assert_close(w.grad.double(), wide.grad, atol=3e-3, rtol=3e-3)


def test_a_rule_that_is_not_linear_gets_the_true_cotangent():
    clipped = ek.op(lambda x: x)
    clipped.defvjp(lambda cotangent, out, x: ek.clip(cotangent, -1, 1))
    x, w = leaves((200, 4), (300, 4))
    (5 * ek.op(lambda x, w: clipped(ek.tanh(x @ w.T)).sum())(x, w)).backward()
    torch.testing.assert_close(w.grad, torch.autograd.grad((x @ w.T).tanh().sum(), w)[0])
