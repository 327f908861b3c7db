"""Runs a large reduction and all that reads it together, a block of rows at a time, so that it is never stored.

A block has whole rows. So a maximum, then a sum of exponentials, then a weighted sum have the very terms that they were
written with, and need no correction. What cannot begin until a sweep has ended gets another, with the same blocks.
`families.py` finds what can run together, `blocks.py` writes the loop, and `hulls.py` leaves out columns.
`dense_sweeps.py` and `range_sweeps.py` decide what is worth it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

from einkern.compiler.passes.families import Family, Graph, Part, inputs_of
from einkern.ir import build, scans, traverse
from einkern.ir.nodes import Extent, Node, Program, Scatter, Stage, Tensor, Within

Replacements = dict[Node, Node]


class SweptGraph(Graph):
    @cached_property
    def loops(self) -> dict[Node, frozenset[Node]]:
        return scans.loop_variables(*self.results)

    @cached_property
    def shapes(self) -> Counter[tuple[Extent, ...]]:
        """Of the reductions."""
        return Counter(node.shape for node in self.order if isinstance(node, Stage) and node.over)

    def last_sweep(self, family: Family, binders: Sequence[Part]) -> tuple[list[Part], list[Part]]:
        """The parts of the last of `binders` that can run together, and which of them are needed outside.

        A statistic that an earlier sweep has is made again, since a maximum must have the very bits of its term.
        """
        last = max(binders, key=lambda part: family.levels[part])
        level, loops = family.levels[last], self.loops[last.tensor]
        parts = family.parts([x for x in binders if family.levels[x] == level and self.loops[x.tensor] == loops])
        homes = {part.tensor: part for part in parts if family.homes.get(part.tensor) == part}
        stored = [load.tensor for part in parts for load, source in family.sources[part].items() if not source]

        def inputs(node: Node) -> Sequence[Node]:
            if node not in homes or node in family.pairs or family.levels[node] < level or self.loops[node] != loops:
                return self.inputs(node)
            return [load.tensor for load in traverse.loads(node.initial)] if isinstance(node, Scatter) else []

        roots: list[Node] = [*self.results, *stored]
        needed = set(traverse.postorder(roots, inputs))
        exits = [
            part
            for tensor, part in homes.items()
            if tensor in needed
            and tensor not in family.pairs
            and family.levels[part] == level
            and self.loops[tensor] == loops
        ]
        return family.parts(exits), exits


def sweep_each(
    program: Program,
    is_anchor: Callable[[Stage], bool],
    sweep: Callable[[Stage, SweptGraph, set[Hashable]], Replacements | None],
) -> tuple[Program, list[Stage]]:
    """With the anchors for which `sweep` gives None, as it found no family."""
    graph, left_alone, left = SweptGraph(program, cache(inputs_of)), set[Hashable](), list[Stage]()

    def anchors() -> Iterator[Stage]:
        for node in graph.order:
            is_open = type(node) is Stage and node.over and left_alone.isdisjoint((*node.axes, (node.axes, node.over)))
            if is_open and isinstance(node, Stage) and not isinstance(node.body, Within) and is_anchor(node):
                yield node

    pending = anchors()
    while anchor := next(pending, None):
        if swept := sweep(anchor, graph, left_alone):
            program = replace(program, results=traverse.rewrite(program.results, lambda *_: None, swept))
            graph, pending = SweptGraph(program, graph.inputs), anchors()
        else:
            left_alone.add((anchor.axes, anchor.over))
            left += [anchor] if swept is None else []
    return program, left


def finished(exits: Sequence[Part], totals: Sequence[Tensor]) -> Replacements:
    found: Replacements = {}
    for part, total in zip(exits, totals, strict=True):
        member = part.tensor
        element = build.cast(build.load(total, member.axes), member.dtype)
        plain = build.elementwise(member.axes, element)
        found[member] = build.onto_initial(member, element) if isinstance(member, Scatter) else plain
    return found
