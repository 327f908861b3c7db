"""Each case is one function, run with `xp` as einkern and as NumPy."""

import numpy as np
import pytest
from oracles import arrays, assert_close

import einkern as ek

CASES = {
    "broadcasting": lambda xp, x, m, v: [x * v + m[:, :1], 2 - x / m, x[:, :1] ** 2 > m, divmod(2, m)[1], x // m],
    "slices": lambda xp, x, m, v: [x[-1], x[:, 1:, ::2], x[..., ::-1], x[None, :, -2, None], x[:, 7:], v[3:0:-2]],
    "wide slices": lambda xp, x, m, v: [
        v[-9:9],
        v[9::-1],
        v[-9::-1],
        v[:-9],
        v[9:-9:-2],
        xp.exp(x)[1:, ..., 2],
        (m + v)[::2].T[1:],
    ],
    "array subscripts": lambda xp, x, m, v: [
        x[xp.arange(2), :, xp.arange(2)],
        x[:, xp.arange(3)[:, None], xp.arange(4) // 2],
        x[0, :, xp.argmax(m, axis=1)],
        x[:, [2, 0, 1], ..., [0, 1, -1]],
        x[:, range(2), (3, 0)],
    ],
    "reshape": lambda xp, x, m, v: [x.reshape(-1), x.reshape(4, 6), x.T.reshape((3, -1, 1)), v[:1].reshape(())],
    "axes": lambda xp, x, m, v: [
        x.transpose(1, 2, 0),
        x.swapaxes(0, -1),
        xp.moveaxis(x, 0, 2),
        xp.moveaxis(x, (0, 2), (1, 0)),
        x.copy().ravel().reshape(np.array([4, 6])),
        xp.flip(x, (0, 2)),
        xp.expand_dims(m, (0, -1)),
        x[:1, :, :1].squeeze(),
        xp.broadcast_to(v, (2, 4)),
        x.mT,
    ],
    "joining": lambda xp, x, m, v: [
        xp.concatenate([m, v[None], m[:0], 2 * m]),
        xp.concatenate([x, x[..., :1]], axis=-1),
        xp.concatenate([m, v], axis=None),
        xp.stack([v, -v, v * v], 1),
        xp.asarray([v[0], v[2]]),
    ],
    "sums": lambda xp, x, m, v: [x.sum(), x.sum((0, -1)), xp.mean(x, 1, keepdims=True), x.prod(2), (x > 0).sum(0)],
    "dtypes": lambda xp, x, m, v: [x.sum(None, "int8"), (x * 3).prod(0, dtype=int), (x > 0).mean(dtype="float64")],
    "spread": lambda xp, x, m, v: [x.var(1), xp.std(x, axis=(0, 2), ddof=1), xp.broadcast_to(v, (3, 4)).sum(0)],
    "extremes": lambda xp, x, m, v: [x.max(1), x.min(), x.argmax(2), xp.argmin(x, 0, keepdims=True), x.max(())],
    "logic": lambda xp, x, m, v: [(x > 1).any(1), (x > -1).all(2), ~(x > 0) ^ (m > 0) | (v < 0) & (x != m)],
    "matmul": lambda xp, x, m, v: [x @ m.T, m @ v, v @ x.mT, v @ v, x[:, None] @ x.mT, (m > 0) @ (v > 0)],
    "einsum": lambda xp, x, m, v: [
        xp.einsum("bij,ij->b", x, m),
        xp.einsum("ii", m[:, :3]),
        xp.einsum("ii->i", m[:, :3]),
        xp.einsum("...j,kj", x, m),
        xp.einsum("ij,bkj,kl,l->bi", m, x, m, v),
        xp.einsum("ij,ij->ji", m[:1], m),
    ],
    "creation": lambda xp, x, m, v: [
        xp.zeros((2, 0), "float64"),
        xp.full((2, 4), v),
        xp.ones_like(m),
        xp.arange(7, -3, -3),
        xp.arange(0.5, 2, 0.25, dtype="float64"),
    ],
    "cumsum": lambda xp, x, m, v: [xp.cumsum(x, 1), xp.cumsum(m), (v > 0).cumsum(-1), x.cumsum(0, "int64")],
    "cumprod": lambda xp, x, m, v: [xp.cumprod(x, 1), m.cumprod(), (v > 0).cumprod(-1), (3 * x).cumprod(0, "int8")],
    "split": lambda xp, x, m, v: [
        *xp.split(x, 2, -1),
        *xp.split(x, [1, -1, 1, 9], axis=2),
        *xp.split(m, np.array([2])),
        *xp.split(m, 3),
        *xp.split(m[:0], 2),
        *xp.split(v, []),
    ],
    "roll": lambda xp, x, m, v: [
        xp.roll(x, 5),
        xp.roll(x, -7, 1),
        xp.roll(x, (1, 2, 1), (0, -1, 2)),
        xp.roll(x, 1, (1, 2)),
        xp.roll(m, (1, 2)),
        xp.roll(m, m.argmax(), 1),
        xp.roll(m, xp.arange(2) + 1, (0, 1)),
        xp.roll(m[:0], 2, 0),
        xp.roll(m[:1], 2, 0),
        xp.roll(v[0], 2),
    ],
    "triangles": lambda xp, x, m, v: [
        *(function(x, k) for function in (xp.tril, xp.triu) for k in (-9, -1, 0, 2)),
        xp.tril(v),
        xp.triu(m > 0, 1),
        xp.eye(3, dtype="float64"),
        xp.eye(2, 4, 1, bool),
        xp.eye(4, 1, -2, "int8"),
        xp.eye(0, dtype=int),
    ],
    "linspace": lambda xp, x, m, v: [
        xp.linspace(v, m, 5),
        xp.linspace(0, m, 3, endpoint=False, axis=-1),
        *xp.linspace(v[0], 2, 7, retstep=True),
        *xp.linspace(v[0], 2, 1, retstep=True),
        xp.linspace(v, 1, 0),
        xp.linspace(-3, 8, 7, dtype="int32"),
    ],
    "lists": lambda xp, x, m, v: [v * [1, 2, 3, 4], xp.concatenate([[0.1], v]), xp.sum([v, v], 0), v[[m.argmax() % 4]]],
    "functions": lambda xp, x, m, v: [
        *(getattr(xp, name)(x) for name in ("abs", "sign", "floor", "ceil", "round", "expm1", "sin", "tanh")),
        *(getattr(xp, name)(abs(x) / 4) for name in ("tan", "asin", "acos", "atan", "exp2", "log2", "log10")),
        xp.atan2(x, v),
        xp.atan2(1, m),
        xp.logaddexp(x, m),
        xp.clip(x, -0.5, v),
        xp.where(m > 0, x, 1),
        abs(x) ** m,
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(run, name):
    inputs = arrays((2, 3, 4), (3, 4), (4,))
    results = run(lambda *values: CASES[name](ek, *values), *inputs)
    for got, want in zip(results, CASES[name](np, *inputs), strict=True):
        assert_close(got, want)
