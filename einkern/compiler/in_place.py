"""Finds the tensors that can take over the memory of the one that they start from.

A scatter can overwrite its initial value, and a loop its first carry, if all else that reads the old value can run
first. A carry that only scatters change is updated where it lies. Such a write costs only the places that it touches.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from einkern.compiler import costs
from einkern.compiler.measures import elements, origin_of
from einkern.compiler.scopes import Scopes
from einkern.ir import barriers, traverse
from einkern.ir.nodes import Array, Node, Scan, Scanned, Scatter, Stage, State, Tensor, While


class InPlace:
    def __init__(self, results: Sequence[Tensor], reads: Mapping[Node, set[Tensor]], scopes: Scopes) -> None:
        """`reads` has each node that runs, producers first, with what it reads other than to start from it."""
        self._scopes, self._waits = scopes, defaultdict[Node, list[Node]](list)
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node, tensors in reads.items():
            for tensor in tensors:
                self.readers[tensor].append(node)
        scans = [node for node in reads if isinstance(node, Scan)]
        self._runners: dict[Tensor, Node] = {state: scan for scan in scans for state in scan.states}
        starts: dict[Tensor, Tensor] = {node: node for node in reads if isinstance(node, Scatter)}
        starts |= {state: first for scan in scans for state, first in zip(scan.states, scan.initial, strict=True)}
        self.origins = {tensor: origin for tensor, start in starts.items() if (origin := origin_of(start))}
        self.replaces: dict[Tensor, Tensor] = {}
        for tensor, origin in self.origins.items():
            is_final = isinstance(origin, Scanned) and origin.is_final and origin.shape
            if (is_final or isinstance(origin, Scatter)) and origin not in results:
                self._try(tensor, origin)
        for scan in scans:
            for position, (state, updated) in enumerate(zip(scan.states, scan.updated, strict=True)):
                self._update_carry(state, origin_of(updated))
                # An output may have awkward strides, which are not worth it to save a plain scan one copy.
                final = Scanned(scan, position)
                if final not in results or isinstance(scan, While) or state in self.replaces.values():
                    self.replaces[final] = state
        start: Sequence[Node] = results
        self.order = barriers.in_phases(
            self._totals_first(traverse.postorder(start, self._before), reads), self._before
        )

    def homes(self) -> dict[Tensor, Tensor]:
        """For each tensor that shares memory, the one that stands for them all: a state, if there is one."""
        families: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in dict.fromkeys([*self.replaces.values(), *self.replaces]):
            families[self._first(tensor)].append(tensor)
        return {
            tensor: next((other for other in family if isinstance(other, State)), family[0])
            for family in families.values()
            for tensor in family
        }

    def _totals_first(self, order: list[Node], reads: Mapping[Node, set[Tensor]]) -> list[Node]:
        """A small total of a large temporary, such as a weight's gradient, runs as soon as it can, and so frees it."""

        def is_total(node: Node) -> bool:
            if not (isinstance(node, Stage) and node.over):
                return False
            largest = max((elements(tensor) for tensor in reads[node] if not isinstance(tensor, Array)), default=0)
            return largest >= max(costs.LARGE_TEMPORARY, 2 * elements(node))

        turn: dict[Node, int] = {}
        for position, node in enumerate(order):
            is_early = node not in reads or is_total(node)
            turn[node] = max([turn[other] for other in self._before(node)], default=-1) if is_early else position
        return sorted(order, key=turn.__getitem__)

    def _first(self, tensor: Tensor) -> Tensor:
        while tensor in self.replaces:
            tensor = self.replaces[tensor]
        return tensor

    def _update_carry(self, state: State, last: Tensor | None) -> None:
        if last and self.origins.get(first := self._first(last)) is state:
            self._try(first, state)
        elif last and isinstance(first, State) and first is not last and self._is_unread(state):
            self._try(first, state)  # an inner loop makes the next value from nothing

    def _is_unread(self, state: State) -> bool:
        return not self.readers[state] and state not in self.origins.values()

    def _try(self, tensor: Tensor, origin: Tensor) -> None:
        runner = self._runners.get(tensor, tensor)
        scope = self._scopes.of(runner)
        if origin in self.replaces.values() or self._scopes.of(origin) is not scope:
            return
        rivals = [
            self._runners.get(other, other)
            for other, its in self.origins.items()
            if its is origin and other is not tensor
        ]
        earlier = [self._in_scope(reader, scope) for reader in (*self.readers[origin], *rivals)]
        if runner not in traverse.postorder(earlier, self._before):
            self._waits[runner] += earlier
            self.replaces[tensor] = origin

    def _in_scope(self, node: Node, scope: Scan | None) -> Node:
        """`node`, or the loop in `scope` that it lies in."""
        while node is not scope and (inner := self._scopes.of(node)) and inner is not scope:
            node = inner
        return node

    def _before(self, node: Node) -> Sequence[Node]:
        return (*node.children, *self._waits.get(node, ()))
