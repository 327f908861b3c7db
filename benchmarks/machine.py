"""What this machine can do at best, measured with none of einkern's code. Running it prints the figures."""

import ctypes
import functools
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numba
import numpy as np
from timing import burst, restart_with_warm_heap, seconds_of, wait_until_idle

CORES = len(os.sched_getaffinity(0))
FOOTPRINTS_MIB = 1, 16, 64, 512
_STEPS = 5_000_000
_BLOCK = 2048  # elements; small enough that a stream's reads and writes overlap


def _fma_source(lanes: int, chains: int) -> str:
    """A loop of independent chains of multiply-adds, enough to hide their latency, all in registers."""
    vector = f"<{lanes} x float>"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(n)) for n in range(chains))

    return f"""
        declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})
        define void @chains(i64 %steps) "min-legal-vector-width"="{32 * lanes}" {{
        entry:
          %slot = alloca {vector}
          store volatile {vector} zeroinitializer, ptr %slot
          %x = load volatile {vector}, ptr %slot
          {each(f"%start# = load volatile {vector}, ptr %slot")}
          br label %loop
        loop:
          %step = phi i64 [0, %entry], [%next, %loop]
          {each(f"%old# = phi {vector} [%start#, %entry], [%new#, %loop]")}
          {each(f"%new# = call {vector} @llvm.fmuladd.v{lanes}f32({vector} %x, {vector} %x, {vector} %old#)")}
          %next = add i64 %step, 1
          %more = icmp ult i64 %next, %steps
          br i1 %more, label %loop, label %done
        done:
          {each(f"store volatile {vector} %new#, ptr %slot")}
          ret void
        }}"""


def _best_of(count: int, call: Callable[[], object]) -> float:
    wait_until_idle()
    return min(seconds_of(call) for _ in range(count))


@functools.cache
def fma_peak() -> float:
    """Float32 operations a second on all the cores, counting two for a multiply-add."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    chains = 12 if features.get("sse2") and lanes < 16 else 24
    target = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features.flatten())
    with (
        llvm.create_mcjit_compiler(llvm.parse_assembly(_fma_source(lanes, chains)), target) as engine,
        ThreadPoolExecutor(CORES) as threads,
    ):
        engine.finalize_object()
        loop = ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("chains"))
        seconds = _best_of(30, lambda: list(threads.map(loop, [_STEPS] * CORES)))
    return 2 * lanes * chains * _STEPS * CORES / seconds


@numba.njit
def _dependent_pairs(steps: int, a: int, b: int) -> int:
    for _ in range(steps):
        a += b
        b ^= a
    return b


@functools.cache
def clock_rate() -> float:
    """Cycles a second, from a chain of instructions that take one cycle each."""
    return 2 * _STEPS / _best_of(30, lambda: _dependent_pairs(_STEPS, 1, 2))


def _stream(source: np.ndarray, destination: np.ndarray) -> None:
    """Reads each row of one and fills that row of the other."""
    for row in numba.prange(len(source)):
        total = np.float32(0)
        for i in range(source.shape[1]):
            total += source[row, i]
        for i in range(destination.shape[1]):
            destination[row, i] = total


_STREAMS = [numba.njit(_stream, fastmath=True, parallel=parallel) for parallel in (False, True)]


def streaming_seconds(bytes_read: int, bytes_written: int) -> float:
    """The time only to read and write this much, from whichever cache or memory that size lands in."""
    rows = max((bytes_read + bytes_written) // (4 * _BLOCK), 1)

    def aligned(size: int) -> np.ndarray:
        columns = max(round(size / rows / 256), 1) * 64  # whole unrolled steps, with no scalar remainder
        memory = np.ones(rows * columns + 16, np.float32)
        return memory[-memory.ctypes.data % 64 // 4 :][: rows * columns].reshape(rows, columns)

    source, destination = aligned(bytes_read), aligned(bytes_written)
    calls = [functools.partial(stream, source, destination) for stream in _STREAMS]
    for call in calls:
        call()
    seconds = min(burst(call) for call in (calls[0], calls[1], calls[1]))
    return seconds * (bytes_read + bytes_written) / (source.nbytes + destination.nbytes)


def floor(flops: int, bytes_read: int, bytes_written: int) -> tuple[float, str]:
    """The least seconds that this work could take, and the limit that says so."""
    return max((flops / fma_peak(), "FMA"), (streaming_seconds(bytes_read, bytes_written), "memory"))


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{CORES} cores of {model[1] if model else platform.machine()} (`{llvm.get_host_cpu_name()}` to LLVM)"


def limits() -> str:
    rates = [(mib << 20) / streaming_seconds(mib << 19, mib << 19) / 1e9 for mib in FOOTPRINTS_MIB]
    bandwidths = ", ".join(f"{rate:.0f} GB/s over {mib} MiB" for rate, mib in zip(rates, FOOTPRINTS_MIB, strict=True))
    return (
        f"The clock runs at {clock_rate() / 1e9:.1f} GHz, and the FMA peak is {fma_peak() / 1e9:.0f} GFLOP/s in "
        f"float32. Bandwidth, half reads and half writes, is {bandwidths}."
    )


if __name__ == "__main__":
    restart_with_warm_heap()
    print(f"{hardware()}. {limits()}")
