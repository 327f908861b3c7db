"""A sum of products of half values on tensor cores, accumulated in float32."""

from dataclasses import dataclass
from typing import Literal

from einkern.compiler.gpu.accumulators import store
from einkern.compiler.gpu.contractions import Contraction
from einkern.compiler.gpu.emitter import PROCESSORS, Emitter
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.staging import BlockTile, Panel
from einkern.compiler.gpu.tiles import describe
from einkern.compiler.measures import ceil_div, length, volume
from einkern.ir import affine
from einkern.ir.dtypes import FLOAT32
from einkern.ir.gpu import FRAGMENT, WARP, Barrier, Fragments, MoveFragment, MultiplyFragments
from einkern.ir.nodes import Axis, Expr

_DEPTH = 2 * FRAGMENT
_PER_LANE = FRAGMENT * FRAGMENT // WARP


@dataclass(frozen=True)
class TensorCores:
    work: Contraction
    operands: tuple[Expr, Expr]

    def write(self, memory: Memory) -> tuple[Emitter, str]:
        rows, columns = self._block_shape()
        warps_down, warps_across = 2, 4 if columns == 128 else 2
        tile = BlockTile(self.work, memory, rows, columns, _DEPTH, WARP * warps_down * warps_across)
        code = tile.code
        warp = affine.floordiv(code.thread, WARP)
        down, across = Axis("down", rows // warps_down // FRAGMENT), Axis("across", columns // warps_across // FRAGMENT)
        row = affine.combine([(affine.floordiv(warp, warps_across), rows // warps_down), (down, FRAGMENT)])
        column = affine.combine([(affine.mod(warp, warps_across), columns // warps_across), (across, FRAGMENT)])
        which = code.lower(affine.combine([(down, length(across)), (across, 1)]))

        left, right = (
            Panel(tile, "left", self.operands[0], tile.rows, True),
            Panel(tile, "right", self.operands[1], tile.columns, True),
        )
        totals = Fragments("totals", "sum", FLOAT32, length(down) * length(across))
        lefts, rights = _fragments("left", left, down), _fragments("right", right, across)
        code.fragments += [totals, lefts, rights]

        def compute(_: Expr, side: Expr) -> None:
            term = Axis("term", _DEPTH // FRAGMENT)
            with code.unrolled(term):
                for fragments, panel, axis, point in ((lefts, left, down, row), (rights, right, across, column)):
                    offset = memory.offset(panel.shared[panel.subscripts(side, point, affine.multiply(term, FRAGMENT))])
                    with code.unrolled(axis):
                        code.add(
                            MoveFragment(
                                fragments, code.lower(axis), panel.shared.buffer, code.lower(offset), panel.stride
                            )
                        )
                with code.unrolled(down, across):
                    code.add(
                        MultiplyFragments((totals, which), (lefts, code.lower(down)), (rights, code.lower(across)))
                    )

        tile.pipeline([left, right], compute)

        # Which lane holds which element of a fragment is unspecified, so each passes through shared memory.
        patches = code.array("patches", FLOAT32, (warps_down * warps_across, FRAGMENT, FRAGMENT), "shared")
        lane = Axis("lane", tile.columns.run_length(_PER_LANE))
        piece = Axis("piece", _PER_LANE // length(lane))
        first = affine.multiply(affine.combine([(piece, WARP), (affine.mod(code.thread, WARP), 1)]), length(lane))
        line, start = affine.floordiv(first, FRAGMENT), affine.mod(first, FRAGMENT)
        with code.unrolled(down, across):
            code.add(MoveFragment(totals, which, patches.buffer, affine.multiply(warp, FRAGMENT * FRAGMENT), FRAGMENT))
            code.add(Barrier("warp"))
            with (
                code.loop(piece),
                tile.within("at_row", tile.rows, affine.add(row, line)) as at_row,
                tile.within("at_column", tile.columns, affine.add(column, start), lane) as at_column,
            ):
                total = patches[warp, line, affine.add(start, lane)]
                store(code, self.work.nest, total, tile.batch | at_row | at_column, [lane])
            code.add(Barrier("warp"))
        return code, f"{describe(tile)}; a warp holds {length(down)} x {length(across)} fragments on tensor cores"

    def _block_shape(self) -> tuple[int, int]:
        """The largest that leaves every processor a block."""
        rows, columns = volume(self.work.rows.axes), volume(self.work.columns.axes)
        for side in (128, 64):
            down, across = (min(side, 32 if count <= 32 else 64 if count <= 64 else 128) for count in (rows, columns))
            if volume(self.work.batch) * ceil_div(rows, down) * ceil_div(columns, across) >= PROCESSORS:
                break
        return down, across


def _fragments(role: Literal["left", "right"], panel: Panel, axis: Axis) -> Fragments:
    row_major = panel.terms_are_inner == (role == "left")
    return Fragments(f"{role}_fragments", role, panel.operand.dtype, length(axis), row_major)
