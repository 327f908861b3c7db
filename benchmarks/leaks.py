"""Checks that a million calls, and 2,000 ops compiled and dropped, leave memory flat. Exits 1 if they do not.

python benchmarks/leaks.py [--calls N] [--ops N]
"""

import argparse
import contextlib
import gc
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import einkern as ek

ALLOWED_BYTES = 4 << 20  # the allocators' own drift; a million leaks of one Python object would be 16 MiB or more
X = np.ones((4, 8), np.float32)


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def mappings() -> int:
    """The kernel allows a process about 65,000, so code that is never unmapped ends in a failure."""
    return len(Path("/proc/self/maps").read_text().splitlines())


def is_flat(name: str, action: Callable[[int], object], count: int) -> bool:
    """A tenth more are run first, to fill the caches."""
    for number in range(count, count + count // 10 + 1):
        action(number)
    before, mapped = resident_bytes(), mappings()
    for number in range(count):
        action(number)
    growth = resident_bytes() - before
    verdict = "flat" if growth <= ALLOWED_BYTES else "LEAKS"
    print(f"{name:32}{count:>10,}{growth / 1024:>+10,.0f} KiB{mappings() - mapped:>+7} mappings  {verdict}", flush=True)
    return growth <= ALLOWED_BYTES


def kinds_of_call() -> dict[str, Callable[[int], object]]:
    scale, gather = ek.op(lambda x, k: x * k), ek.op(lambda x, k: x[k])
    nested = ek.op(lambda tree, *, axis: {"sums": [tree["x"].sum(axis)], "product": tree["x"] @ tree["x"].T + 1})
    out, swapped = np.empty_like(X), X.astype(">f4")

    def failing(number: int) -> None:
        with contextlib.suppress(ek.BoundsError):
            gather(X, 4 + number)

    return {
        "plain calls": lambda number: scale(X, number / 2),
        "calls with out=": lambda number: scale(X, number / 2, out=out),
        "nested calls with constants": lambda _: nested({"x": X}, axis=1),
        "calls that copy an argument": lambda _: scale(swapped, 2.0),
        "calls that raise": failing,
    }


def compile_and_drop(number: int) -> None:
    weights = np.full((8, 8), number, np.float32)
    ek.op(lambda x: x @ weights + (number + 0.5))(X)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--ops", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EINKERN_CACHE_DIR"] = cache
        verdicts = [is_flat(name, call, options.calls) for name, call in kinds_of_call().items()]
        verdicts.append(is_flat("ops compiled and dropped", compile_and_drop, options.ops))
        verdicts.append(is_flat("ops loaded from disk and dropped", compile_and_drop, options.ops))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
