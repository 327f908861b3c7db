"""Runs the whole loop of a scan inside each task, where parts of the state evolve apart from each other.

The threads then meet once rather than at every step, and each keeps its part of the state in its own cache.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from einkern.compiler.cpu.bounds import Interval
from einkern.compiler.cpu.groups import Group, Member
from einkern.compiler.nests import Nest, ScanLoop
from einkern.ir import traverse
from einkern.ir.nodes import Axis


def as_one_group(loop: ScanLoop[Nest]) -> Group | None:
    """None if the loop holds another, or a scatter. Which blocks are safe is for the group's costs to say."""
    nests = [item for item in loop.body if isinstance(item, Nest) and item.colliding is None]
    if len(nests) < len(loop.body) or not nests:
        return None
    root, links = nests[-1], _links(nests)
    group = replace(Group.of(root), scan=loop.scan)
    follows: dict[Hashable, Interval] = {}
    for axis, interval in group.members[0].bounds.items():
        start: list[Hashable] = [axis]
        follows.update(dict.fromkeys(traverse.postorder(start, links.__getitem__), interval))
    for nest in reversed(nests[:-1]):
        if not nest.movable:
            bounds = {axis: follows.get(axis, Interval.whole(axis.extent)) for axis in nest.axes}
            group = group.with_member(Member(nest, bounds, stored=True))
        elif nest.tensor in group.reads:
            group = group.with_producer(nest, stored=False)
    return group


def _links(nests: list[Nest]) -> dict[Hashable, list[Hashable]]:
    """Joins each axis to the dimensions that it subscripts, of the tensors that the loop writes."""
    written = {nest.tensor for nest in nests}
    links: dict[Hashable, list[Hashable]] = defaultdict(list)
    for nest in nests:
        for tensor, subscripts in ((nest.tensor, nest.subscripts), *((x.tensor, x.subscripts) for x in nest.loads)):
            for dim, subscript in enumerate(subscripts):
                is_whole = isinstance(subscript, Axis) and subscript.extent == tensor.shape[dim]
                if tensor in written and is_whole and subscript in nest.axes:
                    links[subscript].append((tensor, dim))
                    links[tensor, dim].append(subscript)
    return links
