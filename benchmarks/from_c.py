"""Exported ops, called from C: ResNet-18 against the JIT, its start and its memory, and a perceptron on one row.

Run it on an idle machine that has a C compiler. It exits with 1 if a figure misses its limit.
"""

import contextlib
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from deploy import EXAMPLES
from overhead import report
from timing import PAUSE_SECONDS, burst, median_ratio, wait_until_idle

from einkern import aot

ROUNDS, STARTS = 41, 15

MODULE = """
import einkern as ek
from resnet18 import load_weights, resnet18
weights = load_weights()
network = resnet18(weights)
def layers(x, first, second, third):
    return ek.tanh(ek.tanh(x @ first) @ second) @ third
perceptron, any_rows = ek.op(layers), ek.op(layers, dynamic={"x": (0,)})
"""
MANIFEST = """
[[op]]
name = "served:network"
args = ["float32[1,3,224,224]"]
[[op]]
name = "served:perceptron"
args = ["float32[1,16]", "float32[16,32]", "float32[32,32]", "float32[32,4]"]
[[op]]
name = "served:any_rows"
args = ["float32[N,16]", "float32[16,32]", "float32[32,32]", "float32[32,4]"]
"""


@contextlib.contextmanager
def started():
    """Gives the seconds from before the process to its first result, and a function that asks it for a figure."""
    wait_until_idle()
    began = time.monotonic()
    with subprocess.Popen(["./caller"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(letter):
            wait_until_idle()
            print(letter, file=process.stdin, flush=True)
            figure = float(process.stdout.readline())
            time.sleep(PAUSE_SECONDS)  # its workers fall asleep too
            return figure

        yield float(process.stdout.readline()) - began, ask


def main():
    sys.path += [str(EXAMPLES), "."]
    Path("served.py").write_text(MODULE)
    Path("served.toml").write_text(MANIFEST)
    served, image = importlib.import_module("served"), importlib.import_module("resnet18").load_image()
    shapes = (1, 16), (16, 32), (32, 32), (32, 4)
    small = [np.random.default_rng(0).normal(0, 0.3, shape).astype("float32") for shape in shapes]
    Path("inputs").write_bytes(b"".join(array.tobytes() for array in (image, *small)))

    began = time.perf_counter()
    aot.export("served.toml", "served", sys.argv[1:])
    report("export", time.perf_counter() - began, "s")
    report("the object file", Path("served.o").stat().st_size / 2**20, "MiB")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        ["cc", "-O3", "-march=native", "-I.", "-o", "caller", source, "served.o", "-lm", "-pthread"], check=True
    )

    logits = served.network(image)
    with started() as (_, ask):
        pairs = [(ask("r"), burst(lambda: served.network(image))) for _ in range(ROUNDS)]
        in_c, in_python = map(list, zip(*pairs, strict=True))
        rows = {letter: [] for letter in "pdh"}
        for letter in "pdh" * STARTS:
            rows[letter].append(ask(letter))
        peak, workspace = ask("m"), ask("w")
    np.testing.assert_allclose(np.fromfile("outputs", "float32"), logits[0], rtol=0, atol=1e-4)
    starts = []
    for _ in range(STARTS):
        with started() as (first, ask):
            starts.append((first, ask("r")))
    firsts, steadies = map(list, zip(*starts, strict=True))
    needed = sum(array.nbytes for array in served.weights.values()) + workspace

    report("ResNet-18 from C", statistics.median(in_c) * 1e3, "ms")
    within = report("  over the JIT's time", median_ratio(in_c, in_python), "x", limit=1.05)
    report("from starting the process to its first result", statistics.median(firsts) * 1e3, "ms")
    within &= report("  in steady calls", median_ratio(firsts, steadies), "x", limit=3)
    report("peak resident memory", peak / 2**20, "MiB")
    within &= report("  over the weights and the workspace", peak / needed, "x", limit=1.5)
    for letter, title in (("p", "a 16-32-32-4 perceptron on one row"), ("d", "the same, exported for any rows")):
        within &= report(title, statistics.median(rows[letter]) * 1e6, "us", limit=1)
        report("  over plain loops and tanhf in C", median_ratio(rows[letter], rows["h"]), "x")
    return within


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.exit(not main())
