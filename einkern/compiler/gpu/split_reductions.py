"""Splits a long reduction with few outputs into two passes, so that the first has blocks for every processor."""

from einkern.compiler.gpu.contractions import as_contraction
from einkern.compiler.gpu.cooperative import reads_along_reduction
from einkern.compiler.gpu.emitter import PROCESSORS
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.planning import in_memory_order
from einkern.compiler.gpu.row_fusion import LONGEST_HELD_ROW
from einkern.compiler.layouts import Storage
from einkern.compiler.measures import ceil_div, length, volume
from einkern.compiler.nests import Nest, Reduction
from einkern.compiler.passes import local_pass
from einkern.compiler.passes.split_reductions import in_chunks, with_outermost_cut
from einkern.ir.nodes import Load, Node, Stage, Tiled

_BLOCKS = 3 * PROCESSORS
_TILE_SIDE = 64  # of a typical block of a contraction
_LONG_RANGE = 2048  # terms in each part of one
_COLUMNS = 32  # outputs in a typical block of a reduction that runs across rows


@local_pass
def split_for_blocks(node: Node) -> Node | None:
    if not (isinstance(node, Stage) and node.over) or isinstance(node.body, Tiled):
        return None
    return _split_range(node) if node.over[0].is_ragged else _split_stage(node)


def _split_range(stage: Stage) -> Stage | None:
    """Into a fixed number of parts, whatever its length turns out to be."""
    parts = min(length(stage.over[0]) // _LONG_RANGE, _BLOCKS // ceil_div(volume(stage.axes), _COLUMNS))
    return with_outermost_cut(stage, parts) if parts >= 2 else None


def _split_stage(stage: Stage) -> Stage | None:
    assert stage.combiner
    total, memory = Load(stage, stage.axes, False), Memory(Storage({}))
    reduction = Reduction(stage.over, stage.combiner, stage.body, total)
    nest = in_memory_order(Nest(stage, stage.axes, stage.axes, total, reduction), memory)
    outputs, span = volume(nest.axes), volume(nest.over)

    # How many blocks there would be, and the shortest and longest chunks that one should take.
    if work := as_contraction(nest):
        down, across = (ceil_div(volume(side.axes), _TILE_SIDE) for side in (work.rows, work.columns))
        blocks, shortest, longest = volume(work.batch) * down * across, 256, 1 << 14
    elif reads_along_reduction(nest, memory):
        blocks, shortest, longest = outputs // 8, LONGEST_HELD_ROW // 2, 1 << 20
    else:
        blocks, shortest, longest = outputs // _COLUMNS, 256, 1 << 14
    chunk = span if 2 * blocks >= _BLOCKS else span // ceil_div(_BLOCKS, max(blocks, 1))
    chunk = min(max(chunk, shortest), longest)
    return in_chunks(stage, list(nest.over), chunk, tail_apart=True) if span > 2 * chunk else None
