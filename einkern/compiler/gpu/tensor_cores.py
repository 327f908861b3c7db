"""A sum of products on tensor cores, accumulated in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from einkern.compiler.gpu.accumulators import ends_period, period_of
from einkern.compiler.gpu.contractions import Contraction
from einkern.compiler.gpu.emitter import PROCESSORS, THREADS
from einkern.compiler.gpu.memory import Held
from einkern.compiler.gpu.staging import Action, BlockTile, Panel, Product, Shape, Span
from einkern.compiler.measures import LONGEST_CONTRACTION, ceil_div, extent_of, length, volume
from einkern.ir import affine, gpu
from einkern.ir.dtypes import FLOAT32
from einkern.ir.gpu import FRAGMENT, MOST_SHARED_BYTES, WARP, Barrier, Fragments
from einkern.ir.nodes import Axis, Expr

_PER_LANE = FRAGMENT * FRAGMENT // WARP
_SIDES = (128, 64, 32)


@dataclass(frozen=True)
class TensorCores:
    work: Contraction
    operands: tuple[Expr, Expr]
    rows: int
    columns: int
    warps: int
    room: int = MOST_SHARED_BYTES

    @staticmethod
    def options(work: Contraction, operands: tuple[Expr, Expr]) -> list["TensorCores"]:
        """For a kernel of its own. The best is the largest that leaves every processor a block."""
        sizes = volume(work.rows.axes), volume(work.columns.axes)
        for side in _SIDES[:2]:
            down, across = (min(side, 32 if count <= 32 else 64 if count <= 64 else 128) for count in sizes)
            if volume(work.batch) * ceil_div(sizes[0], down) * ceil_div(sizes[1], across) >= PROCESSORS:
                break
        shapes = dict.fromkeys([(down, across), *((rows, columns) for rows in _SIDES for columns in _SIDES)])
        return [TensorCores(work, operands, rows, columns, 8 if columns == 128 else 4) for rows, columns in shapes]

    @staticmethod
    def filling(work: Contraction, operands: tuple[Expr, Expr], rows: int, columns: int, room: int) -> "TensorCores":
        """For a block of `THREADS`, with `room` bytes of shared memory."""
        return TensorCores(work, operands, rows, columns, THREADS // WARP, room)

    @property
    def totals(self) -> Fragments:
        down, across = self.held
        return Fragments("totals", "sum", self.operands[0].dtype, down * across)

    @property
    def warps_across(self) -> int:
        return 4 if self.columns >= 128 else 2

    @property
    def held(self) -> tuple[int, int]:
        """The fragments of a warp, down and across."""
        return self.rows * self.warps_across // self.warps // FRAGMENT, self.columns // self.warps_across // FRAGMENT

    @cached_property
    def shape(self) -> Shape:
        deep = Shape(self.rows, self.columns, 2 * self.totals.depth, WARP * self.warps)
        fits = deep.staged_bytes(self.operands[:1], self.operands[1:], keeps_order=True) <= self.room
        return deep if fits else deep._replace(depth=self.totals.depth)

    @property
    def fewest_bytes(self) -> int:
        return self.shape._replace(depth=self.totals.depth).staged_bytes(self.operands[:1], self.operands[1:], True)

    def begin(self, tile: BlockTile) -> Product:
        return _InFragments(tile, self)

    def notes(self) -> str:
        kind = "TF32" if self.operands[0].dtype is FLOAT32 else self.operands[0].dtype
        return f"a warp holds {self.held[0]} x {self.held[1]} fragments on tensor cores, of {kind}"


class _InFragments(Product):
    def __init__(self, tile: BlockTile, way: TensorCores) -> None:
        super().__init__(tile, way.work, way.shape.depth)
        self.way, code = way, self.code
        self.warp = affine.floordiv(code.thread, WARP)
        self.down, self.across = down, across = Axis("down", way.held[0]), Axis("across", way.held[1])
        self.row, self.column = (
            affine.multiply(affine.combine([(which, length(own)), (own, 1)]), FRAGMENT)
            for which, own in (
                (affine.floordiv(self.warp, way.warps_across), down),
                (affine.mod(self.warp, way.warps_across), across),
            )
        )
        self.which = code.lower(affine.combine([(down, length(across)), (across, 1)]))
        # A tensor core truncates as it adds, so a long sum would drift one way.
        self.period = period_of(affine.pieces(extent_of(way.work.over), self.depth), self.depth, LONGEST_CONTRACTION)
        self.totals = self.partial = self._cleared()
        if self.period:
            self.partial = self._cleared()

    def panels(self, terms: Span) -> Sequence[Panel]:
        sides = zip(("left", "right"), self.way.operands, (self.tile.rows, self.tile.columns), strict=True)
        return [Panel(self.tile, name, operand, span, terms, keeps_order=True) for name, operand, span in sides]

    def multiply(self, panels: Sequence[Panel], terms: Span, which: Expr, side: Expr) -> None:
        code, term = self.code, Axis("term", self.depth // self.totals.depth)

        def loaded(role: Literal["left", "right"], panel: Panel, axis: Axis, point: Expr) -> tuple[Fragments, Expr]:
            row_major = panel.terms_are_inner == (role == "left")
            held = code.fragments(Fragments(f"{role}_fragments", role, panel.operand.dtype, length(axis), row_major))
            first = panel.shared[panel.subscripts(side, point, affine.multiply(term, held.depth))]
            with code.unrolled(axis):
                offset = code.lower(code.memory.offset(first))
                code.add(gpu.MoveFragment(held, code.lower(axis), panel.shared.buffer, offset, panel.stride))
            return held, code.lower(axis)

        with code.unrolled(term):
            left, right = (
                loaded("left", panels[0], self.down, self.row),
                loaded("right", panels[1], self.across, self.column),
            )
            with code.unrolled(self.down, self.across):
                code.add(gpu.MultiplyFragments((self.partial, self.which), left, right))
        if self.period:
            with code.when(ends_period(which, self.period)):
                code.add(gpu.ClearFragments(self.partial, self.totals))

    def each_output(self, action: Action) -> None:
        """Which lane holds which element of a fragment is unspecified, so each passes through shared memory."""
        code, tile, warp = self.code, self.tile, self.warp
        self._finish()
        lane = Axis("lane", tile.columns.run_length(_PER_LANE))
        piece = Axis("piece", _PER_LANE // length(lane))
        first = affine.multiply(affine.combine([(piece, WARP), (affine.mod(code.thread, WARP), 1)]), length(lane))
        line, start = affine.floordiv(first, FRAGMENT), affine.mod(first, FRAGMENT)
        with code.phase(), code.unrolled(self.down, self.across):
            patches = code.array("patches", FLOAT32, (self.way.warps, FRAGMENT, FRAGMENT), "shared")
            offset = affine.multiply(warp, FRAGMENT * FRAGMENT)
            code.add(gpu.MoveFragment(self.totals, self.which, patches.buffer, offset, FRAGMENT))
            code.add(Barrier("warp"))
            with (
                code.loop(piece),
                tile.rows.within(code, "at_row", affine.add(self.row, line)) as at_row,
                tile.columns.within(code, "at_column", affine.add(self.column, start), lane) as at_column,
            ):
                action(tile.batch | at_row | at_column, patches[warp, line, affine.add(start, lane)], [lane])
            code.add(Barrier("warp"))

    def store(self, to: Held) -> None:
        code = self.code
        self._finish()
        with code.unrolled(self.down, self.across):
            offset = code.lower(code.memory.offset(to[self.row, self.column]))
            code.add(gpu.MoveFragment(self.totals, self.which, to.buffer, offset, affine.greatest(to.shape[1])))

    def _cleared(self) -> Fragments:
        self.code.add(gpu.ClearFragments(sums := self.code.fragments(self.way.totals)))
        return sums

    def _finish(self) -> None:
        if self.period:
            self.code.add(gpu.ClearFragments(self.partial, self.totals))
