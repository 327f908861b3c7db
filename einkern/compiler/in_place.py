"""Finds the scatters that can overwrite their initial value, so that they cost only the places that they write.

One can if all else that reads the old value can run first. The versions of a tensor then share one home: the carry
that they update, or else the last of them, which may be an output.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from einkern.compiler.measures import whole_of
from einkern.compiler.scopes import Scopes
from einkern.ir import traverse
from einkern.ir.nodes import Node, Scan, Scatter, Stage, State, Tensor


class InPlace:
    def __init__(self, results: Sequence[Tensor], reads: Mapping[Node, set[Tensor]], scopes: Scopes) -> None:
        """`reads` has each node that runs, producers first, with what it reads but for a scatter's initial value."""
        self._scopes, self._waits = scopes, dict[Node, list[Node]]()
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node, tensors in reads.items():
            for tensor in tensors:
                self.readers[tensor].append(node)
        scatters = [node for node in reads if isinstance(node, Scatter)]
        self.bases = {node: base for node in scatters if (base := whole_of(node.initial, node.axes))}
        self.homes: dict[Tensor, Tensor] = {}
        self.overwrites: dict[Scatter, Tensor] = {}
        for scatter, base in self.bases.items():
            if isinstance(base, Scatter) and base not in results:
                self._try(scatter, base)
        for scatter, base in reversed(self.overwrites.items()):
            self.homes[base] = self.homes.get(scatter, scatter)
        for scan in (node for node in reads if isinstance(node, Scan)):
            for state, updated in zip(scan.states, scan.updated, strict=True):
                self._update_carry(state, updated)
        start: Sequence[Node] = results
        self.order = traverse.postorder(start, self._before)

    def _update_carry(self, state: State, updated: Tensor) -> None:
        versions = [whole_of(updated.body, updated.axes) if isinstance(updated, Stage) else None]
        while isinstance(first := versions[-1], Scatter) and first in self.overwrites:
            versions.append(self.overwrites[first])
        is_last = versions[0] not in self.homes
        if isinstance(first, Scatter) and self.bases.get(first) is state and is_last and self._try(first, state):
            self.homes.update({version: state for version in versions if version})

    def _try(self, scatter: Scatter, base: Tensor) -> bool:
        scope = self._scopes.of(scatter)
        if base in self.overwrites.values() or self._scopes.of(base) is not scope:
            return False
        rivals = [other for other, its in self.bases.items() if its is base and other is not scatter]
        earlier = [self._in_scope(reader, scope) for reader in (*self.readers[base], *rivals)]
        if scatter in traverse.postorder(earlier, self._before):
            return False
        self._waits[scatter], self.overwrites[scatter] = earlier, base
        return True

    def _in_scope(self, node: Node, scope: Scan | None) -> Node:
        """`node`, or the loop in `scope` that it lies in."""
        while (inner := self._scopes.of(node)) and inner is not scope and node is not scope:
            node = inner
        return node

    def _before(self, node: Node) -> Sequence[Node]:
        return (*node.children, *self._waits.get(node, ()))
