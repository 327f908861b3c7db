"""The sort of one row, as loop IR: a radix sort from the lowest digit up, which is stable and has no branch on a key.

It first copies out the keys that are within the bound, with their positions. Each pass then deals them from one side
of a pair of tables to the other. A digit that all the keys share takes no pass.
"""

from collections.abc import Mapping

from einkern.compiler import costs
from einkern.compiler.cpu import shuffles
from einkern.compiler.cpu.loops import let, repeat, when
from einkern.compiler.cpu.vectorise import Locate, Vectoriser
from einkern.compiler.measures import ceil_div, known, length, volume
from einkern.compiler.nests import Nest
from einkern.ir import affine, build, traverse
from einkern.ir.dtypes import INT64, counting_to
from einkern.ir.loops import Assign, Block, Fetch, Register, Store, Write
from einkern.ir.nodes import Apply, Axis, Const, Expr, State, Tensor
from einkern.ir.target import Target

_SKIPPED = 16  # keys that one test throws out together
_WIDEST_DIGIT, _ONLY_DIGIT = (
    11,
    16,
)  # bits: a wider digit misses the cache, which pays only if it saves all other passes


def sorting_cycles(nest: Nest) -> float:
    assert nest.whole
    return volume(nest.axes) * (length(nest.whole.along) + costs.SORT_START + costs.SORTING * _sorted_keys(nest))


def _sorted_keys(nest: Nest) -> int:
    assert nest.whole
    most = length(nest.whole.along)
    return most if isinstance(nest.whole.others[0], Const) else min(5 * known(nest.tensor.shape[-1]), most)


class RadixSort:
    def __init__(self, nest: Nest) -> None:
        assert nest.whole
        self.nest, self.along, self.bound = nest, nest.whole.along, nest.whole.others[0]
        self.least, greatest = nest.value.bounds
        bits = max((greatest - self.least).bit_length(), 1)
        room = _sorted_keys(nest).bit_length() - 2  # for a table of counts that is smaller than the keys
        self.passes = 1 if bits <= min(room, _ONLY_DIGIT) else ceil_div(bits, min(max(room - 2, 6), _WIDEST_DIGIT))
        self.bits = ceil_div(bits, self.passes)
        position = counting_to(affine.greatest(self.along.extent))
        self.keys, self.positions = (State(dtype, (2, self.along.extent)) for dtype in (nest.value.dtype, position))
        self.counts = State(position, (self.passes, 1 << self.bits))
        self.tables = self.keys, self.positions, self.counts

    def write(self, key: Expr, row: Mapping[Axis, Expr], locate: Locate, target: Target) -> Block:
        self.locate, self.target = locate, target
        key, bound = (traverse.substitute(value, row) for value in (key, self.bound))
        count, side = Register(INT64, 1), Register(INT64, 1)

        def emit(rank: Expr) -> Block:
            found = build.cast(self._read(self.positions, side, rank), INT64)
            return (Store((self._put(self.nest.tensor, [*(row[axis] for axis in self.nest.axes), rank], found),)),)

        def in_order(count: Expr) -> Block:
            passes = repeat("digit", affine.index(self.passes), lambda digit: self._pass(digit, count, side))
            return (*self._count_digits(count), *passes)

        return (
            Assign(((count, affine.index(0)), (side, affine.index(0)))),
            *self._collect(key, bound, count),
            *let("count", count, in_order),
            *repeat("rank", affine.index(self.nest.tensor.shape[-1]), emit),
        )

    def _collect(self, key: Expr, bound: Expr, count: Register) -> Block:
        scalars, zero = Vectoriser((), None, 1, self.locate, self.target), affine.index(0)
        limit, extent = Register(bound.dtype, 1), affine.index(self.along.extent)

        def take(at: Expr) -> Block:
            """Always writes, and counts only what it keeps."""
            own, position = Register(key.dtype, 1), build.cast(at, self.positions.dtype)
            kept = build.TRUE if isinstance(bound, Const) else build.apply("le", own, limit)
            return (
                Assign(((own, scalars.evaluate(traverse.substitute(key, {self.along: at}))[0]),)),
                Store((self._put(self.keys, [zero, count], own), self._put(self.positions, [zero, count], position))),
                Assign(((count, build.apply("add", count, build.cast(kept, INT64))),)),
            )

        def take_from(first: Expr, how_many: Expr) -> Block:
            return repeat(self.along.name, how_many, lambda step: take(affine.add(first, step)))

        def take_if_any(chunk: Expr) -> Block:
            lane, first = Axis("lane", _SKIPPED), affine.multiply(chunk, _SKIPPED)
            vectors = Vectoriser((), lane, _SKIPPED, self.locate, self.target)
            (keys,) = vectors.evaluate(traverse.substitute(key, {self.along: affine.add(first, lane)}))
            least = shuffles.fold(keys, lambda *pair: Apply("minimum", pair, key.dtype))
            return when(Apply("le", (least, limit), build.TRUE.dtype), take_from(first, affine.index(_SKIPPED)))

        if isinstance(bound, Const):
            return take_from(zero, extent)
        chunks = affine.floordiv(extent, _SKIPPED)
        return (
            Assign(((limit, scalars.evaluate(bound)[0]),)),
            *repeat("chunk", chunks, take_if_any),
            *take_from(affine.multiply(chunks, _SKIPPED), affine.mod(extent, _SKIPPED)),
        )

    def _count_digits(self, count: Expr) -> Block:
        zeros = shuffles.broadcast(build.const(0, self.counts.dtype), min(1 << self.bits, 8))

        def clear(digit: Expr) -> Block:
            return repeat(
                "value",
                affine.index((1 << self.bits) // zeros.lanes),
                lambda n: (Store((self._put(self.counts, [digit, affine.multiply(n, zeros.lanes)], zeros),)),),
            )

        def note(at: Expr) -> Block:
            key, digits = self._read(self.keys, affine.index(0), at), map(affine.index, range(self.passes))
            return (Store(tuple(self._increment(digit, self._digit(key, digit)) for digit in digits)),)

        return (*repeat("digit", affine.index(self.passes), clear), *repeat("at", count, note))

    def _pass(self, digit: Expr, count: Expr, side: Register) -> Block:
        dtype = self.counts.dtype
        total, other = Register(dtype, 1), affine.subtract(1, side)

        def accumulate(value: Expr) -> Block:
            own = Register(dtype, 1)
            return (
                Assign(((own, self._read(self.counts, digit, value)),)),
                Store((self._put(self.counts, [digit, value], total),)),
                Assign(((total, build.apply("add", total, own)),)),
            )

        def deal(at: Expr) -> Block:
            value = self._digit(self._read(self.keys, side, at), digit)
            place = [other, build.cast(self._read(self.counts, digit, value), INT64)]
            moves = [self._put(table, place, self._read(table, side, at)) for table in (self.keys, self.positions)]
            return (Store((*moves, self._increment(digit, value))),)

        like_first = self._read(self.counts, digit, self._digit(self._read(self.keys, side, affine.index(0)), digit))
        statements = (
            Assign(((total, build.const(0, dtype)),)),
            *repeat("value", affine.index(1 << self.bits), accumulate),
            *repeat("at", count, deal),
            Assign(((side, other),)),
        )
        differ = build.apply("ne", build.cast(like_first, INT64), count)
        return when(build.apply("lt", affine.index(0), count), when(differ, statements))

    def _digit(self, key: Expr, digit: Expr) -> Expr:
        above = build.apply("sub", key, build.const(self.least, key.dtype))
        shifted = build.apply("shr", above, build.cast(affine.multiply(digit, self.bits), key.dtype))
        return build.apply("and", build.cast(shifted, INT64), affine.index((1 << self.bits) - 1))

    def _increment(self, digit: Expr, value: Expr) -> Write:
        more = build.apply("add", self._read(self.counts, digit, value), build.const(1, self.counts.dtype))
        return self._put(self.counts, [digit, value], more)

    def _read(self, table: Tensor, *subscripts: Expr) -> Expr:
        return Fetch(*self.locate(table, subscripts), None, 1)

    def _put(self, table: Tensor, subscripts: list[Expr], value: Expr) -> Write:
        return Write(*self.locate(table, subscripts), value)
