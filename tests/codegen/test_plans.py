"""Control flow, registers and the calling convention."""

import numpy as np
import pytest
from machine import RUNNABLE, argument, kernel, load, mapped

from einkern.codegen.cpu import emit_module
from einkern.ir import affine
from einkern.ir.build import apply, const
from einkern.ir.dtypes import INT32, INT64
from einkern.ir.loops import Assign, Buffer, Fetch, Kernel, Loop, Plan, Register, Repeat, Store, When, Write
from einkern.ir.nodes import Axis, Symbol

TARGET = RUNNABLE[-1]
ZERO, ONE = affine.index(0), affine.index(1)
OUT = argument(0, INT64)


def fetch(buffer, offset):
    return Fetch(buffer, affine.index(offset), None, 1)


def put(buffer, offset, value):
    return Store((Write(buffer, affine.index(offset), value),))


@pytest.mark.parametrize("count", [0, 1, 7])
def test_registers_cross_loops_and_branches_and_are_assigned_together(count):
    n, i, j = Symbol("n"), Axis("i"), Axis("j")
    a, b = Register(INT64, 1), Register(INT64, 1)
    is_odd = apply("eq", affine.mod(affine.add(i, j), 2), ONE)
    step = When(is_odd, (Assign(((a, b), (b, affine.add(a, b, i)))),))
    body = [Assign(((a, ZERO), (b, ONE))), Loop(i, ZERO, n, (Loop(j, i, affine.index(4), (step,)),))]
    out = np.zeros(2, np.int64)
    load(Plan(1, (n,), (kernel(*body, put(OUT, 0, a), put(OUT, 1, b)),)), TARGET)(out, count)

    x, y = 0, 1
    for outer in range(count):
        for inner in range(outer, 4):
            if (outer + inner) % 2:
                x, y = y, x + y + outer
    assert out.tolist() == [x, y]


def test_a_read_sees_the_write_before_it_through_another_name():
    alias = argument(1, INT64)
    bump = put(OUT, 0, affine.add(fetch(alias, 0), 1))
    out = np.zeros(1, np.int64)
    load(Plan(2, (), (kernel(bump, bump, Loop(Axis("i", 5), ZERO, affine.index(5), (bump,))),)), TARGET)(out, out)
    assert out[0] == 7


def summing(count, term, *after):
    """Adds up `term` for `count` steps into the second element of the first argument."""
    total = Register(INT64, 1)
    loop = Loop(Axis("i"), ZERO, count, (Assign(((total, affine.add(total, term)),)), *after))
    return Assign(((total, ZERO),)), loop, put(OUT, 1, total)


def test_a_loop_reads_its_bounds_once_and_again_when_it_is_over():
    first = fetch(OUT, 0)
    plan = Plan(1, (), (kernel(*summing(first, first), put(OUT, 0, affine.index(9)), put(OUT, 2, first)),))
    out = np.array([3, 0, 0])
    load(plan, TARGET)(out)
    assert out.tolist() == [9, 9, 9]
    once, never = (Plan(1, (), (kernel(*summing(first, term)),)) for term in (first, ONE))
    assert emit_module(once, TARGET).count("load i64") == emit_module(never, TARGET).count("load i64")


def test_a_loop_that_stores_reads_again_what_its_bounds_read():
    first = fetch(OUT, 0)
    bump = When(apply("lt", ZERO, first), (put(argument(1, INT64), 0, affine.add(first, 1)),))
    out = np.array([3, 0])
    load(Plan(2, (), (kernel(*summing(first, first, bump)),)), TARGET)(out, out)
    assert out.tolist() == [6, 3 + 4 + 5]


def test_a_loop_reads_again_where_a_register_has_moved_on():
    place = Register(INT64, 1)
    here, advance = fetch(OUT, place), Assign(((place, affine.add(place, 1)),))
    out = np.array([0, 0, 3, 10, 100])
    load(Plan(1, (), (kernel(Assign(((place, affine.index(2)),)), *summing(here, here, advance)),)), TARGET)(out)
    assert out[1] == 113


def test_repeats_tasks_and_every_kind_of_memory():
    size, outer, inner = Symbol("size"), Symbol("outer"), Symbol("inner")
    frozen, shared, own = (Buffer(space, INT64, space, 64) for space in ("frozen", "workspace", "scratch"))
    task = Axis("task", affine.add(size, inner))
    term = affine.combine([(fetch(shared, 0), 1), (inner, 10), (task, 1)])
    add = Kernel("add", task, (put(own, 0, term), put(OUT, task, affine.add(fetch(OUT, task), fetch(own, 0)))), True)
    share = kernel(put(shared, 0, affine.multiply(fetch(frozen, 0), outer)))
    steps = (Repeat(outer, affine.index(3), (share, Repeat(inner, outer, (add, add._replace(parallel=False))))),)
    out = np.zeros(4, np.int64)
    load(Plan(1, (size,), steps, (kernel(put(frozen, 0, affine.index(100))),), 128, 128, 128), TARGET)(out, 2)

    expected = [0] * 4
    for o in range(3):
        for i in range(o):
            for t in range(2 + i):
                expected[t] += 2 * (100 * o + 10 * i + t)
    assert out.tolist() == expected


def test_kernels_that_differ_only_in_their_buffers_share_code():
    def square(slot):
        value = fetch(argument(slot, INT64), 0)
        return kernel(put(argument(slot + 1, INT64), 0, apply("mul", value, value)))

    plan = Plan(3, (), (square(0), square(1)))
    arrays = [np.array([3]) for _ in range(3)]
    load(plan, TARGET)(*arrays)
    assert [array[0] for array in arrays] == [3, 9, 81]
    assert emit_module(plan, TARGET).count(" mul ") == 1


@pytest.mark.parametrize("name", ["", "0", "einkern_run", "llvm.trap", 'a"b\n}\0', "größe 卷积"])
def test_names_may_be_anything(name):
    i, n = Axis(name, 3), Symbol(name)
    body = Loop(i, ZERO, n, (put(Buffer(name, INT64, "argument", 0), i, i),))
    out = np.zeros(3, np.int64)
    load(Plan(1, (n,), (Kernel(name, Axis(name, 1), (body,), False, name),)), TARGET)(out, 3)
    assert out.tolist() == [0, 1, 2]


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for step in range(5000):
            x = apply("xor", apply("add", x, const(3, INT32)), const(step, INT32))
        return [x]

    expected = values = np.arange(4, dtype=np.int32)
    for step in range(5000):
        expected = (expected + 3) ^ step
    np.testing.assert_array_equal(mapped(chain, [values], TARGET, 4)[0], expected)
