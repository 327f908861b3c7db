"""What the back end made of a model, and where the time of one call goes."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from einkern.errors import TraceError
from einkern.jit.bench import Timing
from einkern.language.sites import error

_MOST_ROWS = 20

_open: dict["Profile", int] = {}  # each with its thread


class Profile:
    """What `ek.profile` returns. It prints as a table.

    `graphs` counts the graphs that ran, by kind, and `compiled` their operators that einkern ran, by name. `fallbacks`
    says why it left each other one. `timings` has an item for each kernel on the CPU and each call that fell back.
    """

    def __init__(self) -> None:
        self.graphs: Counter[str] = Counter()
        self.compiled: Counter[str] = Counter()
        self.fallbacks: dict[str, str] = {}
        self.timings: list[Timing] = []

    def __repr__(self) -> str:
        graphs = " and ".join(f"{count} {kind} graph{'s' * (count != 1)}" for kind, count in self.graphs.items())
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


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Calls `function` once, and reports on all that `torch.compile(backend="einkern")` ran meanwhile."""
    _open[found := Profile()] = threading.get_ident()
    try:
        function(*args, **kwargs)
    finally:
        del _open[found]
    if not found.graphs:
        raise error(TraceError, 'this ran nothing that comes from torch.compile(..., backend="einkern")')
    return found


def profiles_of(kind: str) -> list[Profile]:
    """Those that a graph of this kind reports to now. Autograd may run a backward one on a thread of its own."""
    return [each for each, thread in list(_open.items()) if thread == threading.get_ident() or kind == "backward"]
