"""Chooses a kind of kernel for each nest. A row kernel joins an earlier one if no other kernel is in the way."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.row_fusion import RowKernel, can_fuse_rows
from einkern.compiler.nests import Nest, ScanLoop, tensors_of
from einkern.ir.nodes import Scan, While

_NEIGHBOURS = 8  # how many of the kernels before it a nest considers


Group: TypeAlias = RowKernel | Nest  # what one kernel computes
Item: TypeAlias = Group | ScanLoop[Group]


def members_of(group: Group) -> tuple[Nest, ...]:
    return group.members if isinstance(group, RowKernel) else (group,)


def fuse(nests: list[Nest | ScanLoop[Nest]], memory: Memory) -> list[Item]:
    items: list[Item] = []
    for nest in nests:
        if isinstance(nest, ScanLoop):
            items.append(_loop(nest.scan, fuse(nest.body, memory)))
        elif not can_fuse_rows(nest, memory):
            items.append(nest)
        elif not _join(items, nest, memory):
            items.append(RowKernel((nest,)))
    return items


def _loop(scan: Scan, body: list[Item]) -> Item:
    """In a lone row kernel each thread reads only the states that it wrote, so it can take all the steps by itself."""
    match body:
        case [RowKernel(scan=None) as kernel] if not isinstance(scan, While):
            return replace(kernel, scan=scan)
    return ScanLoop(scan, body)


def _join(items: list[Item], nest: Nest, memory: Memory) -> bool:
    """Prefers the earliest kernel that it may join, which is the one that makes what it reads."""
    candidates = []
    for position in reversed(range(max(len(items) - _NEIGHBOURS, 0), len(items))):
        item = items[position]
        if isinstance(item, ScanLoop):
            break
        if isinstance(item, RowKernel) and not item.scan:
            candidates.append((position, item))
        members = members_of(item)
        if nest.tensor in tensors_of(members) or any(member.tensor in tensors_of([nest]) for member in members):
            break
    for position, kernel in reversed(candidates):
        if joined := kernel.join(nest, memory):
            items[position] = joined
            return True
    return False
