"""The printer, the fingerprint, the verifier and the interpreter, on IR built by hand."""

import tracemalloc

import numpy as np
import pytest
from verifier import InvalidIR, verify

from einkern.ir import affine, build, loops, scans
from einkern.ir.canonical import fingerprint
from einkern.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32
from einkern.ir.interpreter import interpret
from einkern.ir.nodes import Apply, Array, Axis, Load, LoopCounter, Program, Scan, Scanned, Stage, State, Symbol
from einkern.ir.printer import show, show_plan, show_program

X = Array(0, FLOAT32, (8,), (1,), False)


def windows(scale=2.0, width=3, guarded=True, combiner="add", swapped=False):
    axes = [Axis("p", 4), Axis("r", width)] if not swapped else [Axis("r", width), Axis("p", 4)][::-1]
    p, r = axes
    read = Load(X, (affine.combine([(p, 2), (r, -1)], 1),), guarded)
    stage = Stage((p,), (r,), combiner, build.apply("mul", build.apply("sub", read, read), build.const(scale, FLOAT32)))
    return Program((X,), (Array(1, FLOAT32, (4,), (1,), False),), (stage,))


def test_a_program_as_text():
    assert show_program(windows()).splitlines() == [
        "in0: float32[8] strides (1) = slot 0",
        "t0[p < 4]: float32 = sum(r < 3) (in0?[2 * p - r + 1] - in0?[2 * p - r + 1]) * 2.0",
        "slot 1 float32[4] strides (1) <- t0",
    ]


def test_text_grows_with_the_graph_not_with_the_tree():
    value = build.load(X, [Axis("i", 8)])
    for _ in range(3000):
        value = build.apply("mul", value, value)
    assert len(show(value)) < 3000 * 40


def test_a_plan_as_text():
    task, i, total = Axis("task", 2), Axis("i", 4), loops.Register(FLOAT32, 8)
    x = loops.Buffer("x", FLOAT32, "argument", 0)
    add = loops.Assign(((total, build.apply("add", total, loops.Fetch(x, affine.multiply(i, 8), None, 8))),))
    body = loops.Loop(i, affine.index(0), affine.index(4), (add,)), loops.Store((loops.Write(x, task, total),))
    assert show_plan(loops.Plan(1, (), (loops.Kernel("k", task, body, True),))).splitlines()[1:] == [
        "kernel k, parallel for task < 2:",
        "    for i in range(0, 4):",
        "        r0 := r0 + x[8 * i x8]",
        "    x[task x8] := r0",
    ]


def test_the_fingerprint_sees_every_difference_but_identity():
    changes = [{}, {"scale": 0.0}, {"scale": -0.0}, {"width": 2}, {"guarded": False}, {"combiner": "mul"}]
    changes.append({"swapped": True})
    assert fingerprint(windows()) == fingerprint(windows())
    assert len({fingerprint(windows(**change)) for change in changes}) == len(changes)


I = Axis("i", 8)  # noqa: E741
READ = Load(X, (I,), False)
HALF = build.cast(READ, FLOAT16)


@pytest.mark.parametrize(
    ("tensor", "rule"),
    [
        (Stage((), (), None, READ), "bind every axis"),
        (Stage((I,), (I,), "add", READ), "bound once"),
        (Stage((), (I,), None, READ), "combiner"),
        (Stage((I,), (), None, Load(X, (I, I), False)), "one subscript"),
        (Stage((I,), (), None, Load(X, (build.cast(I, INT32),), False)), "int64"),
        (Stage((I,), (), None, Apply("add", (READ, I), FLOAT32)), "share a type"),
        (Stage((I,), (), None, Apply("add", (HALF, HALF), FLOAT16)), "half types"),
        (Stage((I,), (), None, Apply("exp", (READ, READ), FLOAT32)), "takes 1"),
        (Stage((I,), (), None, Apply("not", (READ,), BOOL)), "does not take float32"),
        (build.copy_of(State(FLOAT32, (2,))), "outside its scan"),
    ],
)
def test_the_verifier_refuses(tensor, rule):
    with pytest.raises(InvalidIR, match=rule):
        verify([tensor])


def test_the_interpreter_takes_symbols_and_never_holds_the_iteration_space():
    n = Symbol("n")
    x = Array(0, FLOAT32, (n,), (1,), False)
    i, j = Axis("i", n), Axis("j", n)
    gaps = Stage((i,), (j,), "add", build.apply("abs", build.apply("sub", build.load(x, [i]), build.load(x, [j]))))
    tracemalloc.start()
    (got,) = interpret([gaps], {0: np.arange(5000, dtype=np.float32)}, {n: 5000})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert got[0] == got[-1] == sum(range(5000))
    assert peak < 5000 * 5000


def test_unused_results_of_a_scan_are_dropped():
    step, states = LoopCounter("step", (0, 7)), (State(FLOAT32, ()), State(FLOAT32, ()), State(FLOAT32, ()))
    unused, total, previous = (build.load(state, ()) for state in states)
    zero, row = build.elementwise((), build.const(0, FLOAT32)), build.load(X, [step])
    updates = build.apply("exp", unused), build.apply("add", total, row), total
    updated, emitted = ([build.elementwise((), expr) for expr in part] for part in (updates, (unused, previous)))
    (result,) = scans.drop_unused_results([Scanned(Scan(step, 8, states, (zero,) * 3, (*updated,), (*emitted,)), 4)])
    verify([result])
    assert (result.scan.states, len(result.scan.emitted)) == (states[1:], 1)
    assert interpret([result], {0: np.ones(8, np.float32)})[0].tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
