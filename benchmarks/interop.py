"""What an op costs inside PyTorch and Numba: small calls, shared cores, and a backward pass that autograd starts.

Run it on an idle machine. It exits with 1 if a figure misses its limit. Contenders take turns in one process, and a
ratio is the median over rounds, so a machine whose speed drifts cancels out.
"""

import os
import statistics
import sys
import time

# glibc returns large blocks to the system, which would charge every contender page faults on every call.
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
if __name__ == "__main__" and not WARM_HEAP.items() <= os.environ.items():
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WARM_HEAP)

import numba  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from workloads import suite  # noqa: E402

import einkern as ek  # noqa: E402

ROUNDS, BURST_SECONDS = 15, 0.04


def report(name, figure, unit, most=None, least=None):
    within = (most is None or figure <= most) and (least is None or figure >= least)
    limit = f"at most {most}" if most else f"at least {least}" if least else ""
    print(f"{name:76} {figure:8.2f} {unit}" + (f"  ({limit}{'' if within else ': MISSED'})" if limit else ""))
    return within


def burst(call, repeats):
    time.sleep(0.02)  # the previous contender's threads stop spinning
    times, deadline = [], time.perf_counter() + BURST_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def race(*calls, repeats=1):
    """The seconds of each call, in each round."""
    for call in calls:
        call()
    return np.array([[burst(call, repeats) for call in calls] for _ in range(ROUNDS)]).T


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(context, a, b):
        return torch.empty_like(a)

    @staticmethod
    def backward(context, cotangent):
        return cotangent, cotangent


def small_calls():
    add, multiply = ek.op(lambda a, b: a + b), ek.op(lambda a, b: a * b)
    a, b = torch.ones(8), torch.ones(8)
    ours, into, theirs = race(lambda: add(a, a), lambda: add(a, a, out=b), lambda: torch.add(a, a), repeats=100)
    report("add(a, a) on tensors of 8 elements", np.median(ours) * 1e6, "us")
    report("  with out=", np.median(into) * 1e6, "us")
    yield report("  against torch.add", np.median(ours / theirs), "x", most=4)

    inputs = torch.ones(8, requires_grad=True), torch.ones(8, requires_grad=True)
    ours, theirs = race(
        *(lambda f=f: torch.autograd.grad(f(*inputs), inputs, a) for f in (multiply, Empty.apply)), repeats=20
    )
    report("multiply(a, b), forward and backward", np.median(ours) * 1e6, "us")
    yield report("  against an empty autograd.Function", np.median(ours / theirs), "x", most=1.5)

    @numba.njit
    def repeat(x, y):
        for _ in range(1000):
            add(x, x, out=y)

    x, y = np.ones((2, 8), "float32")
    report("add(x, x, out=y) inside numba.njit", np.median(race(lambda: repeat(x, y))) * 1e3, "us")


def alternating(rows, width, depth=4):
    """The parts are timed on their own, each as often as the model runs it."""
    op, weight = ek.op(lambda x, w: ek.nn.layer_norm(ek.tanh(x @ w), x.shape[1:])), torch.randn(width, width)
    linear, x = torch.nn.Linear(width, width).requires_grad_(False), torch.randn(rows, width)
    assert any(kernel.parallel for kernel in op.compile(x, weight).kernels)

    def gate(x):
        return op(x, weight)

    def chain(*layers):
        y = x
        for layer in layers * depth:
            y = layer(y)

    whole, theirs, ours = race(lambda: chain(linear, gate), lambda: chain(linear), lambda: chain(gate))
    name = (
        f"Linear and an op in turn, {np.median(theirs) * 1e3:.2f} + {np.median(ours) * 1e3:.2f} ms, against their sum"
    )
    return report(name, np.median(whole / (theirs + ours)), "x", most=1.1)


def through_backward(work):
    """Its speed as a share of that of one op which returns the result and the gradients."""
    layer, arrays = ek.op(work.ours), work.inputs()
    seed = np.random.default_rng(1).standard_normal(layer(*arrays).shape, dtype="float32")
    tensors, cotangent = [torch.from_numpy(array).requires_grad_() for array in arrays], torch.from_numpy(seed)

    @ek.op
    def fused(seed, *inputs):
        out, pullback = ek.vjp(work.ours, *inputs)
        return out, *pullback(seed)

    def split():
        for tensor in tensors:
            tensor.grad = None
        layer(*tensors).backward(cotangent)

    one, two = race(lambda: fused(seed, *arrays), split)
    for tensor, wanted in zip(tensors, fused(seed, *arrays)[1:], strict=True):
        assert np.linalg.norm(tensor.grad.numpy() - wanted) <= 1e-4 * np.linalg.norm(wanted)
    name = f"{work.name} through .backward(), {np.median(two) * 1e3:.2f} ms, speed against one op"
    return report(name, np.median(one / two), "x", least=0.7)


def main():
    print(f"{ek.get_num_threads()} threads, and {torch.get_num_threads()} of PyTorch's")
    passed = [*small_calls(), alternating(512, 128), alternating(2048, 256)]
    passed += [through_backward(work) for work in suite() if work.group == "custom"]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
