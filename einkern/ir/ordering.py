"""Sorting and searching, as far as stages and scans can do them."""

from collections.abc import Callable, Sequence

from einkern.ir import affine, build, ranges, traverse
from einkern.ir.dtypes import INT32, INT64, counting_to
from einkern.ir.nodes import Axis, Expr, Extent, Load, LoopCounter, Scan, Scanned, Sort, Stage, State, Tensor


def sort_key(value: Expr) -> Expr:
    """An int32 or int64 that orders as `value` does, with the two zeros equal and NaN last."""
    dtype = INT64 if value.dtype.size == 8 else INT32
    if not value.dtype.is_float:
        return build.cast(value, dtype)
    greatest = build.const(dtype.limits[1], dtype)
    bits = build.bitcast(build.apply("add", value, build.const(0, value.dtype)), dtype)
    flipped = build.apply("and", build.apply("shr", bits, build.const(8 * dtype.size - 1, dtype)), greatest)
    return build.where(build.apply("ne", value, value), greatest, build.apply("xor", bits, flipped))


def sort(axes: Sequence[Axis], along: Axis, count: Extent, key: Expr) -> Tensor:
    """As `Sort`."""
    node = Sort(tuple(axes), along, count, key, build.identity("minimum", key.dtype))
    return sort_by_counting(node) if ranges.is_ragged(node) else node


def sort_by_counting(node: Sort) -> Stage:
    """Counts the keys before each one. That takes quadratic time, but has no branch and needs no memory."""
    own, other, place = node.along, Axis("other", node.along.extent), Axis("place", node.count)
    keys = build.elementwise((*node.axes, own), node.key)
    mine, theirs = (Load(keys, (*node.axes, axis), False) for axis in (own, other))
    before = build.cast(precedes((theirs, other), (mine, own)), INT32)
    rank = Load(Stage(keys.axes, (other,), "add", before), keys.axes, False)
    found = build.where(
        build.apply("eq", rank, build.cast(place, INT32)), build.cast(own, INT32), build.const(0, INT32)
    )
    narrow = Stage((*node.axes, place), (own,), "add", found)
    return build.elementwise(narrow.axes, build.cast(Load(narrow, narrow.axes, False), INT64))


def sort_by_selection(node: Sort) -> Stage:
    """Finds the least key, and then the least of those that follow it, and so on. It suits a very small count."""
    assert isinstance(node.count, int)
    along, rank = node.along, Axis("rank", node.count)
    dtype = counting_to(affine.greatest(along.extent))
    keys = build.elementwise((*node.axes, along), node.key)
    own = Load(keys, keys.axes, False), build.cast(along, dtype)

    def least(value: Expr, where: Expr) -> Expr:
        body = build.where(where, value, build.identity("minimum", value.dtype))
        return Load(Stage(node.axes, (along,), "minimum", body), node.axes, False)

    is_left, found = build.TRUE, None
    for number in range(node.count):
        key = least(own[0], is_left)
        position = least(own[1], build.apply("and", is_left, build.apply("eq", own[0], key)))
        is_left = precedes((key, position), own)
        found = (
            position if found is None else build.where(build.apply("eq", rank, affine.index(number)), position, found)
        )
    return build.elementwise((*node.axes, rank), build.cast(found or affine.index(0), INT64))


def precedes(first: tuple[Expr, Expr], second: tuple[Expr, Expr]) -> Expr:
    """Compares (key, position) pairs."""
    wins_tie = build.apply("and", build.apply("eq", first[0], second[0]), build.apply("lt", first[1], second[1]))
    return build.apply("or", build.apply("lt", first[0], second[0]), wins_tie)


def bisect(axes: Sequence[Axis], length: Extent, is_before: Callable[[Expr], Expr]) -> Expr:
    """For each point of `axes`, how many of `length` positions hold `is_before`, given that those come first."""

    def advanced(found: Expr, stride: Expr) -> Stage:
        ahead = build.apply("add", found, stride)
        test = traverse.guard_loads(is_before(affine.add(ahead, -1)))
        moves = build.apply("and", build.apply("le", ahead, affine.index(length)), test)
        return build.elementwise(axes, build.where(moves, ahead, found))

    stage = build.elementwise(axes, affine.index(0))
    most = affine.greatest(length).bit_length()
    if ranges.is_ragged(stage):  # a scan would have to store its state
        for bit in reversed(range(most)):
            stage = advanced(Load(stage, stage.axes, False), affine.index(1 << bit))
        return Load(stage, stage.axes, False)
    steps, step, state = bit_length(length), LoopCounter("step", (0, max(most - 1, 0))), State(INT64, stage.shape)
    stride = build.apply("shl", affine.index(1), affine.combine([(steps, 1), (step, -1)], -1))
    loop = Scan(step, steps, (state,), (stage,), (advanced(Load(state, stage.axes, False), stride),), ())
    return Load(Scanned(loop, 0), stage.axes, False)


def bit_length(number: Extent) -> Extent:
    powers = (affine.index(1 << bit) for bit in range(affine.greatest(number).bit_length()))
    tests = (build.apply("le", power, affine.index(number)) for power in powers)
    return affine.extent(affine.add(*(build.cast(test, INT64) for test in tests)))
