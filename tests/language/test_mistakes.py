"""Every mistake in an op's body is an `EinkernError` that quotes the user's line."""

import inspect
import math

import numpy as np
import pytest
import torch

import einkern as ek

TABLE = np.ones(5)

# x is float32[3, 5], v is float32[5], k is a Python int, and i and j are indices with no extent yet.
MISTAKES = [
    (lambda x, v, k, i, j: x[i, j] * v[i], ek.ShapeError, "index i subscripts axis 0.*size 5.*extent 3"),
    (lambda x, v, k, i, j: v[i] * x.padded(0)[i], ek.ShapeError, "index i"),
    (lambda x, v, k, i, j: v[i] * v[:1][i], ek.ShapeError, "size 1.*extent 5"),
    (lambda x, v, k, i, j: ek.tensor(i, v[i] + v[i + 3]), ek.BoundsError, r"i \+ 3.*reaches 7.*size 5.*\.padded"),
    (lambda x, v, k, i, j: ek.tensor(i, v[i - 1] + v[i]), ek.BoundsError, "i - 1.*extent 5.*reaches -1"),
    (lambda x, v, k, i, j: ek.tensor(i, v[i] + v[i * i]), ek.BoundsError, r"i \* i.*reaches 16"),
    (lambda x, v, k, i, j: ek.tensor(i, ek.where(i > 0, v[i - 1], v[i])), ek.BoundsError, "i - 1"),
    (lambda x, v, k, i, j: ek.sum(v[(r := ek.index("r", 6))], over=r), ek.BoundsError, "index r.*reaches 5"),
    (lambda x, v, k, i, j: v[-6], ek.BoundsError, "-6 is outside"),
    (lambda x, v, k, i, j: ek.tensor(i, x[i, j]), ek.ShapeError, r"free index j \(extent 5\)"),
    (lambda x, v, k, i, j: ek.sum(v[i + 1], over=i), ek.ShapeError, "extent of index i is not known"),
    (lambda x, v, k, i, j: ek.tensor((i, i), v[i]), ek.ShapeError, "index i twice"),
    (lambda x, v, k, i, j: ek.sum(v[i], over=i + 1), ek.TraceError, "over= takes indices"),
    (lambda x, v, k, i, j: ek.sum(v, over=0), ek.TraceError, "axis="),
    (lambda x, v, k, i, j: ek.sum(v[i], i), ek.TraceError, "Reduce an index with over="),
    (lambda x, v, k, i, j: x[(i,), 0], ek.TraceError, "unpack it"),
    (lambda x, v, k, i, j: ek.vmap(ek.maximum)(v, k), ek.ShapeError, "None in in_axes"),
    (lambda x, v, k, i, j: v[i, j], ek.ShapeError, "2 subscripts are too many"),
    (lambda x, v, k, i, j: v[v], ek.TraceError, "must be an integer"),
    (lambda x, v, k, i, j: v[v > 0], ek.TraceError, "ek.where"),
    (lambda x, v, k, i, j: v[:k], ek.TraceError, "keyword-only"),
    (lambda x, v, k, i, j: x + x.T, ek.ShapeError, r"\(3, 5\) and \(5, 3\)"),
    (lambda x, v, k, i, j: x @ x, ek.ShapeError, r"\(3, 5\) @ \(3, 5\)"),
    (lambda x, v, k, i, j: x.reshape(4, -1), ek.ShapeError, "cannot reshape"),
    (lambda x, v, k, i, j: x.sum(2), ek.ShapeError, "no axis 2"),
    (lambda x, v, k, i, j: x[:0].max(0), ek.ShapeError, "no elements"),
    (lambda x, v, k, i, j: ek.concatenate([x, x.T]), ek.ShapeError, "cannot concatenate"),
    (lambda x, v, k, i, j: ek.einsum("ij,i", x, v), ek.ShapeError, "sizes of i disagree"),
    (lambda x, v, k, i, j: v if k > 0 else -v, ek.TraceError, "ek.where"),
    (lambda x, v, k, i, j: [v for _ in range(k)], ek.TraceError, "keyword-only"),
    (lambda x, v, k, i, j: math.sqrt(k), ek.TraceError, "Python number"),
    (lambda x, v, k, i, j: ek.index("r", k), ek.TraceError, "extent of index r must be known"),
    (lambda x, v, k, i, j: ek.zeros(-1), ek.ShapeError, "not -1"),
    (lambda x, v, k, i, j: np.exp(v), ek.TraceError, "np.exp"),
    (lambda x, v, k, i, j: np.sum(v), ek.TraceError, "np.sum"),
    (lambda x, v, k, i, j: np.asarray(v), ek.TraceError, "NumPy array"),
    (lambda x, v, k, i, j: TABLE[i], ek.TraceError, "ek.asarray"),
    (lambda x, v, k, i, j: torch.exp(v), ek.TraceError, "PyTorch's exp"),
    (lambda x, v, k, i, j: v * torch.ones(5, requires_grad=True), ek.TraceError, "requires grad"),
    (lambda x, v, k, i, j: v.astype("complex64"), ek.TraceError, "complex64 is not supported"),
    (lambda x, v, k, i, j: v * TABLE.astype(np.uint32), ek.TraceError, "uint32 is not supported"),
    (lambda x, v, k, i, j: v & v, ek.TraceError, "& does not work on floats"),
    (lambda x, v, k, i, j: -(v > 0), ek.TraceError, "- does not work on bools"),
    (lambda x, v, k, i, j: v + "1", ek.TraceError, "not a str"),
    (lambda x, v, k, i, j: k + 2**70, ek.TraceError, "does not fit"),
    (lambda x, v, k, i, j: v.__setitem__(0, 1), ek.TraceError, "assigned"),
    (lambda x, v, k, i, j: f"{v:.3f}", ek.TraceError, "formatted"),
    (lambda x, v, k, i, j: v * v.padded(0), ek.TraceError, "must be subscripted"),
    (lambda x, v, k, i, j: v.padded(0)[:-1], ek.ShapeError, "-1 does not wrap"),
    (lambda x, v, k, i, j: v[[0, [1]]], ek.ShapeError, "same length"),
    (lambda x, v, k, i, j: ek.zeros((2**40, 2**40)).reshape(-1), ek.ShapeError, "too many"),
    (lambda x, v, k, i, j: ek.scan(0.0, v), ek.TraceError, "function first"),
    (lambda x, v, k, i, j: ek.grad(ek.sum, "v")(v), ek.TraceError, "argnums must be an integer"),
    (lambda x, v, k, i, j: ek.random(v), ek.TraceError, "takes integers"),
    (lambda x, v, k, i, j: ek.scatter_add((4,), i, v[i], over=i), ek.ShapeError, "index i"),
    (lambda x, v, k, i, j: ek.scan(lambda c, x: c, v, x), ek.TraceError, r"\(carry, y\)"),
    (lambda x, v, k, i, j: ek.scan(lambda c, x: (c + x, None), v[0], x), ek.ShapeError, "keep its shape"),
    (lambda x, v, k, i, j: ek.scan(lambda c, x: (c + x, c), v.astype(int), x), ek.TraceError, "keep its dtype"),
    (lambda x, v, k, i, j: ek.scan(lambda c, x: ((c, c), c), v, x), ek.ShapeError, r"carry \(\*, \*\)"),
    (lambda x, v, k, i, j: ek.scan(lambda c, x: (c, c), v, (x, v)), ek.ShapeError, r"\[3, 5\]"),
    (lambda x, v, k, i, j: ek.scan(lambda c, x: (x[ek.index("r")], c), 0.0, x), ek.ShapeError, "free index r"),
    (lambda x, v, k, i, j: ek.grad(ek.exp)(v), ek.ShapeError, "one float"),
    (lambda x, v, k, i, j: ek.grad(ek.exp)(k), ek.TraceError, "floats"),
    (lambda x, v, k, i, j: ek.grad(ek.sum, 1)(v), ek.TraceError, "argnums"),
    (lambda x, v, k, i, j: ek.vjp(ek.exp, v)[1](x), ek.ShapeError, "cotangent"),
    (lambda x, v, k, i, j: ek.vmap(ek.maximum)(x, v), ek.ShapeError, r"\[3, 5\]"),
    (lambda x, v, k, i, j: ek.vmap(ek.maximum, (0,))(x, v), ek.ShapeError, "in_axes"),
]


@pytest.mark.parametrize(("body", "kind", "message"), MISTAKES, ids=[message for _, _, message in MISTAKES])
def test_a_mistake_is_refused_when_compiled(body, kind, message):
    op = ek.op(lambda x, v, k: body(x, v, k, *ek.indices("i j")))
    with pytest.raises(kind, match=f"(?s){message}") as caught:
        op.compile(np.ones((3, 5), np.float32), np.ones(5, np.float32), 2)
    lines, number = inspect.getsourcelines(body)
    assert f"{__file__}:{number}" in str(caught.value)
    assert lines[0].strip() in str(caught.value)


def test_a_value_cannot_leave_its_op(interpret):
    kept = []
    interpret(lambda x: kept.extend([x * 2, ek.index("i", 2)]), TABLE)
    for use in (lambda: kept[0] + 1, lambda: float(kept[0]), lambda: interpret(lambda x: x[kept[1]], TABLE)):
        with pytest.raises(ek.TraceError, match=r"(?s)escaped from the op.*kept\.extend"):
            use()


def test_a_value_cannot_leave_its_scan(interpret):
    def f(x):
        kept = []
        ek.scan(lambda carry, row: (carry, kept.append(row)), None, x)
        return kept

    with pytest.raises(ek.TraceError, match="escaped from the step"):
        interpret(f, TABLE)


def test_the_language_needs_an_op():
    with pytest.raises(ek.TraceError, match="only inside"):
        ek.indices("i j")


def test_an_inlined_op_must_bind_its_own_indices(interpret):
    leaky = ek.op(lambda x: x[ek.index("own")])
    with pytest.raises(ek.ShapeError, match="free index own"):
        interpret(lambda x: ek.sum(leaky(x)), TABLE)


def test_a_result_must_be_a_value(interpret):
    with pytest.raises(ek.TraceError, match="cannot return a str"):
        interpret(lambda x: (x, "done"), TABLE)
