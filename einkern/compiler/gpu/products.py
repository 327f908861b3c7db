"""A contraction as a kernel of its own, with a tile of its outputs for each block."""

from einkern.compiler.gpu.accumulators import store
from einkern.compiler.gpu.contractions import Contraction
from einkern.compiler.gpu.emitter import Emitter
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.ranges import length_of_range
from einkern.compiler.gpu.staging import BlockTile, Engine, Span
from einkern.compiler.gpu.tensor_cores import TensorCores
from einkern.compiler.gpu.tiles import Tiles
from einkern.compiler.measures import extent_of
from einkern.compiler.nests import Nest
from einkern.ir import affine, build
from einkern.ir.nodes import Axis


def engines_for(work: Contraction, capability: int) -> list[Engine]:
    """The best first."""
    operands = work.narrow_operands(capability)
    return [*TensorCores.options(work, operands)] if operands else [*Tiles.options(work)]


def write_product(nest: Nest, work: Contraction, engine: Engine, memory: Memory) -> tuple[Emitter, str]:
    shape = engine.shape
    down = Axis("down", affine.pieces(extent_of(work.rows.axes), shape.rows))
    across = Axis("across", affine.pieces(extent_of(work.columns.axes), shape.columns))
    grid = (*work.batch, down, across)
    code = Emitter(memory, extent_of(grid), shape.threads, needs_registers=True)
    place = build.unravel(code.block, grid)
    batch = {axis: place[axis] for axis in work.batch}
    rows, columns = (
        Span.of(work.rows.axes, shape.rows, place[down]),
        Span.of(work.columns.axes, shape.columns, place[across]),
    )
    product = engine.begin(BlockTile(code, batch, rows, columns))
    product.add_all(length_of_range(code, nest, batch))
    product.each_output(lambda values, total, lanes: store(code, nest, total, values, lanes))
    sizes = zip(shape[:3], (work.rows.axes, work.columns.axes, work.over), strict=True)
    tall, wide, deep = (f"{size} of ({', '.join(axis.name for axis in axes)})" for size, axes in sizes)
    return code, f"a block computes {tall} x {wide}, staging {deep} at a time in shared memory; {engine.notes()}"
