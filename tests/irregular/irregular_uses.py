"""A use of each feature, with its twin in PyTorch. Each takes `x` [N, 3] and `ids` [N], below N, and gives [N, 3]."""

import numpy as np
import torch
from oracles import normal

import einkern as ek


@ek.op(dynamic={"x": (0,)})
def ranges(x, ids):
    n = ek.index("n", x.shape[0])
    e = ek.index("e", start=ids[n], stop=n + 1)
    return ek.tensor(n, ek.sum(ek.sin(x[e] * x[n]), over=e) + ek.max(x[ids[e]], over=e, initial=0.25))


def ranges_twin(x, ids):
    rows = (
        (x[start : n + 1] * x[n]).sin().sum(0) + torch.cat([x.new_full((1, 3), 0.25), x[ids[start : n + 1]]]).max(0)[0]
        for n, start in enumerate(ids.tolist())
    )
    return torch.cat([x[:0], *(row[None] for row in rows)])


@ek.op(dynamic={"x": (0,)})
def writes(x, ids):
    return x.at[ids].set(ek.sin(x)).at[ids + 1].max(x[::-1] / 2, mode="drop").at[ids // 2].add(x * x)


def writes_twin(x, ids):
    rows = list(x)
    for at, row in zip(ids, x, strict=True):
        rows[at] = row.sin()
    for at, row in zip(ids + 1, x.flip(0), strict=True):
        if at < len(x):
            rows[at] = torch.maximum(rows[at], row / 2)
    return torch.cat([x[:0], *(row[None] for row in rows)]).index_add(0, ids // 2, x * x)


@ek.op(dynamic={"x": (0,)})
def order(x, ids):
    rank = ek.searchsorted(ek.sort(ids), ids)
    return ek.sort(x, 0, descending=True)[rank] * ek.top_k(x, 1)[0]


def order_twin(x, ids):
    return x.sort(0, descending=True)[0][torch.searchsorted(ids.sort()[0], ids.contiguous())] * x.topk(1)[0]


@ek.op(dynamic={"x": (0,)})
def loop(x, ids):
    n = ek.index("n")
    carry = ek.while_loop(lambda c: c[0] % 4 > 0, lambda c: (c[0] - 1, ek.sin(c[1]) + x[c[0] - 1]), (ids[n], x[n]), 2)
    return ek.tensor(n, carry[1])


def loop_twin(x, ids):
    y = x
    for _ in range(2):
        running = ids % 4 > 0
        y, ids = torch.where(running[:, None], y.sin() + x[ids - 1], y), ids - running.long()
    return y


TWINS = {ranges: ranges_twin, writes: writes_twin, order: order_twin, loop: loop_twin}


def arguments(size, seed=0):
    return normal(size, 3, seed=seed), np.random.default_rng(seed).integers(max(size, 1), size=size)


def with_gradient(function):
    """Adds the gradient of half the result's squared norm."""

    def both(x, ids):
        out, pullback = ek.vjp(lambda x: function(x, ids), x)
        return out, *pullback(out)

    return both


def by_autograd(function, x, ids):
    """The same, for a function of tensors."""
    x = torch.tensor(x.copy(), requires_grad=True)
    out = function(x, torch.tensor(ids.copy()))
    out.backward(out.detach())
    return out.detach().numpy(), x.grad.numpy()
