"""Chooses a kind of kernel for each nest. A nest joins an earlier kernel if no other is in the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from einkern.compiler.gpu.chains import ChainKernel, is_chained
from einkern.compiler.gpu.loops import LoopKernel
from einkern.compiler.gpu.memory import Memory
from einkern.compiler.gpu.row_fusion import RowKernel, can_fuse_rows
from einkern.compiler.nests import Nest, ScanLoop, leaves_of, tensors_of
from einkern.ir.nodes import Sweep, While

_NEIGHBOURS, _CHAIN_NEIGHBOURS = 8, 48  # how many of the kernels before it a nest considers


Group: TypeAlias = RowKernel | ChainKernel | LoopKernel | Nest  # what one kernel computes
Item: TypeAlias = Group | ScanLoop[Group]


def members_of(group: Group) -> tuple[Nest, ...]:
    return (group,) if isinstance(group, Nest) else group.members


def fuse(nests: list[Nest | ScanLoop[Nest]], memory: Memory) -> list[Item]:
    items: list[Item] = []
    for nest in nests:
        if isinstance(nest, ScanLoop):
            items.append(_loop(nest, fuse(nest.body, memory)))
        elif is_chained(nest):
            _add_to_chain(items, nest)
        elif not can_fuse_rows(nest, memory):
            items.append(nest)
        elif not _join(items, nest, memory):
            items.append(RowKernel((nest,)))
    return items


def _loop(loop: ScanLoop[Nest], body: list[Item]) -> Item:
    """In a lone row kernel each thread reads only the states that it wrote, so it can take all the steps by itself."""
    if loop.has(Sweep):
        return ScanLoop(loop.scan, body)
    match body:
        case [RowKernel(scan=None) as kernel] if not isinstance(loop.scan, While):
            return replace(kernel, scan=loop.scan)
    return LoopKernel.of(loop, len(leaves_of(body))) or ScanLoop(loop.scan, body)


def _join(items: list[Item], nest: Nest, memory: Memory) -> bool:
    """Prefers the earliest kernel that it may join, which is the one that makes what it reads."""
    candidates = []
    for position in reversed(range(max(len(items) - _NEIGHBOURS, 0), len(items))):
        item = items[position]
        if isinstance(item, ScanLoop):
            break
        if isinstance(item, RowKernel) and not item.scan:
            candidates.append((position, item))
        if not _are_apart([nest], [item]):
            break
    for position, kernel in reversed(candidates):
        if joined := kernel.join(nest, memory):
            items[position] = joined
            return True
    return False


def _add_to_chain(items: list[Item], nest: Nest) -> None:
    """A chain is dear enough to make its kernel wait, and what needs that kernel wait with it."""
    for position in reversed(range(max(len(items) - _CHAIN_NEIGHBOURS, 0), len(items))):
        kernel = items[position]
        if isinstance(kernel, ChainKernel) and (joined := kernel.join(nest)):
            before: list[Item] = []
            after: list[Item] = []
            for item in items[position + 1 :]:
                (before if _are_apart([item], [kernel, *after]) else after).append(item)
            if _are_apart([nest], [kernel, *after]):
                items[position:] = [*before, joined, *after]
                return
    items.append(ChainKernel((nest,)))


def _are_apart(some: Sequence[Item], others: Sequence[Item]) -> bool:
    """Whether neither writes what the other touches."""
    one, other = ([nest for group in leaves_of(items) for nest in members_of(group)] for items in (some, others))
    return all({nest.tensor for nest in a}.isdisjoint(tensors_of(b)) for a, b in ((one, other), (other, one)))
