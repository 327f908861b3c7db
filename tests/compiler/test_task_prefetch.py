"""A contraction asks for what the next task will pack. No result shows where a hint points, so these follow them."""

import numpy as np
import pytest
from fuzz.machines import CPUS
from test_kernels import assert_close, fenced, normal

import einkern as ek
from einkern.ir import affine, traverse
from einkern.ir.loops import Assign, Fetch, Loop, Prefetch, Store, When


def mix(x, w):
    n, k, c, p = ek.indices("n k c p")
    return ek.tensor((n, k, p), ek.sum(x[n, c, p] * w[k, c], over=c))


def lines(kernel, task, is_watched=lambda buffer: buffer.name == "in0"):
    """The lines of a buffer that one task reads, and those that it asks for while it accumulates."""
    read, asked = set(), set()

    def run(block, values):
        def at(expr):
            terms, offset = affine.terms(expr)
            return offset + sum(n * (values.get(t) or traverse.substitute(t, values)).value for t, n in terms)

        def note(roots):
            nodes = traverse.subexpressions(*roots)
            read.update(at(node.offset) // 16 for node in nodes if isinstance(node, Fetch) and is_watched(node.buffer))

        for part in block:
            match part:
                case Loop(axis, start, stop, body):
                    for n in range(at(start), at(stop)):
                        run(body, {**values, axis: affine.index(n)})
                case When(condition, body) if traverse.substitute(condition, values).value:
                    run(body, values)
                case Prefetch(places) if isinstance(block[-1], Assign):
                    asked.update(at(offset) // 16 for buffer, offset in places if is_watched(buffer))
                case Assign(pairs):
                    note(value for _, value in pairs)
                case Store(writes) if writes[0].buffer.space == "scratch":
                    note(write.value for write in writes)

    run(kernel.body, {kernel.task: affine.index(task)})
    return read, asked


@pytest.mark.parametrize(("outputs", "asks"), [(24, True), (320, False)])
def test_a_task_asks_for_the_next_ones_input_unless_its_work_hides_the_wait(outputs, asks):
    shapes = (8, 128, 768), (outputs, 128)
    kernel = ek.op(mix).compile(*map(ek.spec, shapes), target="x86-64-v3").kernels[-1]
    _, asked = lines(kernel, 0)
    assert bool(asked) == asks
    if asks:
        read, _ = lines(kernel, 1)
        assert read <= asked and len(asked) <= 2 * len(read)


@pytest.mark.parametrize(("rows", "asks"), [(1 << 13, True), (8, False)])
def test_a_task_asks_for_the_next_ones_weights_if_all_of_them_outgrow_the_caches(rows, asks):
    table, weights = np.zeros((rows, 512), np.float32), normal(128, 512)
    op = ek.op(lambda x, at: x @ weights + ek.asarray(table).padded(0)[at])
    kernel = op.compile(ek.spec((24, 128)), ek.spec((24,), "int64"), target="x86-64-v3").kernels[-1]
    (_, asked), (read, _) = (lines(kernel, task, lambda buffer: buffer.space == "frozen") for task in (0, 1))
    assert read and (read <= asked and len(asked) <= 2 * len(read) if asks else not asked)


@pytest.mark.parametrize("machine", ["host", "tiny"])
@pytest.mark.parametrize("dynamic", [None, {"x": (0, 2)}])
def test_asking_past_the_end_of_an_array_is_harmless(monkeypatch, machine, dynamic):
    CPUS[machine](monkeypatch)
    x, w = normal(5, 131, 1531), normal(23, 131, seed=1)
    assert_close(ek.op(mix, dynamic=dynamic)(fenced(x, True), w), w.astype(np.float64) @ x)
