import numpy as np
import pytest
from oracles import arrays, assert_close, assert_same, normal

import einkern as ek


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_nested_carries_and_outputs(run, reverse, length):
    def step(xp, w, carry, x):
        h = xp.tanh(carry["h"] @ w + x[0]) * x[1]
        return {"count": carry["count"] + 1, "h": h}, (carry["h"], None, h.sum())

    h, w, a, b = arrays((3,), (3, 3), (length, 3), (length,))
    final, (before, nothing, sums) = run(
        lambda h, w, *xs: ek.scan(lambda *args: step(ek, w, *args), {"h": h, "count": 0}, xs, reverse), h, w, a, b
    )
    carry = {"h": h, "count": 0}
    for t in range(length)[:: -1 if reverse else 1]:
        carry, y = step(np, w, carry, (a[t], b[t]))
        assert_close(before[t], y[0])
        assert_close(sums[t], y[2])
    assert_close(final["h"], carry["h"])
    assert (final["count"], nothing, before.shape) == (length, None, (length, 3))


def test_a_carry_gains_the_type_and_the_free_indices_of_its_updates(run):
    def f(x, decay):
        n = ek.index("n")
        final, ys = ek.scan(lambda h, x: (h * decay[n] + x, h), 0, x)
        return ek.tensor(n, final), ek.tensor(n, ys)

    x, decay = arrays((3,), (2,))
    final, ys = run(f, x, decay)
    assert_close(final, (x[0] * decay + x[1]) * decay + x[2])
    assert_close(ys, np.stack([0 * decay, x[0] + 0 * decay, x[0] * decay + x[1]], 1))


def test_carries_are_updated_all_at_once(run):
    pair, _ = run(lambda a, b: ek.scan(lambda c, _: ((c[1], c[0] + c[1]), None), (a, b), length=10), 0, 1)
    assert pair == (55, 89)


def test_a_scan_inside_a_scan(run):
    x = normal(3, 4)
    _, got = run(lambda x: ek.scan(lambda c, row: (ek.cumsum(c + row, 0),) * 2, x[0] * 0, x), x)
    assert_close(got[-1], np.cumsum(np.cumsum(np.cumsum(x[0]) + x[1]) + x[2]))


def test_a_gather_is_checked_at_every_step(run):
    def follow(links):
        return ek.scan(lambda at, _: (links[at], at), 0, length=4)[1]

    assert_same(run(follow, np.array([2, 0, 1])), np.array([0, 2, 1, 0]))
    with pytest.raises(ek.BoundsError, match=r"(?s)subscript 7.*links\[at\]"):
        run(follow, np.array([1, 7, 0]))


def test_a_long_cumsum_does_not_drift(run):
    x = np.full(100_003, 1 / 255, np.float32)
    np.testing.assert_array_max_ulp(run(ek.cumsum, x), np.cumsum(x, dtype=np.float64).astype(np.float32), 1)
