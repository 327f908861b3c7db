"""Loops that stop when their data says so."""

import math
import signal
import time

import numpy as np
import processes
import pytest
import torch
from oracles import assert_close, assert_matches_torch, assert_same, normal

import einkern as ek


def gcd(a, b):
    return ek.while_loop(lambda pair: pair[1] != 0, lambda pair: (pair[1], pair[0] % pair[1]), (a, b))[0]


def count(stop, *, max_steps=None):
    return ek.while_loop(lambda n: n < stop, lambda n: n + 1, 0, max_steps)


def follow(links, start):
    """The length of a linked list that ends in -1."""
    return ek.while_loop(lambda c: c[0] != -1, lambda c: (links[c[0]], c[1] + 1), (start, 0))[1]


follow_each = ek.vmap(follow, (None, 0))


def test_it_runs_until_the_condition_fails_or_the_steps_run_out(run):
    assert [run(count, stop) for stop in (-3, 0, 1, 300)] == [0, 0, 1, 300]
    assert [run(count, stop, max_steps=3) for stop in (0, 2, 3, 9)] == [0, 2, 3, 3]
    assert [run(count, 5, max_steps=most) for most in (0, 2**40)] == [0, 5]


def test_a_carry_may_be_nested_and_of_any_dtype(run):
    def halve(x):
        def body(c):
            return {"x": c["x"] / 2, "rest": [c["rest"][0] + 100, ~c["rest"][1], None], "sum": c["sum"] + c["x"][0]}

        init = {"x": x, "rest": [ek.zeros((), "int8"), False, None], "sum": 0}
        return ek.while_loop(lambda c: c["x"].max() > 1, body, init)

    found = run(halve, np.float16([8, -2]))
    assert_same(found["x"], np.float16([1, -0.25]))
    assert found["rest"] == [44, True, None] and found["sum"] == 14 and found["sum"].dtype == "float16"


def test_a_finished_lane_divides_by_nothing(run):
    a, b = np.array([12, 7, 0, 832040, 5]), np.array([18, 0, 0, 514229, 5])
    assert_same(run(ek.vmap(gcd), a, b), np.gcd(a, b))


def test_free_indices_may_come_from_the_condition_or_the_body_alone(run):
    def powers(bases, limits):
        i, j = ek.indices("i j")
        return ek.tensor((i, j), ek.while_loop(lambda p: p < limits[j], lambda p: p * bases[i], 1))

    assert run(powers, np.array([2, 10]), np.array([0, 9, 100])).tolist() == [[1, 16, 128], [1, 10, 100]]


def test_a_finished_lane_is_no_longer_checked(run):
    assert run(follow_each, np.array([-1, 0, 1, 2]), np.array([3, -1, 0, 1])).tolist() == [4, 0, 1, 2]


def test_a_loop_that_never_starts_checks_nothing(run):
    assert run(follow, np.zeros(0, int), -1) == 0


def test_a_failed_check_ends_every_lane(run):
    with pytest.raises(ek.BoundsError, match=r"(?s)7.*size 4.*links\[c\[0\]\]"):
        run(follow_each, np.array([1, 0, 7, 2]), np.array([0, 3, 0, 1]))  # the first lane goes round for ever
    with pytest.raises(ZeroDivisionError):
        run(lambda n: ek.while_loop(lambda k: 10 // k < 99, lambda k: k - 1, n), 3)


def test_a_failed_check_before_the_loop_does_not_leave_it_endless():
    code = """
        import signal

        @ek.op
        def climb(steps, k):
            step = steps[k]
            return ek.while_loop(lambda n: n < 10, lambda n: n + step, 0)

        signal.alarm(10)
        for call in (climb.reference, climb):
            try:
                call(np.array([1, 2]), 5)
            except ek.BoundsError:
                print("raised")
    """
    assert processes.run(code).split() == ["raised"] * 2


def test_the_condition_is_not_checked_after_the_last_step(run):
    def first_negative(x):
        return ek.while_loop(lambda n: x[n] >= 0, lambda n: n + 1, 0, max_steps=x.shape[0])

    assert [run(first_negative, np.array(x, float)) for x in ([1, -1, 1], [1, 1, 1])] == [1, 3]


def test_loops_nest_and_hold_ranges_and_sorts(run):
    def coprimes(n):
        return ek.while_loop(lambda c: c[0] <= n, lambda c: (c[0] + 1, c[1] + (gcd(c[0], n) == 1)), (1, 0))[1]

    def enough(x, goal):
        def total(n):
            e = ek.index("e", stop=n)
            return ek.sum(ek.sort(x, descending=True)[e], over=e)

        return ek.while_loop(lambda n: total(n) < goal, lambda n: n + 1, 0)

    assert run(ek.vmap(coprimes), np.array([0, 1, 9, 13])).tolist() == [0, 1, 6, 12]
    assert run(ek.vmap(enough, (None, 0)), np.array([1, 5, 3]), np.array([0, 6, 9])).tolist() == [0, 2, 3]


def test_a_finished_lane_puts_no_nan_in_a_gradient(run):
    def ours(x, gain):
        return ek.vmap(lambda x: ek.while_loop(lambda y: y > 0, lambda y: gain * ek.log(y) + 0 * ek.sqrt(y), x, 3))(x)

    def theirs(x, gain):
        def lane(y):
            for _ in range(3):
                y = gain * y.log() if y > 0 else y
            return y

        return torch.stack([lane(y) for y in x])

    assert_matches_torch(run, ours, theirs, np.array([-1, 0, 0.5, 2, 1e9]), np.array(1.25))


def test_a_gradient_ignores_what_a_finished_lane_would_have_summed(run):
    def ours(x, w):
        return ek.vmap(lambda x: ek.while_loop(lambda y: y.min() > 0, lambda y: ek.log(y) @ w, x, 4))(x)

    def theirs(x, w):
        def lane(y):
            for _ in range(4):
                y = y.log() @ w if y.min() > 0 else y
            return y

        return torch.stack([lane(y) for y in x])

    assert_matches_torch(run, ours, theirs, np.array([[-1, 2], [3, 4], [1e5, 1e6]]), np.array([[1, 0.25], [0.5, 1]]))


def test_a_rule_applies_to_each_step(run):
    halve = ek.op(lambda x: ek.floor(x / 2))
    halve.defvjp(lambda cotangent, output, x: (cotangent / 2,))
    slope = ek.vmap(ek.grad(lambda x: ek.while_loop(lambda y: y > 1, halve, x, max_steps=9)))
    assert run(slope, np.array([1.0, 5, 40])).tolist() == [1, 1 / 4, 1 / 32]


def test_an_unbounded_loop_may_stand_beside_a_gradient(run):
    def scaled(x):
        return x * ek.while_loop(lambda p: p < ek.stop_gradient(x), lambda p: 2 * p, ek.ones_like(x)) * gcd(12, 18)

    assert run(ek.grad(scaled), np.float64(5)) == 8 * 6


def test_nan_fails_the_condition_and_max_steps_may_be_dynamic():
    op = ek.op(
        lambda x: ek.while_loop(lambda y: y.sum() < math.inf, lambda y: 2 * y, x, x.shape[0]), dynamic={"x": (0,)}
    )
    for size in (5, 0, 1):
        assert_close(op(normal(size)), normal(size) * 2**size)
    assert_same(op(np.array([1, math.nan])), np.array([1, math.nan]))


def test_ctrl_c_ends_an_endless_loop():
    process = processes.start("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        signal.alarm(60)
        spin = ek.op(lambda x: ek.while_loop(lambda y: y[0] > 0, lambda y: ek.sqrt(y), x))
        for size in (2, 1 << 18):  # a call that keeps the GIL, and one that shares its steps among threads
            spin(np.zeros(size))
            try:
                print("ready", flush=True)
                spin(np.ones(size))
            except KeyboardInterrupt:
                assert not spin(np.zeros(size)).any()
        print("stopped")
    """)
    for _ in range(2):
        assert process.stdout.readline() == "ready\n"
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
    assert processes.finish(process) == "stopped"


def test_a_float_sum_in_the_condition(run):
    def doubled(x):
        return ek.while_loop(lambda v: v.sum() < 10, lambda v: v * 2, x, max_steps=5)

    assert run(doubled, np.float32([1, 2])).tolist() == [4, 8]


def test_a_condition_that_is_never_asked_again_checks_nothing():
    @ek.op(dynamic={"goals": (0,), "starts": (0,)})
    def raised(starts, goals):
        def step(_, k):
            return None, ek.while_loop(lambda c: c < goals[k], lambda c: c + 1, starts[k], max_steps=1)

        return ek.scan(step, None, ek.arange(starts.shape[0]))[1]

    assert raised(np.array([0, 5]), np.array([3, 3, 3])).tolist() == [1, 5]
