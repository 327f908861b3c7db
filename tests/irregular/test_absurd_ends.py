"""An end of 2**62 neither hangs nor reads beyond an array. In case it does, the calls are made in another process."""

import processes
import pytest

CODE = """
import signal, sys

def inner(start, stop, term):
    f = ek.index("f", start=start, stop=stop)
    return ek.sum(term(f), over=f)

BODIES = {
    "a stride from data": lambda x, e, k: ek.sum(x[k * e], over=e),
    "a long stride": lambda x, e, k: ek.sum(x[5000 * e], over=e),
    "a shift": lambda x, e, k: ek.sum(x[e >> 1], over=e),
    "a clamp": lambda x, e, k: ek.sum(x[ek.maximum(e - 1, 0)], over=e),
    "pages": lambda x, e, k: ek.sum(x[ek.arange(7)[e // 16]] * x[e % 7], over=e),
    "a nested range": lambda x, e, k: ek.sum(inner(e, e + 1, lambda f: x[f]), over=e),
    "a window": lambda x, e, k: ek.sum(inner(0, k, lambda f: x[e + f]), over=e),
    "an earlier reduction": lambda x, e, k: ek.sum(1.0 / (e + 1), over=e) * ek.sum(x[e], over=e),
    "a gradient": lambda x, e, k: ek.grad(lambda x: ek.logsumexp(x[e], over=e))(x),
    "a write": lambda x, e, k: x.at[e].set(1, over=e),
    "a scan": lambda x, e, k: ek.scan(lambda c, v: (c + ek.sum(x[e] * v, over=e), None), 0.0, x)[0],
    "a while loop": lambda x, e, k: ek.while_loop(lambda c: c < 9, lambda c: c + ek.sum(x[e], over=e), 0.0),
}
for name, body in BODIES.items():
    op = ek.op(lambda x, stop, k: body(x, ek.index("e", stop=stop), k))
    for call in (op.reference, op):
        signal.alarm(20)
        print(name, file=sys.stderr, flush=True)
        try:
            call(np.arange(7.0), 2**62, 2)
        except ek.BoundsError:
            print("raised")
"""


def test_every_kind_of_subscript_raises_promptly():
    assert processes.run(CODE).split() == ["raised"] * 24


@pytest.mark.parametrize("index", ["outer", 'ek.index("e", stop=stop)'], ids=["made before", "made inside"])
def test_a_finished_lane_does_not_run_its_range(index):
    code = f"""
        import signal

        def lane(stop, goal):
            outer = ek.index("e", stop=stop)

            def body(total):
                e = {index}
                return total + ek.sum(ek.sqrt(e + total + 1), over=e)

            return ek.while_loop(lambda total: total < goal, body, 0.0)

        signal.alarm(20)
        op = ek.vmap(lane)
        for call in (op.reference, op):
            print(*call(np.array([2**62, 1]), np.array([0, 1])))
    """
    assert processes.run(code).split() == ["0.0", "1.0"] * 2
