"""What a warm call on a GPU costs the host, in microseconds, beside the same call on NumPy arrays.

With --stand-in the driver's launches take no time, which leaves einkern's own and the allocator's. A CUDA build of
PyTorch adds its tensors; without the stand-in, so does CuPy.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import report

import einkern as ek

BATCHES, CALLS = 1000, 200
TABLE = np.ones((32, 32), "float32")


def perceptron(x, a, b):
    return ek.tanh(ek.tanh(x @ a) @ b) @ ek.asarray(TABLE)


def forms(move: Callable[[np.ndarray], Any]) -> dict[str, Callable[[], object]]:
    add, scale, layers = ek.op(lambda x, y: x + y), ek.op(lambda x, gain: gain * x), ek.op(perceptron)
    x, y, z = (move(np.ones((32, 32), "float32")) for _ in range(3))
    return {
        "`x + y`": lambda: add(x, y),
        "With a Python number": lambda: scale(x, 0.5),
        "With `out=`": lambda: add(x, y, out=z),
        "Three kernels, workspace and a captured array": lambda: layers(x, y, z),
    }


def microseconds(calls: list[Callable[[], object]], wait: Callable[[], object]) -> list[float]:
    """The median of each, over batches that take turns."""

    def batch(call: Callable[[], object]) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) / CALLS * 1e6

    turns = [list(map(batch, calls)) for _ in range(BATCHES + 1)]
    return list(map(statistics.median, zip(*turns[1:], strict=True)))


def use_stand_in(folder: str, has_tensors: bool) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests/cuda"))
    from standin import StandIn

    from einkern.codegen import cuda

    standin = StandIn(folder)
    if has_tensors:
        standin.serve_pytorch()
    os.environ["EINKERN_CACHE_DIR"], cuda.assemble = folder, standin.assemble
    standin.set_idle(True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true")
    options = parser.parse_args()
    has_tensors = any(Path(file).name == "libtorch_cuda.so" for file in importlib.metadata.files("torch") or ())
    with tempfile.TemporaryDirectory() as folder:
        if options.stand_in:
            use_stand_in(folder, has_tensors)
        libraries = {"NumPy, with the work": lambda x: x, "`ek.to_device`": lambda x: ek.to_device(x, "cuda")}
        if has_tensors:
            import torch

            libraries["PyTorch"] = lambda x: torch.from_numpy(x).cuda()
        if not options.stand_in and importlib.util.find_spec("cupy"):
            libraries["CuPy"] = importlib.import_module("cupy").asarray
        token = ek.to_device(np.zeros(1), "cuda")
        columns = [forms(move) for move in libraries.values()]
        calls = [each[name] for name in columns[0] for each in columns]
        figures = map(report.figure, microseconds(calls, lambda: ek.to_device(token, "cpu")))
        rows = [[name, *(next(figures) for _ in columns)] for name in columns[0]]
    print(report.table(["Call, µs", *libraries], rows))


if __name__ == "__main__":
    main()
