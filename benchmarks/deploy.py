"""How soon ResNet-18 gives its first result in a new process, from a built folder and without one.

Run it on an idle machine. It exits with 1 if a figure misses its limit.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from overhead import report

from einkern import aot

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
RUNS = 7

MODULE = """
from resnet18 import load_weights, resnet18
network = resnet18(load_weights())
"""
MANIFEST = f"""
paths = ['{EXAMPLES}']
[[op]]
name = "served:network"
args = ["float32[1,3,224,224]"]
"""
PROCESS = f"""
import statistics, sys, timeit, einkern as ek
sys.path.append({str(EXAMPLES)!r})
from resnet18 import load_image
from served import network
image = load_image()
first, *rest = timeit.repeat(lambda: network(image), number=1, repeat=51)
print(first, statistics.median(rest), ek.cache_info().compiles)
"""


def start(folder, **variables):
    """(seconds of the first call, seconds of a steady one, compiles), with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"EINKERN_CACHE_DIR": cache, **variables}
        output = subprocess.check_output([sys.executable, "-c", PROCESS], cwd=folder, env=environment)
    return tuple(map(float, output.split()))


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "served.py").write_text(MODULE)
        (folder / "kernels.toml").write_text(MANIFEST)
        for title in ("build for every level of this architecture", "build again"):
            began = time.perf_counter()
            aot.build(folder / "kernels.toml", folder / "kernels")
            report(title, time.perf_counter() - began, "s")
        report("first call with the JIT", start(folder)[0] * 1e3, "ms")
        runs = [start(folder, EINKERN_PREBUILT="kernels", EINKERN_JIT="0") for _ in range(RUNS)]
    firsts, steadies, compiles = zip(*runs, strict=True)
    report("first call from the built folder", statistics.median(firsts) * 1e3, "ms")
    report("steady call", statistics.median(steadies) * 1e3, "ms")
    ratio = statistics.median(first / steady for first, steady, _ in runs)
    return report("compiles", max(compiles), "", limit=0) & report("first call, in steady calls", ratio, "x", limit=25)


if __name__ == "__main__":
    sys.exit(not main())
