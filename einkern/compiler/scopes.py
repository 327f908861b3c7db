"""Which scan's loop each tensor has to be computed in."""

from einkern.ir import traverse
from einkern.ir.nodes import Node, Scan, Stage


class Scopes:
    def __init__(self, order: list[Node]) -> None:
        """`order` is a postorder of the program, in which a scan comes before the scans that it lies in."""
        self._scans = {node: position for position, node in enumerate(order) if isinstance(node, Scan)}
        self._needs: dict[Node, frozenset[Scan]] = {}
        for scan in self._scans:
            self._needs.update(dict.fromkeys(scan.variables, frozenset((scan,))))

    def of(self, node: Node) -> Scan | None:
        """The innermost scan whose step or states `node` depends on."""
        if not self._scans:
            return None
        needs = self._needs
        for part in traverse.postorder([node], lambda part: () if part in needs else _parts(part)):
            if part not in needs:
                needs[part] = frozenset(scan for child in _parts(part) for scan in needs[child] if scan is not part)
        return min(needs[node], key=self._scans.__getitem__, default=None)


def _parts(node: Node) -> tuple[Node, ...]:
    """A stage may depend on a loop by nothing but an extent."""
    extents = [axis.extent for axis in node.axes + node.over] if isinstance(node, Stage) else ()
    return (*node.children, *(extent for extent in extents if not isinstance(extent, int)))
