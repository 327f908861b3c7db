"""A mistake with a range, a write, a sort or a while loop names its cause and quotes the user's line."""

import inspect
import re

import numpy as np
import pytest

import einkern as ek

# x is float32[3, 5], v is float32[5], p is int64[4], k is a Python int, and e runs from p[n] to p[n + 1].
MISTAKES = [
    (lambda x, v, p, k, n, e: ek.index("r", 3, stop=k), ek.TraceError, "extent.*stop|stop.*extent"),
    (lambda x, v, p, k, n, e: ek.index("r", start=k), ek.TraceError, "stop"),
    (lambda x, v, p, k, n, e: ek.index("r", stop=v[0]), ek.TraceError, "stop of index r must be an integer"),
    (lambda x, v, p, k, n, e: ek.index("r", start=0.5, stop=k), ek.TraceError, "start of index r must be an integer"),
    (lambda x, v, p, k, n, e: ek.index("r", stop=k > 0), ek.TraceError, "must be an integer"),
    (lambda x, v, p, k, n, e: ek.index("r", stop=p), ek.ShapeError, "cannot have positional axes"),
    (lambda x, v, p, k, n, e: e.extent, ek.TraceError, "e is a range"),
    (lambda x, v, p, k, n, e: v[e], ek.ShapeError, "free range e"),
    (lambda x, v, p, k, n, e: ek.sum(v[e], over=e), ek.ShapeError, "free index n"),
    (lambda x, v, p, k, n, e: ek.sum(v[e], over=n), ek.ShapeError, "binds index n.*range e"),
    (lambda x, v, p, k, n, e: ek.tensor(n, v[e]), ek.ShapeError, "binds index n.*range e"),
    (lambda x, v, p, k, n, e: v.at[e].add(1, over=n), ek.ShapeError, "binds index n.*range e"),
    (lambda x, v, p, k, n, e: ek.tensor((n, e), v[e]), ek.ShapeError, "range"),
    (lambda x, v, p, k, n, e: ek.vmap(lambda m: v[ek.index("r", stop=m)])(p), ek.ShapeError, r"\br\b"),
    (lambda x, v, p, k, n, e: ek.argmax(v[e], over=(n, e)), ek.ShapeError, "range"),
    (lambda x, v, p, k, n, e: ek.argmin(x.T[e], axis=0, over=e), ek.ShapeError, "range"),
    (lambda x, v, p, k, n, e: ek.scan(lambda c, y: (c + y, None), v[e], v), ek.ShapeError, "carry.*range e"),
    (lambda x, v, p, k, n, e: ek.scan(lambda c, y: (c + v[e], None), 0.0, v), ek.ShapeError, "carry.*range e"),
    (lambda x, v, p, k, n, e: ek.while_loop(lambda c: c < e, lambda c: c + 1, 0), ek.ShapeError, "carry.*range e"),
    (lambda x, v, p, k, n, e: ek.grad(ek.sin)(v[e]), ek.ShapeError, "range e"),
    (lambda x, v, p, k, n, e: ek.grad(lambda v: v[e])(v), ek.ShapeError, "range e"),
    (lambda x, v, p, k, n, e: ek.vjp(ek.sin, v[e]), ek.ShapeError, "range e"),
    (lambda x, v, p, k, n, e: ek.vjp(ek.sin, v[0])[1](v[e]), ek.ShapeError, "range e"),
    (lambda x, v, p, k, n, e: p.at[0].set(0.5), ek.TraceError, "float.*astype"),
    (lambda x, v, p, k, n, e: p.at[p].add(v[:4]), ek.TraceError, "float.*astype"),
    (lambda x, v, p, k, n, e: v.at[p].set(1, mode="clip"), ek.TraceError, '"raise" or "drop"'),
    (lambda x, v, p, k, n, e: v.at[p].set(v), ek.ShapeError, r"does not broadcast to \(4,\)"),
    (lambda x, v, p, k, n, e: v.at[5].set(1), ek.BoundsError, "5 is outside"),
    (lambda x, v, p, k, n, e: v.at[n + 3].set(1, over=n), ek.BoundsError, 'reaches 5.*mode="drop"'),
    (lambda x, v, p, k, n, e: v.at[0, 0].set(1), ek.ShapeError, "too many"),
    (lambda x, v, p, k, n, e: v.at[v].set(1), ek.TraceError, "must be an integer"),
    (lambda x, v, p, k, n, e: v.at[v > 0].set(1), ek.TraceError, "ek.where"),
    (lambda x, v, p, k, n, e: v.at[n].set(1), ek.ShapeError, "free index n"),
    (lambda x, v, p, k, n, e: v.at[n].set(1, over=0), ek.TraceError, "over= takes indices"),
    (lambda x, v, p, k, n, e: x[n].at[0].set(1, over=n), ek.ShapeError, "binds index n"),
    (lambda x, v, p, k, n, e: v.at[0] + v, ek.TraceError, r"\.set"),
    (lambda x, v, p, k, n, e: v.__setitem__(0, 1), ek.TraceError, r"\.at\["),
    (lambda x, v, p, k, n, e: ek.sort(x, 2), ek.ShapeError, "no axis 2"),
    (lambda x, v, p, k, n, e: ek.sort(x, n), ek.TraceError, "axis"),
    (lambda x, v, p, k, n, e: ek.sort(v[e]), ek.ShapeError, "no axis -1"),
    (lambda x, v, p, k, n, e: ek.sort(v, descending=k > 0), ek.TraceError, "keyword-only"),
    (lambda x, v, p, k, n, e: ek.top_k(v, 6), ek.ShapeError, "first 6"),
    (lambda x, v, p, k, n, e: ek.top_k(v, -1), ek.ShapeError, "not -1"),
    (lambda x, v, p, k, n, e: ek.top_k(v, k), ek.TraceError, "k must be known"),
    (lambda x, v, p, k, n, e: ek.searchsorted(x, v), ek.ShapeError, "1-d"),
    (lambda x, v, p, k, n, e: ek.searchsorted(v, v, "middle"), ek.TraceError, '"left" or "right"'),
    (lambda x, v, p, k, n, e: ek.take_along_axis(x, p, 1), ek.ShapeError, "as many axes"),
    (lambda x, v, p, k, n, e: ek.take_along_axis(x, p[:, None], 1), ek.ShapeError, r"\(3, 1\).*\(4, 1\)"),
    (lambda x, v, p, k, n, e: ek.take_along_axis(x, x, 1), ek.TraceError, "must be an integer"),
    (lambda x, v, p, k, n, e: ek.nonzero(v, size=k), ek.TraceError, "size must be known"),
    (lambda x, v, p, k, n, e: ek.nonzero(x, size=2, fill_value=(1, 2, 3)), ek.ShapeError, "fill_value"),
    (lambda x, v, p, k, n, e: ek.while_loop(k > 0, ek.sin, v), ek.TraceError, "two functions"),
    (lambda x, v, p, k, n, e: ek.while_loop(ek.isnan, ek.sin, v), ek.ShapeError, "one bool"),
    (lambda x, v, p, k, n, e: ek.while_loop(ek.sum, ek.sin, v), ek.TraceError, "one bool"),
    (lambda x, v, p, k, n, e: ek.while_loop(lambda c: None, ek.sin, v), ek.TraceError, "one bool"),
    (lambda x, v, p, k, n, e: ek.while_loop(ek.any, lambda c: c[1:], v), ek.ShapeError, "keep its shape"),
    (lambda x, v, p, k, n, e: ek.while_loop(ek.any, ek.sin, p), ek.TraceError, "keep its dtype"),
    (lambda x, v, p, k, n, e: ek.while_loop(ek.any, lambda c: (c, c), v), ek.ShapeError, "body of a while_loop"),
    (lambda x, v, p, k, n, e: ek.while_loop(ek.any, ek.sin, v, k), ek.TraceError, "max_steps must be known"),
    (lambda x, v, p, k, n, e: ek.while_loop(ek.any, ek.sin, v, -1), ek.ShapeError, "max_steps.*not -1"),
    (lambda x, v, p, k, n, e: ek.grad(lambda c: ek.while_loop(ek.any, ek.sin, c))(v[0]), ek.TraceError, "max_steps"),
]


@pytest.mark.parametrize(("body", "kind", "message"), MISTAKES, ids=[message for _, _, message in MISTAKES])
def test_a_mistake_is_refused_when_compiled(body, kind, message):
    @ek.op
    def op(x, v, p, k):
        n = ek.index("n", 3)
        return body(x, v, p, k, n, ek.index("e", start=p[n], stop=p[n + 1]))

    with pytest.raises(kind) as caught:
        op.compile(np.ones((3, 5), np.float32), np.ones(5, np.float32), np.arange(4), 2)
    lines, number = inspect.getsourcelines(body)
    assert f"{__file__}:{number}" in str(caught.value)
    assert lines[0].strip() in str(caught.value)
    assert re.search(message, str(caught.value).replace(lines[0].strip(), ""), re.DOTALL)
