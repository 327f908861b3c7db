"""What keeps a checkpoint's recomputation apart from its first run, and late. It is all ordinary IR.

gate = keep(g[0, 0] == g[0, 0] | g[0, 0] != g[0, 0])      always true, but not known before `g` is
late[i, j] = where(gate, x[i, j], 0)                      `x`, though no pass can tell
"""

from collections.abc import Callable, Sequence

from einkern.ir import affine, build, formulas, traverse
from einkern.ir.dtypes import BOOL
from einkern.ir.nodes import Apply, Array, Expr, Load, Node, Scanned, Stage, State, Tensor


class Kept(Stage):
    """A stage that is stored and never inlined, so that what it is made from need not last as long."""


def gate(awaited: Sequence[Tensor]) -> Tensor:
    """One bool that is true, and that needs all of `awaited`."""
    firsts = [build.load(tensor, [affine.index(0)] * len(tensor.shape), guarded=True) for tensor in awaited]
    known = (build.apply("or", build.apply("eq", first, first), build.apply("ne", first, first)) for first in firsts)
    return Kept((), (), None, build.apply("keep", build.all_of(known)))


def is_gate(node: Node) -> bool:
    """Nothing else applies `keep` to a bool."""
    match node:
        case Stage((), (), _, Apply("keep", _, dtype)):
            return dtype is BOOL
    return False


def behind(gate: Tensor, tensor: Tensor) -> Stage:
    """The elements of `tensor`, once `gate` is known."""
    axes = build.fresh_axes(tensor.shape)
    chosen = build.selected(Load(gate, (), False), Load(tensor, axes, False), build.const(0, tensor.dtype))
    return build.elementwise(axes, chosen)


def kept(tensor: Tensor) -> Tensor:
    """`tensor` as a `Kept` stage, unless what it is made from is smaller, or it is a view of memory that lasts."""
    start: list[Node] = [tensor]
    parts = traverse.postorder(start, lambda node: node.children if _is_inlined(node) else ())
    sources = [node for node in parts if isinstance(node, Tensor) and not _is_inlined(node)]
    computes = any(isinstance(node, Apply) and node.dtype.is_float and node.op != "cast" for node in parts)
    if (not computes and all(map(_lasts, sources))) or sum(map(_elements, sources)) < _elements(tensor):
        return tensor
    stage = tensor if isinstance(tensor, Stage) and not tensor.over else build.copy_of(tensor)
    return Kept(stage.axes, (), None, stage.body)


def in_phases(order: list[Node], before: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """`order`, but each gate waits for all that can run without it. So recomputations do not overlap."""
    phase: dict[Node, int] = {}
    for position, node in enumerate(order):
        phase[node] = position if is_gate(node) else max([phase[other] for other in before(node)], default=-1)
    return sorted(order, key=phase.__getitem__)


def _is_inlined(node: Node) -> bool:
    return isinstance(node, Expr) or (type(node) is Stage and not node.over)


def _lasts(tensor: Tensor) -> bool:
    return isinstance(tensor, Array | State | Kept) or (isinstance(tensor, Scanned) and not tensor.is_final)


def _elements(tensor: Tensor) -> int:
    return formulas.typical_count(tensor.shape)
