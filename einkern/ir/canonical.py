"""Structural hashing. Axes, symbols and tensors are numbered as they appear, so names and addresses do not count.

    t3[i, j] = sum(k) a[i, k] * b[k, j]        both hash as        #0[#1, #2] = sum(#3) #4[#1, #3] * #5[#3, #2]
    t9[m, n] = sum(r) c[m, r] * d[r, n]

The cache key, the merging of common subexpressions, and the reuse of tiles and kernels all rest on this.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from einkern.ir import traverse
from einkern.ir.dtypes import DType
from einkern.ir.nodes import Axis, Node, Program, Symbol, in_order
from einkern.ir.operators import External

_PLAIN = frozenset({int, float, bool, str, type(None), DType, External})


class Canonical(NamedTuple):
    """What is worked out for one piece holds for all with its digest, with their `parameters` for its own."""

    digest: Hashable
    parameters: tuple[Node, ...]


def canonical(piece: Any, describe: Callable[[Node], tuple[Any, ...] | None] = lambda _: None) -> Canonical:
    """`piece` is nodes and numbers, in tuples, mappings and dataclasses.

    A node for which `describe` gives anything but None is a parameter: that description counts, and not its contents.
    """
    names: dict[Node, str] = {}
    descriptions: dict[Node, Any] = {}
    lines: list[Any] = []

    def children(node: Node) -> tuple[Node, ...]:
        if node not in names and node not in descriptions and (description := describe(node)) is not None:
            descriptions[node] = description
        return () if node in names or node in descriptions else node.children

    def spell(parts: Iterable[Any]) -> list[Any]:
        return [part if type(part) in _PLAIN else spell_one(part) for part in parts]

    def spell_one(part: Any) -> Any:
        if type(part) is tuple:
            return spell(part)
        if not isinstance(part, Node):
            return spell(_parts(part))
        if part not in names:
            # Leaves come first, so this hardly recurses.
            for node in traverse.postorder([part], children) if children(part) else [part]:
                if node not in names:
                    lines.append(spell(descriptions[node] if node in descriptions else _fields(node)))
                    names[node] = f"#{len(names)}"
        return names[part]

    lines.append(spell([piece]))
    return Canonical(hashlib.sha256(repr(lines).encode()).digest(), tuple(descriptions))


def joined(parts: Sequence[Canonical], details: Hashable) -> Canonical:
    """Of several pieces together, far quicker than hashing them anew. `details` hold no nodes."""
    numbers: dict[Node, int] = {}
    uses = [(digest, *[numbers.setdefault(node, len(numbers)) for node in nodes]) for digest, nodes in parts]
    return Canonical((*uses, details), tuple(numbers))


def fingerprint(program: Program) -> bytes:
    """The same in every process for programs that compile alike. Passes break ties by the order of the axes."""
    axes = in_order(node for node in traverse.nodes(*program.results) if isinstance(node, Axis))
    return cast(bytes, canonical((program, axes)).digest)


def _fields(node: Any) -> tuple[Any, ...]:
    if isinstance(node, Axis):
        return ("Axis", node.extent)
    fields = node.__match_args__[isinstance(node, Symbol) :]  # all but a symbol's name
    return type(node).__name__, *[getattr(node, name) for name in fields]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, frozenset):
        return in_order(value)
    return [getattr(value, name) for name in value.__match_args__]
