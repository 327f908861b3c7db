"""Walking and rewriting the IR. Nothing here recurses, so the depth of a program is no limit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from einkern.ir import affine, build, provenance
from einkern.ir.nodes import OBSERVERS, Affine, Apply, Axis, Expr, Extent, Load, Node, Stage, Symbol, Tensor

T = TypeVar("T")
N = TypeVar("N", bound=Node)


def postorder(roots: Iterable[T], successors: Callable[[T], Sequence[T]]) -> list[T]:
    """Everything reachable from `roots`, once each, after its successors."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(successors(root)))]
        while stack:
            for child in stack[-1][1]:
                if child not in seen:
                    seen.add(child)
                    if further := successors(child):
                        stack.append((child, iter(further)))
                        break
                    order.append(child)
            else:
                order.append(stack.pop()[0])
    return order


def nodes(*roots: Node) -> list[Node]:
    """Every node under `roots`, through loads into their tensors."""
    return postorder(roots, attrgetter("children"))


def subexpressions(*roots: Expr) -> list[Expr]:
    """Every expression under `roots`, stopping at tensors."""
    return postorder(roots, attrgetter("operands"))


def loads(*roots: Expr) -> list[Load]:
    return [node for node in subexpressions(*roots) if isinstance(node, Load)]


def symbols(root: Extent) -> set[Symbol]:
    return set() if isinstance(root, int) else {node for node in subexpressions(root) if isinstance(node, Symbol)}


def tensors(*roots: Node) -> list[Tensor]:
    """Producers before their consumers."""
    return [node for node in nodes(*roots) if isinstance(node, Tensor)]


def with_children(node: Node, children: Sequence[Any]) -> Node:
    """`node` over other children, folded again."""
    if OBSERVERS and (ledger := provenance.current()) and ledger.subject is not node:
        with ledger.standing_for(node):
            return with_children(node, children)
    match node:
        case Affine():
            return affine.combine(zip(children, (factor for _, factor in node.terms), strict=True), node.offset)
        case Apply("cast"):
            return build.cast(children[0], node.dtype)
        case Apply("bitcast"):
            return build.bitcast(children[0], node.dtype)
        case Apply():
            return build.apply(node.op, *children)
        case Load():
            return build.load(children[0], children[1:], node.guarded)
        case Stage():
            return type(node)(node.axes, node.over, node.combiner, children[0], node.precision)
    return node.rebuilt(children)


def with_operands(expr: Expr, operands: Sequence[Expr]) -> Expr:
    rebuilt = with_children(expr, (expr.tensor, *operands) if isinstance(expr, Load) else operands)
    assert isinstance(rebuilt, Expr)
    return rebuilt


def rewrite(
    roots: Sequence[N],
    rule: Callable[[Any, Any], Node | None],
    instead: Mapping[Node, Node] = {},
    order: Sequence[Node] = (),
) -> tuple[N, ...]:
    """Rebuilds everything under `roots`, tensors too, from the leaves up.

    `rule(node, original)` sees each node over its new children, and may return a replacement. A node in `instead`
    is replaced first, and what replaces it is rewritten too. `order` is `nodes(*roots)`, if that is at hand.
    """
    done: dict[Node, Any] = {}
    start: Sequence[Node] = roots
    rule = provenance.inheriting(rule)
    for key in postorder(start, lambda node: instead.get(node, node).children) if instead else order or nodes(*roots):
        original = instead.get(key, key)
        children = tuple([done[child] for child in original.children])
        node = original if children == original.children else with_children(original, children)
        done[key] = rule(node, original) or node
    return tuple(done[root] for root in roots)


def transform(root: Expr, rule: Callable[[Expr, Expr], Expr | None]) -> Expr:
    """Like `rewrite`, within one expression."""
    done: dict[Expr, Expr] = {}
    rule = provenance.inheriting(rule) if OBSERVERS else rule
    for original in subexpressions(root):
        operands = tuple([done[operand] for operand in original.operands])
        node = original if operands == original.operands else with_operands(original, operands)
        done[original] = rule(node, original) or node
    return done[root]


def substitute(root: Expr, values: Mapping[Axis, Expr]) -> Expr:
    """Replaces axes by expressions, all at once."""
    keys = values.keys()
    done: dict[Expr, Expr] = dict(values.items())
    for node in postorder([root], lambda node: () if keys.isdisjoint(node.axes) else node.operands):
        if node not in done:
            touched = not keys.isdisjoint(node.axes)
            done[node] = with_operands(node, [done[operand] for operand in node.operands]) if touched else node
    return done[root]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replaces whole subexpressions, all at once."""
    return transform(root, lambda _, original: replacements.get(original))


def guard_loads(body: Expr) -> Expr:
    """`body`, safe to evaluate at points that it was not written for."""
    return transform(
        body, lambda node, _: build.load(node.tensor, node.subscripts, True) if isinstance(node, Load) else None
    )


def zero_outside(condition: Expr, body: Expr) -> Expr:
    body = guard_loads(body)
    if isinstance(body, Load) and build.inside(body.subscripts, body.tensor.shape) is condition:
        return body
    return build.selected(condition, body, build.const(0, body.dtype))
