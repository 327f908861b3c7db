"""A recurrence as loop IR: a row in each lane, and its carry in a register. Steps are read and written in blocks,
which the vectoriser transposes."""

from dataclasses import replace

from einkern.compiler import costs
from einkern.compiler.cpu.loops import tails, tiles
from einkern.compiler.cpu.microkernel import Microkernel, Values
from einkern.compiler.cpu.vectorise import Vectoriser, vector_lanes
from einkern.compiler.measures import length, total_instructions, volume
from einkern.compiler.nests import Nest, Tile
from einkern.ir import affine, build, traverse
from einkern.ir.loops import Assign, Block, Register, Store
from einkern.ir.nodes import Axis, Carry, Const, Expr, Extent
from einkern.ir.target import Target

_STEPS, _CHEAP = 16, 12  # a whole line of each row at once, if a step takes no more than so many instructions


def tiled(nest: Nest, target: Target) -> Nest:
    assert nest.whole
    updated = nest.whole.others[1]
    vector = max(reversed(nest.axes), key=length, default=None)
    lanes = vector_lanes(updated, vector, target)
    each = costs.LATENCY + 2 * costs.TRANSPOSE + costs.INSTRUCTION * total_instructions(updated)
    tile = Tile({vector: lanes}, vector, lanes) if vector else Tile()
    return replace(nest, tile=tile, cycles=each * volume((*nest.axes, nest.whole.along)) / lanes)


def write(writer: Microkernel, values: Values, vectors: Vectoriser) -> Block:
    nest = writer.nest
    assert nest.whole
    along, initial, updated = nest.whole.along, *map(writer.expanded, nest.whole.others)
    emitted, previous, carry = writer.value, Carry(initial.dtype), Register(initial.dtype, vectors.lanes)
    varying: set[Expr] = {previous}
    nodes = traverse.subexpressions(emitted, updated)
    for node in nodes:
        varying.update([] if varying.isdisjoint(node.operands) else [node])
    operands = [emitted, updated, *(operand for node in nodes if node in varying for operand in node.operands)]
    inputs = [node for node in dict.fromkeys(operands) if node not in varying]

    def block(start: Extent, count: int, _: Expr | None) -> Block:
        step = Axis(along.name, count)
        at, steps = {**values, along: affine.add(start, step)}, replace(vectors, rows=(step,))
        read = {node: steps.evaluate(traverse.substitute(node, at)) for node in inputs}
        state: Expr = carry
        results = []
        for n in range(count):
            known = {node: found[n] for node, found in read.items()} | {previous: state}
            results.append((Register(emitted.dtype, vectors.lanes), traverse.replace(emitted, known)))
            state = traverse.replace(updated, known)
        subscripts = [at[axis] for axis in (*nest.axes, along)]
        writes = steps.writes(nest.tensor, subscripts, build.TRUE, [register for register, _ in results])
        return Assign((*results, (carry, state))), Store(tuple(writes))

    size = _STEPS if total_instructions(updated) <= _CHEAP else _STEPS // 4
    extent = affine.index(along.extent)
    return (
        Assign(((carry, vectors.evaluate(traverse.substitute(initial, values))[0]),)),
        *tiles(along.name, 0, affine.floordiv(extent, size), size, block),
        *tails(extent, [extent.bounds[0]] if isinstance(extent, Const) else None, size, 1, block),
    )
