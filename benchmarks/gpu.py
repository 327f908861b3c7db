"""Times the workloads on a GPU, beside PyTorch eager and `torch.compile`, and checks them against PyTorch in float64.

It needs a CUDA build of PyTorch. Each figure is the median over batches of calls, so it includes the cost of launching.
"""

import argparse
import statistics
import sys
import time

import torch
from workloads import suite

import einkern as ek

BATCHES, CALLS = 7, 20
TOLERANCE = 1e-3  # as a share of the largest element


def milliseconds(step, device):
    samples = []
    for _ in range(BATCHES + 1):
        start = time.perf_counter()
        for _ in range(CALLS):
            step()
        torch.get_device_module(device).synchronize()
        samples.append((time.perf_counter() - start) / CALLS * 1e3)
    return statistics.median(samples[1:])


def step_of(function, workload, device, dtype=torch.float32):
    """A call that gives the output, and the gradients if the workload has them."""
    inputs = [torch.tensor(x, dtype=dtype, device=device, requires_grad=workload.backward) for x in workload.inputs()]
    if not workload.backward:
        return lambda: [function(*inputs)]
    shape = function(*inputs).shape
    cotangent = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return lambda: [out := function(*inputs), *torch.autograd.grad(out, inputs, cotangent)]


def error_of(step, reference):
    pairs = zip(step(), reference(), strict=True)
    return max(float(((found - wanted).abs().max() / wanted.abs().max()).detach()) for found, wanted in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or groups; all by default")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try the script")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    options = parser.parse_args()
    device = torch.device(options.device)
    if not torch.get_device_module(device).is_available():
        parser.error("PyTorch sees no GPU; this needs one, and a CUDA build of PyTorch")
    chosen = [w for w in suite(options.small) if not options.names or {w.name, w.group} & set(options.names)]
    if not chosen:
        parser.error(f"no workload or group is called {' or '.join(options.names)}")
    torch.backends.cudnn.allow_tf32 = False  # einkern keeps all of float32's bits, so its peers must too
    torch.backends.cudnn.benchmark = True

    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, PyTorch {torch.__version__}")
    print(f"{'ms a call':24} {'einkern':>9} {'eager':>9} {'compile':>9} {'error':>8}")
    wrong = []
    for workload in chosen:
        torch.compiler.reset()
        functions = [ek.op(workload.ours), workload.theirs]
        functions += [] if options.no_compile else [torch.compile(workload.theirs)]
        steps = [step_of(function, workload, device) for function in functions]
        error = error_of(steps[0], step_of(workload.theirs, workload, device, torch.float64))
        times = " ".join(f"{milliseconds(step, device):9.4f}" for step in steps)
        print(f"{workload.name:24} {times:29} {error:8.0e}", flush=True)
        wrong += [] if error < TOLERANCE else [workload.name]
    return f"these differ from PyTorch: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
