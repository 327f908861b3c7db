"""Gradients of scans that keep only some of their carries, and record their contractions."""

import numpy as np
import pytest
import torch
from oracles import arrays, assert_close, assert_matches_torch, assert_same, assert_second_order_matches_torch

import einkern as ek
from einkern.autodiff import chunks, loops

MIB = 1 << 20


@pytest.fixture
def short_chunks(monkeypatch):
    used, pull_back = [], chunks._Chunked.pull_back
    monkeypatch.setattr(chunks, "SMALL", 1)
    monkeypatch.setattr(chunks, "SHORTEST", 3)
    monkeypatch.setattr(loops, "LONG_SUM", 2)
    monkeypatch.setattr(chunks._Chunked, "pull_back", lambda *args: used.append(1) or pull_back(*args))
    yield
    assert used


def recurrence(x, w, first, reverse=False):
    def step(state, x):
        state = ek.tanh(state @ w + x[:, None])
        return state, state.sum(axis=1) * x

    last, ys = ek.scan(step, first, x, reverse)
    return ys * last.sum()


def recurrence_twin(x, w, state, reverse=False):
    ys = [None] * len(x)
    for t in range(len(x))[:: -1 if reverse else 1]:
        state = (state @ w + x[t, :, None]).tanh()
        ys[t] = state.sum(1) * x[t]
    return torch.stack(ys) * state.sum() if ys else x * 0


def inputs(steps):
    x, w, first = arrays((steps, 2), (9, 9), (2, 9))
    return x, w / 4, first


@pytest.mark.parametrize(("steps", "reverse"), [(36, False), (41, True)], ids=["whole chunks", "some left over"])
def test_chunks_give_the_whole_gradient(run, short_chunks, steps, reverse):
    ours, theirs = (lambda *a: recurrence(*a, reverse)), (lambda *a: recurrence_twin(*a, reverse))
    assert_matches_torch(run, ours, theirs, *inputs(steps))


def test_second_derivatives(short_chunks):
    assert_second_order_matches_torch(lambda f, *a: ek.op(f).reference(*a), recurrence, recurrence_twin, *inputs(37))


def test_one_kernel_serves_every_length(short_chunks):
    op = ek.op(ek.grad(lambda x, w, first: recurrence(x, w, first).sum(), (0, 1, 2)), dynamic={"x": (0,)})
    for steps in (50, 1, 3, 1024, 7):
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs(steps)]
        wanted = torch.autograd.grad(recurrence_twin(*tensors).sum(), tensors)
        for got, want in zip(op(*inputs(steps)), wanted, strict=True):
            assert_close(got, want)


def test_a_jacobian_carries_each_of_its_rows(short_chunks):
    x, w, first = inputs(23)
    wanted = torch.func.jacrev(recurrence_twin, 1)(*map(torch.tensor, (x, w, first)))
    assert_close(ek.jacobian(recurrence, 1)(x, w, first), wanted)


def test_a_bounded_while_loop_stops_within_a_chunk(short_chunks):
    def ours(x):
        return ek.while_loop(lambda c: c[0] < 17, lambda c: (c[0] + 1, ek.sin(c[1]) * x), (0, ek.ones(9, x.dtype)), 40)[
            1
        ]

    def theirs(x):
        state = torch.ones(9, dtype=x.dtype)
        for _ in range(17):
            state = state.sin() * x
        return state

    assert_matches_torch(lambda f, *a: ek.op(f)(*a), ours, theirs, *arrays((9,)))


@pytest.mark.parametrize("period", [2, 5])
def test_a_record_that_is_read_in_strides(period):
    def sampled(x):
        n = ek.index("n", 9)
        return ek.tensor(n, ek.scan(lambda c, x: (2 * c % 7 + x, c), ek.ones(3, "int64"), x)[1].padded(0)[period * n])

    op, x = ek.op(sampled), np.arange(39).reshape(13, 3)
    assert_same(op(x), op.reference(x))


def test_a_record_may_overwrite_what_later_steps_read():
    op, x = ek.op(lambda x: ek.scan(lambda c, row: (c + row, c), ek.zeros(3, "int64"), x[::-1])[1]), np.arange(30)
    x = x.reshape(10, 3)
    wanted = op.reference(x)
    assert_same(op(x, out=x), wanted)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
class TestWorkspace:
    def test_cotangents_that_are_only_summed_are_not_stacked(self, target):
        op = ek.grad(lambda x, ys: ek.scan(lambda c, y: (c + x * y, None), ek.zeros((500, 500)), ys)[0].mean())
        assert op.compile(ek.spec(()), ek.spec(1000), target=target).workspace_bytes < 32 * MIB

    def test_a_wide_state_is_kept_only_now_and_then(self, target):
        def total(x, decay):
            def step(state, x):
                state = ek.exp(x[:, None] * decay) * state + x[:, None]
                return state, state.sum(axis=1)

            return (ek.scan(step, ek.zeros_like(decay), x)[1] ** 2).sum()

        compiled = ek.grad(total, (0, 1)).compile(ek.spec((4096, 1024)), ek.spec((1024, 64)), target=target)
        assert compiled.workspace_bytes < 128 * MIB  # the carries would take 1 GiB


def test_a_weight_that_is_summed_step_by_step_loses_no_accuracy():
    total = ek.grad(lambda w, xs: ek.scan(ek.checkpoint(lambda h, x: (h, x * w)), 0.0, xs)[1].sum())
    np.testing.assert_allclose(total(np.ones(3, "float32"), np.full((200_000, 3), 0.1, "float32")), 20_000, rtol=1e-6)
