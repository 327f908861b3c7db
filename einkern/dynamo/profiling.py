"""What the back end made of a model, and where the time of one call goes."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from einkern.dynamo.graph import WATCHERS, Graph
from einkern.dynamo.nodes import is_item, name_of, site_of
from einkern.dynamo.segment import Segment
from einkern.errors import TraceError
from einkern.interop.pytorch.memory import as_numpy
from einkern.ir.provenance import Origin
from einkern.jit.arguments import Leaves, admit
from einkern.jit.bench import Timing, measure
from einkern.jit.captions import caption
from einkern.language.sites import error

_MOST_ROWS = 20


class Profile:
    """`compiled` counts the operators that einkern ran, by name, and `fallbacks` says why it left each other one.

    `timings` has one item for each kernel on the CPU, in order, and one for each call that fell back.
    """

    def __init__(self) -> None:
        self.compiled: Counter[str] = Counter()
        self.fallbacks: dict[str, str] = {}
        self.timings: list[Timing] = []
        self._graphs: Counter[str] = Counter()

    def __repr__(self) -> str:
        graphs = " and ".join(f"{count} {kind} graph{'s' * (count != 1)}" for kind, count in self._graphs.items())
        lines = [f"{graphs}: {self.compiled.total():,} operators compiled, {len(self.fallbacks)} left to PyTorch"]
        lines += [f"  {name}: {why}" for name, why in self.fallbacks.items()]
        by_line = defaultdict[str, list[Timing]](list)
        for timing in self.timings:
            by_line[timing.lines[0]].append(timing)
        rows = sorted(by_line.items(), key=lambda row: -sum(timing.seconds for timing in row[1]))
        if rest := [timing for _, timings in rows[_MOST_ROWS:] for timing in timings]:
            rows[_MOST_ROWS:] = [(f"{len(rows) - _MOST_ROWS} more lines", rest)]
        lines += [f"{'ms':>9} {'GFLOP/s':>8} {'kernels':>8}  source"]
        for line, timings in [*rows, ("total", self.timings)]:
            seconds, flops = sum(timing.seconds for timing in timings), sum(timing.flops for timing in timings)
            lines += [f"{seconds * 1e3:9.3f} {flops / max(seconds * 1e9, 1):8.1f} {len(timings):8}  {line}"]
        return "\n".join(lines)


class _Watcher:
    """It hears from this thread alone, and from autograd's, which run the backward graphs of a GPU."""

    def __init__(self) -> None:
        self.profile, self._thread = Profile(), threading.current_thread()

    def entered(self, graph: Graph) -> None:
        if self._minds(graph):
            self.profile._graphs[graph.kind] += 1

    def compiled(self, graph: Graph, segment: Segment, items: Leaves, frozen: Sequence[Any], values: Any) -> None:
        if not self._minds(graph):
            return
        variant = segment.variant(items, frozen, values)
        self.profile.compiled.update(_shown(node) for node in segment.nodes if not is_item(node))
        if not any(isinstance(item, torch.Tensor) and item.is_cuda for item in (*items, *frozen)):
            arrays = tuple([admit(as_numpy(item)) if isinstance(item, torch.Tensor) else item for item in items])
            for timing in measure(variant, arrays, borrows_threads=True)[0]:
                if graph.kind == "backward":
                    timing.is_gradient = True
                    timing.lines = tuple(f"gradient of {line.removeprefix('gradient of ')}" for line in timing.lines)
                self.profile.timings.append(timing)

    def fell_back(self, graph: Graph, node: Node, why: str, seconds: float) -> None:
        if self._minds(graph):
            timing, name = Timing(_shown(node), seconds, 0, 0), _shown(node)
            timing.lines = (f"{name} in PyTorch, at {caption(Origin(site_of(node)), name)}",)
            self.profile.timings.append(timing)
            self.profile.fallbacks[name] = why

    def _minds(self, graph: Graph) -> bool:
        return threading.current_thread() is self._thread or graph.kind == "backward"


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Calls `function` once, and reports on all that `torch.compile(backend="einkern")` ran meanwhile. Print it."""
    WATCHERS.append(watcher := _Watcher())
    try:
        function(*args, **kwargs)
    finally:
        WATCHERS.remove(watcher)
    if not watcher.profile._graphs:
        raise error(TraceError, 'this ran nothing that comes from torch.compile(..., backend="einkern")')
    return watcher.profile


def _shown(node: Node) -> str:
    return name_of(node).replace("::", ".")
