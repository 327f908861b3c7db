"""Functions of every kind that has a derivative, each with its PyTorch twin and the shapes of its inputs."""

import numpy as np
import torch
import torch.nn.functional as F
from oracles import arrays

import einkern as ek

POINTERS, PLACES = np.array([0, 2, 2, 7]), np.array([1, 3, 1, 0])
ENDS = [(0, 2), (2, 2), (2, 7)]


@ek.op
def doubled_slope(x, gain):
    return ek.sin(x) * gain


@doubled_slope.defvjp
def _(cotangent, output, x, gain):
    return 2 * cotangent * ek.cos(x) * gain, 2 * ek.sum(cotangent * ek.sin(x))


def their_doubled_slope(x, gain):
    y = x.sin() * gain
    return 2 * y - y.detach()


def over_rows(reduce, term):
    def function(*args):
        pointers = ek.asarray(POINTERS)
        n = ek.index("n", 3)
        e = ek.index("e", start=pointers[n], stop=pointers[n + 1])
        return ek.tensor(n, reduce(term(args[0][e], *args[1:]), over=e))

    return function


def scanned(step):
    return lambda h, xs, w: ek.scan(lambda h, x: (step(h, x, w), ek.sin(h) * x), h, xs, reverse=True)[1]


def their_scanned(step):
    def function(h, xs, w):
        ys = []
        for x in reversed(xs.unbind()):
            h, y = step(h, x, w), h.sin() * x
            ys.append(y)
        return torch.stack(ys[::-1])

    return function


def nested_scans(h, xs):
    return ek.scan(lambda h, x: (ek.scan(lambda c, v: (ek.sin(c * v) + h, None), h, x)[0], None), h, xs)[0]


def their_nested_scans(h, xs):
    for x in xs:
        c = h
        for v in x:
            c = (c * v).sin() + h
        h = c
    return h


def grown(x, max_steps=9):
    return ek.vmap(lambda x: ek.while_loop(lambda y: y < 9, lambda y: y * y + 2, x * x, max_steps))(x)


def their_grown(x):
    y = x * x
    for _ in range(4):
        y = torch.where(y < 9, y.clamp(max=9) ** 2 + 2, y)
    return y


def written(method, reduce):
    return (
        lambda x, v: getattr(x.at[ek.asarray(PLACES)], method)(v * v),
        lambda x, v: x.scatter_reduce(0, torch.tensor(PLACES), v * v, reduce),
        [(5,), (4,)],
    )


def their_product(x, v):
    return x * torch.stack([v[torch.tensor(PLACES) == place].prod() ** 2 for place in range(5)])


CASES = {
    "layers": (lambda x, w: ek.tanh(x @ w) @ w.T + x, lambda x, w: (x @ w).tanh() @ w.T + x, [(3, 4), (4, 5)]),
    "softmax": (lambda x: ek.nn.softmax(x, -1) / x.max(), lambda x: x.softmax(-1) / x.max(), [(3, 4)]),
    "convolution": (
        lambda x, w: ek.nn.conv1d(x, w, stride=2, padding=1) ** 2,
        lambda x, w: F.conv1d(x, w, stride=2, padding=1) ** 2,
        [(1, 2, 6), (3, 2, 3)],
    ),
    "products": (lambda x: x.prod(0) + ek.cumsum(x, 1), lambda x: x.prod(0) + x.cumsum(1), [(3, 4)]),
    "gather": (lambda x: ek.exp(x)[ek.asarray(PLACES)], lambda x: x.exp()[PLACES], [(5, 2)]),
    "sort": (lambda x: ek.sort(x * x) * x, lambda x: (x * x).sort()[0] * x, [(2, 5)]),
    "set": (
        lambda x, v: x.at[ek.asarray(PLACES)].set(v * v),
        lambda x, v: torch.stack([v[3] ** 2, v[2] ** 2, x[2], v[1] ** 2, x[4]]),
        [(5,), (4,)],
    ),
    "add at": written("add", "sum"),
    "max at": written("max", "amax"),
    "multiply at": (written("multiply", "prod")[0], their_product, [(5,), (4,)]),
    "range sum": (
        over_rows(ek.sum, lambda x, w: ek.tanh(x @ w)),
        lambda x, w: torch.stack([(x[a:b] @ w).tanh().sum(0) for a, b in ENDS]),
        [(7, 3), (3, 2)],
    ),
    "range max": (
        lambda x: over_rows(ek.max, ek.sin)(x)[::2],
        lambda x: torch.stack([x[a:b].sin().max() for a, b in ENDS[::2]]),
        [(7,)],
    ),
    "range product": (
        over_rows(ek.prod, ek.sin),
        lambda x: torch.stack([x[a:b].sin().prod() for a, b in ENDS]),
        [(7,)],
    ),
    "scan": (
        scanned(lambda h, x, w: ek.tanh(h @ (w * w) + x)),
        their_scanned(lambda h, x, w: (h @ (w * w) + x).tanh()),
        [(3,), (4, 3), (3, 3)],
    ),
    "nested scans": (nested_scans, their_nested_scans, [(2,), (3, 4)]),
    "while": (grown, their_grown, [(5,)]),
}
# A rule that is not the derivative has no second derivative that its twin shares.
RULED = {
    "rule": (doubled_slope, their_doubled_slope, [(3,), ()]),
    "rule in a range": (
        over_rows(ek.sum, doubled_slope),
        lambda x, gain: torch.stack([their_doubled_slope(x[a:b], gain).sum() for a, b in ENDS]),
        [(7,), ()],
    ),
    "rule in a scan": (
        scanned(lambda h, x, w: doubled_slope(h + x, w)),
        their_scanned(lambda h, x, w: their_doubled_slope(h + x, w)),
        [(3,), (4, 3), ()],
    ),
}


def case(name):
    ours, theirs, shapes = (CASES | RULED)[name]
    return ours, theirs, arrays(*shapes)
