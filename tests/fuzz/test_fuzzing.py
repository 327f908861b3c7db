"""The machinery of random programs does what the counts rest on."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fuzz.draft import volume
from fuzz.machines import CPUS
from fuzz.workers import outcomes
from fuzz.writer import programs, random_program
from hypothesis import HealthCheck, find, settings

import einkern as ek
from einkern.codegen.cpu.assembler import machine_for, parse
from einkern.runtime.targets import host_target


def test_the_driver_counts_what_agrees():
    command = [sys.executable, Path(__file__).parent, "tiny", "--first", "7", "--count", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "tiny: 3 of 3 agree, from seed 7\n")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_crash_or_a_hang_costs_only_its_own_seed():
    def spin():
        while True:
            pass

    faults = {1: lambda: os.kill(os.getpid(), signal.SIGKILL), 3: spin, 4: lambda: 1 // 0, 6: signal.pause}
    found = dict(outcomes(lambda seed: faults.get(seed, int)(), range(8), jobs=2, seconds=0.2))
    assert [seed for seed in range(8) if found[seed] is None] == [0, 2, 5, 7]
    for seed, words in {1: "SIGKILL", 3: "out of CPU time", 4: "ZeroDivisionError", 6: "hangs"}.items():
        assert words in found[seed]


def test_sixteen_lanes_use_only_the_instructions_of_the_host(monkeypatch):
    if host_target().has_avx512:
        monkeypatch.setenv("EINKERN_TARGET", "x86-64-v3")
    CPUS["16-lanes"](monkeypatch)
    source = ek.op(lambda x: ek.exp(x) / x).compile(np.ones(100, np.float32)).source
    assert "<16 x float>" in source and "avx512" not in source
    assert not re.search(r"%zmm|%k\d", machine_for(host_target()).emit_assembly(parse(source)))


def test_tiny_caches_cut_up_a_small_program(monkeypatch):
    def is_parallel():
        kernels = ek.op(lambda x: x @ x).compile(np.ones((24, 24), np.float32)).kernels
        return any(kernel.parallel for kernel in kernels)

    assert not is_parallel()
    CPUS["tiny"](monkeypatch)
    assert is_parallel()


def test_no_input_is_huge():
    shapes = [shape for seed in range(1500) for shape, *_ in random_program(seed).inputs]
    assert 1_000_000 < max(map(volume, shapes)) < 30_000_000


def test_hypothesis_shrinks_a_program():
    options = settings(derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    program = find(programs(), lambda program: "vjp" in program.source, settings=options)
    assert len(program.source.splitlines()) < 12 and all(volume(shape) == 1 for shape, *_ in program.inputs)
