"""Sorts and prefix sums as ordinary stages, in time linear in the keys.

A long row takes a radix sort. In each pass a key goes after all those with a lesser digit, then after those with its
own digit in earlier chunks, and then after those before it in its own chunk.
"""

import math

from einkern.compiler.measures import ceil_div, is_static, length
from einkern.compiler.passes import Distinct, pass_over, stored
from einkern.compiler.passes.segments import sums_before
from einkern.compiler.passes.sorts import as_stages
from einkern.ir import affine, build, ordering, traverse
from einkern.ir.dtypes import INT16, INT64, counting_to
from einkern.ir.nodes import Axis, Disjoint, Expr, Load, Node, Recurrence, Sort, Stage, Tensor

_COUNTED = 512  # keys in a row for which comparing every pair costs less than the passes would
_CHUNK, _DIGIT_BITS = 128, 8
_GROUP, _LEVELS = 64, 3  # of a prefix sum
_FILTERED = 8  # keys for each one that is wanted, from which most are thrown out first


@pass_over(Sort)
def sort_by_digits(node: Sort) -> Node | None:
    return _sorted(node)


def _sorted(node: Sort) -> Tensor:
    if stages := as_stages(node, math.inf):
        return stages
    if is_static(node.along) and length(node.along) <= _COUNTED:
        return ordering.sort_by_counting(node)
    if isinstance(node.count, int) and 0 < _FILTERED * node.count <= length(node.along):
        return _among_least_groups(node, node.count)
    return _by_radix(node)


def _among_least_groups(node: Sort, count: int) -> Tensor:
    """The least `count` keys lie in the `count` groups whose own least come first."""
    rows, size = node.axes, 1 << (length(node.along) // count).bit_length() // 2
    groups = build.larger(affine.pieces(node.along.extent, size), count)
    group, member, rank = Axis("group", groups), Axis("member", size), Axis("rank", count)

    def key_at(position: Expr) -> Expr:
        key = traverse.guard_loads(traverse.substitute(node.key, {node.along: position}))
        return build.where(build.inside([position], [node.along.extent]), key, node.bound)

    def first(along: Axis, key: Expr, how_many: Axis) -> Expr:
        sort = Sort(rows, along, how_many.extent, stored(key, (*rows, along)), build.identity("minimum", key.dtype))
        tensor = _sorted(sort) if is_static(along) else _by_radix(sort)
        return Load(tensor, (*rows, how_many), False)

    least = Stage((*rows, group), (member,), "minimum", key_at(affine.combine([(group, size), (member, 1)])))
    chosen = first(group, Load(least, least.axes, False), rank)
    in_order = traverse.substitute(
        chosen, {rank: first(rank, build.clamp(chosen, 0, groups), place := Axis("place", count))}
    )
    candidate = Axis("candidate", count * size)
    start = traverse.substitute(stored(in_order, (*rows, place)), {place: affine.floordiv(candidate, size)})
    position = affine.combine([(start, size), (affine.mod(candidate, size), 1)])
    best = first(candidate, key_at(position), rank)
    return build.elementwise((*rows, rank), traverse.substitute(position, {candidate: best}))


def _by_radix(node: Sort) -> Tensor:
    rows, own, (low, high) = node.axes, node.along, node.key.bounds
    dtype, chunks = counting_to(affine.greatest(own.extent)), affine.pieces(own.extent, _CHUNK)
    passes = ceil_div(bits := max((high - low).bit_length(), 1), _DIGIT_BITS)
    width = ceil_div(bits, passes)
    chunk, member = Axis("chunk", chunks), Axis("member", _CHUNK)
    digit, bucket = Axis("digit", 1 << width), Axis("bucket", affine.product(1 << width, chunks))
    key = build.apply("sub", stored(node.key, (*rows, own)), build.const(low, node.key.dtype))  # as if unsigned
    position, order = affine.combine([(chunk, _CHUNK), (member, 1)]), build.cast(own, dtype)
    for shift in range(0, bits, width):
        shifted = build.apply("shr", key, build.const(shift, key.dtype))
        masked = build.apply("and", shifted, build.const((1 << min(width, bits - shift)) - 1, key.dtype))
        found = traverse.substitute(build.cast(masked, INT16), {own: build.cast(order, INT64)})
        found = traverse.guard_loads(traverse.substitute(found, {own: position}))
        padded = build.where(build.inside([position], [own.extent]), found, build.const(-1, INT16))
        digits = Distinct((*rows, chunk, member), (), None, padded)
        theirs = Load(digits, digits.axes, False)
        matches = build.cast(build.apply("eq", theirs, build.cast(digit, INT16)), dtype)
        counts = Stage((*rows, digit, chunk), (member,), "add", matches)
        starts = sums_before(rows, bucket, Load(counts, (*rows, *build.divide(bucket, chunks)), False))
        home, place = build.divide(own, _CHUNK)
        mine, theirs = (Load(digits, (*rows, home, at), False) for at in (place, member))
        precedes = build.apply("and", build.apply("eq", theirs, mine), build.apply("lt", member, place))
        before = Stage((*rows, own), (member,), "add", build.cast(precedes, dtype))
        start = Load(starts, (*rows, affine.add(affine.multiply(build.cast(mine, INT64), chunks), home)), False)
        goal = build.cast(build.apply("add", start, Load(before, before.axes, False)), INT64)
        axes = build.fresh_axes(before.shape)
        moved = Disjoint(axes, build.const(0, dtype), before.axes, (*rows, goal), "set", order)
        order = Load(moved, before.axes, False)
    rank = Axis("rank", node.count)
    return build.elementwise((*rows, rank), build.cast(traverse.substitute(order, {own: rank}), INT64))


@pass_over(Recurrence)
def sum_in_levels(node: Recurrence) -> Node | None:
    """Only `sums_before` makes a recurrence here."""
    return _sums_before(node.axes, node.along, node.updated.operands[1], _LEVELS)


def _sums_before(rows: tuple[Axis, ...], own: Axis, value: Expr, levels: int) -> Stage:
    """Of the totals of the groups, and then within each group."""
    zero = build.const(0, value.dtype)
    if not levels or (is_static(own) and length(own) <= 4 * _GROUP):
        other = Axis("other", own.extent)
        earlier = build.where(build.apply("lt", other, own), traverse.substitute(value, {own: other}), zero)
        return Stage((*rows, own), (other,), "add", earlier)
    group, member = Axis("group", affine.pieces(own.extent, _GROUP)), Axis("member", _GROUP)
    position = affine.combine([(group, _GROUP), (member, 1)])
    term = traverse.zero_outside(build.inside([position], [own.extent]), traverse.substitute(value, {own: position}))
    totals = Stage((*rows, group), (member,), "add", term := stored(term, (*rows, group, member)))
    starts = _sums_before(rows, group, Load(totals, totals.axes, False), levels - 1)
    home, place = build.divide(own, _GROUP)
    earlier = build.where(build.apply("lt", member, place), traverse.substitute(term, {group: home}), zero)
    within = Stage((*rows, own), (member,), "add", earlier)
    return build.elementwise(
        within.axes, build.apply("add", Load(starts, (*rows, home), False), Load(within, within.axes, False))
    )
