"""What each kernel and temporary of a plan is for, in the user's lines, and its work at the sizes of a call."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from einkern.compiler.explain import flops
from einkern.compiler.measures import at_most, instructions, volume
from einkern.compiler.nests import Nest
from einkern.ir import formulas, traverse
from einkern.ir.nodes import Axis, Extent, Node, Symbol, Tensor
from einkern.ir.provenance import Origin, Origins, first

Sizes = Mapping[Symbol, int]


class Task(NamedTuple):
    """What one kernel does."""

    nests: Sequence[Nest]
    in_memory: Sequence[Tensor]
    steps: Extent  # of a scan that runs whole within it
    origins: list[Origin]  # the one with most work first

    def flops(self, sizes: Sizes) -> int:
        def points(axes: Iterable[Axis]) -> int:
            return math.prod(_at(axis.extent, sizes) for axis in axes)

        return _at(self.steps, sizes) * sum(flops(nest, points) for nest in self.nests)

    def traffic(self, sizes: Sizes) -> int:
        return sum(tensor.dtype.size * math.prod(_at(n, sizes) for n in tensor.shape) for tensor in self.in_memory)


class Temporary(NamedTuple):
    name: str
    tensor: Tensor
    elements: Extent  # with padding
    origin: Origin
    last_reader: int  # its position among the tasks

    def shape(self, sizes: Sizes) -> list[int]:
        return [_at(at_most(extent), sizes) for extent in self.tensor.shape]

    def size(self, sizes: Sizes) -> int:
        return _at(self.elements, sizes) * self.tensor.dtype.size


class Account(NamedTuple):
    tasks: list[Task]  # one for each kernel: those that run at load, then those of a call
    temporaries: list[Temporary]


def account_of(lowering: Any, origins: Origins) -> Account:
    """Of a `Lowering` whose buffers have their places."""
    members = [lowering.nests(group) for group in lowering.groups]
    readers: dict[Tensor, list[tuple[int, Nest]]] = defaultdict(list)
    for number, nests in enumerate(members):
        for nest in nests:
            for load in nest.loads:
                readers[load.tensor].append((number, nest))
    purposes: dict[Tensor, list[Origin]] = defaultdict(list)
    for nest in reversed([nest for nests in members for nest in nests]):
        # A mere copy, such as a packed operand, belongs to the line that reads it.
        wanted = [origin for _, reader in readers[nest.tensor][:1] for origin in purposes[reader.tensor]]
        own = _by_work([nest], origins)
        purposes[nest.tensor] += (wanted + own if nest.role == "pack" else own + wanted)[:1]
    tasks, temporaries = [], []
    for group, nests in zip(lowering.groups, members, strict=True):
        scan, lines = getattr(group, "scan", None), _by_work(nests, origins) or purposes[nests[-1].tensor][:1]
        tasks.append(Task(nests, lowering.in_memory(group), scan.length if scan else 1, lines))
    for tensor, buffer in lowering.buffers.items():
        if buffer.space == "workspace" and buffer.place >= 0:
            origin, last = [*purposes[tensor], Origin()][0], max((number for number, _ in readers[tensor]), default=-1)
            temporaries.append(Temporary(buffer.name, tensor, at_most(lowering.elements(tensor)), origin, last))
    return Account(tasks, temporaries)


def _by_work(nests: Sequence[Nest], origins: Origins) -> list[Origin]:
    """Copies count only in a kernel that does nothing else."""
    work: list[tuple[Node, int]] = []
    for nest in nests:
        if nest.reduction or nest.whole or nest.role == "scatter":
            work.append((nest.reduction.total.tensor if nest.reduction else nest.tensor, volume(nest.axes + nest.over)))
        nodes = traverse.subexpressions(*nest.expressions)
        work += [(node, instructions(node) * volume(node.axes)) for node in nodes if instructions(node)]
    totals: Counter[tuple[object, ...]] = Counter()
    samples: dict[tuple[object, ...], Origin] = {}
    for node, amount in work or [(nest.tensor, 1) for nest in nests if nest.role != "pack"]:
        if (origin := first(origins, node)) != Origin():
            key = origin.line, origin.is_gradient, origin.rule
            samples[key] = origin
            totals[key] += amount
    return [samples[key] for key, _ in totals.most_common()]


def _at(extent: Extent, sizes: Sizes) -> int:
    """What data decides, such as the length of a range, counts as typical."""
    if isinstance(extent, int):
        return extent
    symbols = traverse.symbols(extent)
    return formulas.value(extent, {symbol: sizes.get(symbol, symbol.typical) for symbol in symbols})
