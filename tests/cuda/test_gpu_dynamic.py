"""One cubin for every size of a dynamic axis."""

import re

import numpy as np
import pytest
from fuzz.checks import check_on_gpu, check_repeated
from fuzz.writer import random_program
from gpu_checks import assert_close, normal, on_gpu, run, whole

import einkern as ek

pytestmark = pytest.mark.usefixtures("gpu")


def check_sizes(function, arguments_at, sizes, axes=(0,), tolerance=None):
    """The first parameter of `function` is `x`, which has the dynamic axes."""
    op, static, before = ek.op(function, dynamic={"x": axes}), ek.op(function), sum(ek.cache_info())
    for size in sizes:
        arguments = arguments_at(size)
        assert_close(run(op, *arguments), static.reference(*arguments), tolerance)
    assert sum(ek.cache_info()) == before + 1
    return op


def and_gradients(function):
    def both(x, *rest):
        out, pullback = ek.vjp(function, x, *rest)
        return out, pullback(out)

    return both


@pytest.mark.parametrize(("dtype", "how"), [("float32", "a thread holds"), ("float16", "tensor cores")])
def test_a_dynamic_batch_keeps_tiles(dtype, how):
    def arguments_at(n):
        return whole(n, 24, dtype=dtype), whole(24, 40, dtype=dtype)

    op = check_sizes(and_gradients(lambda x, w: x @ w), arguments_at, (37, 0, 1, 600))
    explanation = op.compile(*arguments_at(37), target="sm_80").explain()
    assert "in shared memory" in explanation and how in explanation


def test_every_side_of_a_product_may_be_dynamic():
    sizes = [(19, 33), (0, 5), (5, 0), (1, 1), (130, 7)]
    check_sizes(lambda x: x @ x.T, lambda shape: [whole(*shape)], sizes, axes=(0, 1))


def test_a_dynamic_batch_keeps_rows_in_registers():
    op = check_sizes(lambda x: ek.nn.softmax(x, 1), lambda n: [normal(n, 64)], (5, 0, 1, 131))
    compiled = op.compile(normal(5, 64), target="sm_80")
    assert len(compiled.kernels) == 1 and "move<4>" in compiled.source


def test_softmax_over_a_dynamic_row():
    sizes = [(3, 50), (0, 4), (1, 1), (2, 2500)]
    softmax = and_gradients(lambda x: ek.nn.softmax(x, 1))
    check_sizes(softmax, lambda shape: [normal(*shape, dtype="float64")], sizes, axes=(0, 1))


def test_convolution_and_its_gradients():
    convolution = and_gradients(lambda x, w: ek.nn.conv2d(x, w, padding=1))
    check_sizes(convolution, lambda n: (whole(n, 4, 5, 6), whole(16, 4, 3, 3)), (2, 0, 1, 23))


def test_sums_over_a_dynamic_axis():
    check_sizes(lambda x: (x.sum(), x.sum(axis=0)), lambda n: [whole(n, 3)], (7, 0, 1, 4096, 20_001))


def test_scans_of_dynamic_length():
    def recurrences(x, w):
        mixed = ek.scan(lambda h, row: (ek.tanh(h @ w + row),) * 2, w[0], x)
        return mixed, ek.scan(lambda total, row: (total + row,) * 2, w[0], x)

    check_sizes(recurrences, lambda n: (normal(n, 4, dtype="float64"), normal(4, 4, dtype="float64")), (6, 0, 1, 19))


def test_a_gather_and_its_scatter():
    def lookup(x, table):
        out, pullback = ek.vjp(lambda table: table[x], table)
        return out, pullback(out)

    check_sizes(lookup, lambda n: (np.arange(n) * 7 % 5, whole(5, 6)), (9, 0, 1, 700))


def test_views_and_out():
    op = ek.op(lambda x: 2 * x, dynamic={"x": (0,)})
    for n in (5, 300):
        x = whole(n, 12)
        assert_close(run(op, x[::-1, ::2]), 2 * x[::-1, ::2])
        there = on_gpu(x)
        op(there, out=there)
        assert_close(ek.to_device(there, "cpu"), 2 * x)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    check_on_gpu(random_program(seed, dynamic=True))


@pytest.mark.parametrize("seed", range(4))
def test_a_program_that_repeats_itself(seed):
    check_repeated(random_program(seed, dynamic=seed % 2 == 1), run)


@pytest.mark.parametrize(
    "function", [lambda x, y: x * y + x[0], lambda x, y: ek.nn.softmax(x + y, 1), lambda x, y: (x @ y.T, x.sum(axis=0))]
)
def test_rows_of_dynamic_length_take_wide_accesses_where_they_are_aligned(gpu, function):
    op = ek.op(function, dynamic={"x": (0, 1), "y": (0, 1)})
    for shape in [(20, 64), (17, 33), (3, 4), (18, 6), (33, 132)]:
        arguments = whole(*shape), whole(*shape)[::-1].copy()
        assert_close(run(op, *arguments), op.reference(*arguments))
    versions = op.compile(*arguments, target="sm_86").source.split("__global__")[1:]
    assert any("_aligned(" in version and re.search(r"move<4>\(.*&in0", version) for version in versions)
