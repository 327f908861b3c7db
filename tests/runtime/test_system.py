"""Other machines' answers about cores and caches, from made-up files and calls."""

import os
import subprocess
import sys

import pytest

import einkern as ek
from einkern.runtime import system, threads


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(files)` has 64 cores and these files, and no count of threads has been chosen on it."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(system, "_ROOT", tmp_path)
    monkeypatch.setattr(system, "_quota", system._quota.__wrapped__)
    for name in ("_chosen", "_pooled"):
        monkeypatch.setattr(threads, name, None)
    for name in ("EINKERN_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            path = tmp_path / name.replace("~", "sys/fs/cgroup")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return write


def version_1(quota):
    return {"~/cpu,cpuacct/cpu.cfs_quota_us": quota, "~/cpu,cpuacct/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"~/cpu.max": "250000 100000"}, 3),
        ("0::/", {"~/cpu.max": "max 100000"}, 64),
        ("0::/", {"~/cpu.max": "9900000 100000"}, 64),
        ("0::/pod/job", {"~/pod/cpu.max": "50000 100000", "~/pod/job/cpu.max": "400000 100000"}, 1),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/1f", version_1(400_000), 4),
        ("4:cpu,cpuacct:/", version_1(-1), 64),
    ],
)
def test_the_default_count_of_threads_keeps_to_a_quota(machine, groups, files, cores):
    machine({"proc/self/cgroup": groups, **files})
    assert ek.get_num_threads() == cores


@pytest.mark.parametrize(("text", "count"), [("1", 1), (" 4,2", 4), ("999", 64), ("0", 64), ("", 64), ("many", 64)])
def test_and_to_openmps_share(machine, monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert ek.get_num_threads() == count
    monkeypatch.setenv("EINKERN_NUM_THREADS", "7")
    assert ek.get_num_threads() == 7


INTEL = {"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 256 << 10, "hw.l3cachesize": 8 << 20}
APPLE = {"hw.l1dcachesize": 64 << 10, "hw.l2cachesize": 4 << 20, "hw.perflevel0.cpusperl2": 4}
APPLE |= {"hw.perflevel0.l1dcachesize": 128 << 10, "hw.perflevel0.l2cachesize": 12 << 20}


@pytest.mark.parametrize(("values", "kibibytes"), [(INTEL, [32, 256, 8192]), (APPLE, [128, 3072, 12288])])
def test_the_caches_of_a_mac(monkeypatch, values, kibibytes):
    class Libc:
        def sysctlbyname(self, name, value, *_):
            value._obj.value = values.get(name.decode(), 99)
            return 0 if name.decode() in values else -1

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system.ctypes, "CDLL", lambda _: Libc())
    assert [system.data_cache_sizes()[level] >> 10 for level in (1, 2, 3)] == kibibytes


def test_windows_is_refused_in_one_line():
    code = "import os, sys; del os.register_at_fork; sys.platform = 'win32'; import einkern"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert errors.splitlines()[-1] == "ImportError: einkern runs on Linux and macOS; on Windows, use it in WSL 2"
