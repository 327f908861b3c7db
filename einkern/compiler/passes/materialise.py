"""Makes a stage of each value that several stages use, so that inlining alone decides what is recomputed."""

from einkern.compiler.measures import expressions_of, instructions
from einkern.compiler.passes import nodes_of, rewritten
from einkern.ir import build, traverse
from einkern.ir.nodes import Apply, Axis, Expr, Load, Node, Program, Scatter, Sort, Stage
from einkern.ir.operators import OPERATORS

# In instructions. LLVM takes more than linear time over a long block of code, so longer chains are cut.
LONGEST_CHAIN = 600


def materialise_shared_values(program: Program) -> Program:
    order = nodes_of(program)
    shared, home = _find_shared(order)
    shared |= _epilogues(order)
    shared |= _cuts(order, shared)

    def rule(node: Node, original: Node) -> Node | None:
        if original not in shared or not isinstance(node, Apply):
            return None
        axes = [axis for axis in home[original] if axis in node.axes]
        model = max(traverse.loads(node), key=lambda load: len(load.axes), default=None)
        if model and model.axes == node.axes:
            axes.sort(key=lambda axis: next(n for n, s in enumerate(model.subscripts) if axis in s.axes))
        return build.load(build.elementwise(axes, node), axes)

    return rewritten(program, rule)


def _find_shared(order: list[Node]) -> tuple[set[Node], dict[Node, tuple[Axis, ...]]]:
    """The values with more than one owner, which is a stage or another such value; and an order for their axes."""
    owner: dict[Node, Node] = {}
    home: dict[Node, tuple[Axis, ...]] = {}
    contested: set[Node] = set()
    shared: set[Node] = set()
    for node in reversed(order):
        if isinstance(node, Stage | Scatter | Sort):
            boss: Node = node
            inner = (node.along,) if isinstance(node, Sort) else node.over
            axes = tuple(dict.fromkeys((*inner, *node.axes) if isinstance(node, Scatter) else (*node.axes, *inner)))
            operands = expressions_of(node)
        elif isinstance(node, Expr):
            if node in contested and instructions(node):
                shared.add(node)
            boss, axes, operands = node if node in contested else owner[node], home[node], node.operands
        else:
            continue
        for operand in operands:
            home.setdefault(operand, axes)
            if owner.setdefault(operand, boss) is not boss:
                contested.add(operand)
    return shared, home


def _epilogues(order: list[Node]) -> set[Node]:
    """The values that are made from a reduction, element for element, and then broadcast."""
    finishing: set[Node] = set()
    found: set[Node] = set()
    for node in order:
        if isinstance(node, Load) and isinstance(node.tensor, Stage) and node.tensor.over:
            finishing.add(node)
        elif isinstance(node, Apply):
            for arg in finishing.intersection(node.args):
                if isinstance(arg, Expr) and arg.axes == node.axes:
                    finishing.add(node)
                elif isinstance(arg, Apply):
                    found.add(arg)
    return found


def _cuts(order: list[Node], shared: set[Node]) -> set[Node]:
    depth: dict[Node, int] = {}
    cuts: set[Node] = set()
    for node in order:
        if isinstance(node, Expr):
            cost = OPERATORS[node.op].cost if isinstance(node, Apply) else 0
            reach = cost + max([depth[operand] for operand in node.operands], default=0)
            if reach > LONGEST_CHAIN and cost:
                cuts.add(node)
            depth[node] = 0 if node in cuts or node in shared else reach
    return cuts
