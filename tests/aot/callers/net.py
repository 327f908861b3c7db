"""The ops that the callers in this folder link with."""

import numpy as np

import einkern as ek

FIRST, SECOND = (np.random.default_rng(0).normal(0, 0.1, shape).astype("float32") for shape in [(512, 256), (8, 512)])


@ek.op(dynamic={"x": (0,)})
def dense(x, w, gain):
    return ek.tanh(x @ w.T) * gain


@ek.op(dynamic={"x": (0,)})
def network(x):
    """It has weights to pack, scratch memory, a workspace and parallel kernels."""
    y = ek.nn.softmax(ek.tanh(x @ FIRST.T), dim=1) @ SECOND.T
    return y - ek.mean(y, axis=0)


@ek.op(dynamic={"places": (0,)})
def pick(x, places, shift, negates):
    (n,) = ek.indices("n")
    found = ek.tensor((n,), x[places[n] + shift])
    return ek.where(negates, -found, found), found > 2


@ek.op(dynamic={"x": (0,)})
def gram(x):
    outer = ek.sort((x[:, None] * x).reshape(-1), 0)
    return ek.sum(outer * outer)
