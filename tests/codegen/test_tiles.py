"""The inner loop of a register tile holds its arithmetic and next to nothing else."""

import re

import numpy as np
import pytest
from machine import RUNNABLE, TARGETS, argument, kernel, load

from einkern.codegen.cpu import emit_module
from einkern.codegen.cpu.assembler import machine_for, parse
from einkern.ir import affine
from einkern.ir.build import apply, const
from einkern.ir.dtypes import FLOAT32
from einkern.ir.loops import Assign, Fetch, Loop, Plan, Register, Store, Write
from einkern.ir.nodes import Axis

BLOCKS, DEPTH = 3, 40
SHAPES = {64: [(6, 4), (14, 2)], 32: [(6, 2)], 16: [(4, 2)]}  # rows and vectors, by the size of a vector


def whole(axis, *body):
    return Loop(axis, affine.index(0), affine.index(axis.extent), body)


def product_plan(rows, vectors, lanes):
    """Two tiles of a matrix product, with the sum in blocks, so that outer sums are live across the inner loop."""
    left, right, out = (argument(slot, FLOAT32) for slot in range(3))
    tile, block, k = Axis("tile", 2), Axis("block", BLOCKS), Axis("k", DEPTH)
    width, depth = vectors * lanes, BLOCKS * DEPTH
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    totals, partials = ({cell: Register(FLOAT32, lanes) for cell in cells} for _ in range(2))

    def step(row, vector):
        a = Fetch(left, affine.combine([(tile, rows * depth), (block, DEPTH), (k, 1)], row * depth), None, 1)
        b = Fetch(right, affine.combine([(block, DEPTH * width), (k, width)], vector * lanes), None, lanes)
        return apply("fma", a, b, partials[row, vector])

    def assign(registers, value):
        return Assign(tuple((registers[cell], value(*cell)) for cell in cells))

    def write(row, vector):
        return Write(out, affine.combine([(tile, rows * width)], row * width + vector * lanes), totals[row, vector])

    body = whole(
        tile,
        assign(totals, lambda *_: const(0, FLOAT32)),
        whole(
            block,
            assign(partials, lambda *_: const(0, FLOAT32)),
            whole(k, assign(partials, step)),
            assign(totals, lambda *cell: apply("add", totals[cell], partials[cell])),
        ),
        Store(tuple(write(*cell) for cell in cells)),
    )
    return Plan(3, (), (kernel(body),))


def inner_loop(plan, target):
    text = machine_for(target).emit_assembly(parse(emit_module(plan, target)))
    loops = re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)*?\t\S+\t\1)$", text, re.MULTILINE)
    return max((body.splitlines() for _, body in loops), key=len)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_a_tile_has_no_spills_and_no_address_arithmetic(target):
    for rows, vectors in SHAPES[target.vector_bytes]:
        lines = inner_loop(product_plan(rows, vectors, target.vector_bytes // 4), target)
        products = [line for line in lines if re.search("fmadd|fmla|mulps", line)]
        assert len(products) == rows * vectors
        assert not [line for line in lines if re.search(r"\(%rsp|\[sp", line)]
        if target.has_fma:
            assert len(lines) <= rows * vectors + rows + vectors + 5
        if target.has_avx512:
            assert all("zmm" in line for line in products)


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
def test_a_tile_multiplies(target):
    rows, vectors = SHAPES[target.vector_bytes][0]
    lanes = target.vector_bytes // 4
    rng = np.random.default_rng(0)
    left = rng.integers(-9, 9, (2 * rows, BLOCKS * DEPTH)).astype(np.float32)
    right = rng.integers(-9, 9, (BLOCKS * DEPTH, vectors * lanes)).astype(np.float32)
    out = np.zeros((2 * rows, vectors * lanes), np.float32)
    load(product_plan(rows, vectors, lanes), target)(left, right, out)
    np.testing.assert_array_equal(out, left @ right)
