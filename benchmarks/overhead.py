"""What einkern costs besides its kernels: a small call, a warm start, and sharing the cores with another process.

Run it on an idle machine. It exits with 1 if a figure misses its limit.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

import einkern as ek

SECOND_PROCESS = """
import time, numpy as np
start = time.perf_counter()
import einkern as ek
imported = time.perf_counter()
ek.op(lambda a: a * 3 + 1)(np.ones(8, "float32"))
print(imported - start, time.perf_counter() - imported, ek.cache_info().compiles)
"""


def report(name, figure, unit, limit=None):
    within = limit is None or figure <= limit
    verdict = "" if limit is None else f"  (limit {limit}{'' if within else ': MISSED'})"
    print(f"{name:52} {figure:8.2f} {unit}{verdict}")
    return within


def small_calls():
    names = {
        "a": np.ones(8, "float32"),
        "b": np.ones(8, "float32"),
        "add": ek.op(lambda a, b: a + b),
        "scale": ek.op(lambda a, *, gain: a * gain),
        "nested": ek.op(lambda pair: {"sum": pair[0] + pair[1]}),
    }
    calls = ["a + a", "add(a, a)", "add(a, 0.5)", "scale(a, gain=2)", "nested((a, a))", "add(a, a, out=b)"]
    timers = [timeit.Timer(call, globals=names) for call in calls]
    rounds = [[timer.timeit(2000) / 2000 for timer in timers] for _ in range(25)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    for call, seconds in zip(calls, best, strict=True):
        report(f"{call} on 8 elements", seconds * 1e6, "us")
    return report("add(a, a) against NumPy's a + a", best[1] / best[0], "x", limit=4)


def warm_start():
    def launch():
        return [float(word) for word in subprocess.check_output([sys.executable, "-c", SECOND_PROCESS]).split()]

    launch()
    imports, calls, compiles = zip(*(launch() for _ in range(7)), strict=True)
    assert not any(compiles)
    report("import einkern, after NumPy", statistics.median(imports) * 1e3, "ms")
    return report("a second process, from the call to the result", statistics.median(calls) * 1e3, "ms", limit=20)


def mean_seconds(call):
    """The mean, since a stalled worker shows in a few slow calls that a median would hide."""
    call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 1:
        call()
        count += 1
    return elapsed / count


def beside_a_busy_core(size, layers):
    @ek.op
    def chain(x, w):
        for _ in range(layers):
            x = ek.tanh(w @ x.T)
        return x

    x, w = np.random.default_rng(0).standard_normal((2, size, size), dtype="float32")
    kernels = chain.compile(x, w).kernels
    assert any(kernel.parallel for kernel in kernels)
    idle = mean_seconds(lambda: chain(x, w))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            busy = mean_seconds(lambda: chain(x, w))
        finally:
            spinner.kill()
    name = f"{len(kernels)} kernels in {idle * 1e3:.2f} ms, with one core kept busy"
    return report(name, busy / idle, "x", limit=3)


def main():
    print(f"{ek.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EINKERN_CACHE_DIR"] = folder
        passed = [small_calls(), warm_start(), beside_a_busy_core(192, 8), beside_a_busy_core(1024, 1)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
