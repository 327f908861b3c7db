"""Prepares each sort for the CPU's radix sort, or replaces it by stages.

To find the least k of a long row, it is dealt into k groups. Each has its least, so the greatest of those bounds all
that are wanted, and the sort can skip nearly every key.
"""

from einkern.compiler import costs
from einkern.compiler.measures import is_static, known, length, round_up, total_instructions
from einkern.compiler.passes import local_pass, stored
from einkern.ir import affine, build, ordering, traverse
from einkern.ir.nodes import Axis, Load, Node, Sort, Stage

_LANES = 16


@local_pass
def prepare_sorts(node: Node) -> Node | None:
    if not isinstance(node, Sort):
        return None
    if stages := as_stages(node, costs.SORT_START):
        return stages
    groups = round_up(known(node.count), _LANES)
    filters = isinstance(node.count, int) and 0 < costs.FILTERED_SORT * groups <= length(node.along)
    if not filters and total_instructions(node.key) <= costs.STORING // 2:
        return None
    key = stored(node.key, (*node.axes, node.along))  # in vectors, which the sort itself cannot use
    if not filters:
        return node.rebuilt([key, node.bound])
    group, turn = Axis("group", groups), Axis("turn", affine.quotient(node.along.extent, groups))
    dealt = traverse.substitute(key, {node.along: affine.combine([(turn, groups), (group, 1)])})
    least = Stage((*node.axes, group), (turn,), "minimum", dealt)
    bound = Stage(node.axes, (group,), "maximum", Load(least, least.axes, False))
    return node.rebuilt([key, build.load(bound, node.axes)])


def as_stages(node: Sort, most_passed: float) -> Stage | None:
    """For a short row, or for a few keys whose passes go over no more than `most_passed` of them in all."""
    keys = length(node.along)
    if (
        isinstance(node.count, int)
        and node.count <= costs.SELECTED_KEYS
        and 4 * node.count <= keys
        and node.count * keys <= most_passed
    ):
        return ordering.sort_by_selection(node)
    return ordering.sort_by_counting(node) if is_static(node.along) and keys <= costs.COUNTED_SORT else None
