"""Common-subexpression elimination. Interning has merged equal expressions; this merges tensors with other axes.

s[i, j] = sum(k) a[i, k] * b[k, j]                s[i, j] = sum(k) a[i, k] * b[k, j]
t[m, n] = sum(r) a[m, r] * b[r, n]     becomes    u[i, j] = tanh(s[i, j]) + exp(s[i, j])
u[i, j] = tanh(s[i, j]) + exp(t[i, j])
"""

from einkern.compiler.passes import needs, nodes_of, rewritten
from einkern.ir import scans
from einkern.ir.canonical import Canonical, canonical
from einkern.ir.nodes import Node, Program, Recurrence, Scan, Scatter, Sort, Stage, Symbol, Tensor

Definition = Stage | Scatter | Sort | Recurrence | Scan


def merge_common_subexpressions(program: Program) -> Program:
    first: dict[Canonical, Node] = {}

    def rule(node: Node, _: Node) -> Node | None:
        return first.setdefault(definition(node), node) if isinstance(node, Definition) else None

    return rewritten(program, rule)


@needs(Sort)
def merge_sorts(program: Program) -> Program:
    """Scatters and contractions that were arranged by the same subscripts share one sort."""
    sorts = sum(isinstance(node, Sort) for node in nodes_of(program))
    return merge_common_subexpressions(program) if sorts > 1 else program


def definition(node: Definition) -> Canonical:
    """Equal for two nodes that compute the same from the very same tensors and symbols."""
    own: set[Node] = {node}
    if isinstance(node, Scan):
        variables = set(node.variables)
        own |= variables | {part for part, free in scans.loop_variables(node).items() if free & variables}
    return canonical(node, lambda part: () if isinstance(part, Tensor | Symbol) and part not in own else None)
