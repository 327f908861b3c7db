"""A digest of a program's structure that is the same in every process."""

import hashlib
from typing import Any

from einkern.ir import traverse
from einkern.ir.nodes import Axis, Node, Program, in_order


def fingerprint(program: Program) -> bytes:
    """Equal for two programs only if they differ in nothing but the identity of their nodes."""
    top = (program.inputs, program.outputs, program.results, program.symbols)
    order = traverse.postorder(_nodes_in(top), lambda node: _nodes_in(_fields(node)))
    numbers = {node: number for number, node in enumerate(order)}

    def spell(field: Any) -> str:
        if isinstance(field, Node):
            return f"#{numbers[field]}"
        return f"({','.join(map(spell, field))})" if isinstance(field, tuple) else repr(field)

    lines = [type(node).__name__ + spell(_fields(node)) for node in order]
    lines.append(spell(top))
    lines.append(spell(in_order(node for node in order if isinstance(node, Axis))))  # passes break ties by this order
    return hashlib.sha256("\n".join(lines).encode()).digest()


def _fields(node: Any) -> tuple[Any, ...]:
    if isinstance(node, Axis):
        return node.name, node.extent
    return tuple([getattr(node, name) for name in node.__match_args__])


def _nodes_in(fields: tuple[Any, ...]) -> list[Node]:
    found = []
    for field in fields:
        if isinstance(field, Node):
            found.append(field)
        elif isinstance(field, tuple):
            found += _nodes_in(field)
    return found
