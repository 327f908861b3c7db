"""Programs in C and Fortran, linked with one exported object."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from linked import C_WARNINGS, FORTRAN, run
from processes import ROOT

from einkern import aot
from einkern.runtime.targets import host_target, missing_features, target_named

CALLERS = Path(__file__).with_name("callers")
INPUTS = np.random.default_rng(1).normal(0, 0.5, 301 * 256).astype("float32")
LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"] if host_target().is_x86 else ["aarch64"]
BEST = [name for name in LEVELS if not missing_features(target_named(name))][-1]
LINKING = ["net.o", "-Wl,--wrap=malloc,--wrap=pthread_create", "-lm", "-pthread"]

only_x86 = pytest.mark.skipif(not host_target().is_x86, reason="the object is for the host's architecture")


def exported_to(folder, targets):
    shutil.copytree(CALLERS, folder, dirs_exist_ok=True)
    INPUTS.tofile(folder / "inputs")
    aot.export(folder / "net.toml", folder / "net", targets)
    sys.modules.pop("net")
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = exported_to(tmp_path_factory.mktemp("exported"), [])
    run("cc", "-std=c99", *C_WARNINGS, "-o", "caller", "caller.c", *LINKING, cwd=folder)
    return folder


@pytest.fixture
def folder(built, monkeypatch):
    monkeypatch.chdir(built)
    return built


def from_the_jit(target, monkeypatch):
    """What the scenario `values` writes."""
    monkeypatch.setenv("EINKERN_TARGET", target)
    net, results = runpy.run_path(CALLERS / "net.py"), []
    for rows in (0, 1, 37, 301):
        x, w = (torch.tensor(INPUTS[at:][: n * 8].reshape(n, 8), requires_grad=True) for at, n in [(0, rows), (1, 4)])
        y = net["dense"](x, w, 0.7)
        y.backward(torch.tensor(INPUTS[2:][: rows * 4].reshape(rows, 4)))
        results += [y.detach(), x.grad, w.grad, net["network"](INPUTS[: rows * 256].reshape(rows, 256))]
    return b"".join(np.asarray(result).tobytes() for result in results)


def test_c_gets_the_bits_of_the_jit(folder, monkeypatch):
    assert run("./caller", "values", env={}) == from_the_jit(BEST, monkeypatch)


def test_fortran_gets_the_bits_of_the_jit(folder, monkeypatch, needs):
    needs("gfortran")
    run(*FORTRAN, "-fsyntax-only", "net.f90")
    run(*FORTRAN, "-fcheck=all", "-Wno-maybe-uninitialized", "-o", "fortran", "caller.f90", "net.o", "-pthread")
    run("./fortran")
    assert Path("outputs").read_bytes() == from_the_jit(BEST, monkeypatch)


def test_statuses_and_their_messages(folder):
    assert run("./caller", "statuses").decode().splitlines() == [
        "net_pick has no such status",
        "no error",
        "net_pick cannot serve these extents: it needs 0 <= M <= 536870912",
        "there is not enough memory for the workspace of net_pick",
        f"this CPU is too old for net_pick, which was exported for {', '.join(LEVELS)}",
        "the subscript ? is outside axis 0 of a value of shape (5,), of size 5 (at net.py:25)",
        "net_pick has no such status",
    ]


@pytest.mark.parametrize(
    "scenario",
    [
        *("workspaces", "nothing_is_allocated", "one_thread_starts_none", "no_threads_to_be_had"),
        *("rounding", "many_callers", "forks", "signals_stay_with_the_program", "exit_during_a_call"),
    ],
)
def test_it_behaves(folder, scenario):
    assert run("./caller", scenario) == b""


def test_address_sanitizer_finds_nothing(folder):
    run("cc", "-fsanitize=address", "-o", "sanitised", "caller.c", *LINKING)
    scenarios = "nothing_is_allocated", "values", "statuses", "workspaces", "many_callers"
    # This sanitiser's release crashes now and then under the address randomisation of recent kernels.
    assert run("setarch", "-R", "./sanitised", *scenarios, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=1"})


def test_a_plugin_can_be_unloaded(folder):
    run("cc", "-shared", "-Wl,-z,defs,-z,text,--fatal-warnings", "-o", "plugin.so", "net.o", "-pthread")
    run("cc", "-o", "host", "host.c", "-ldl")
    assert run("./host", "./plugin.so") == b""


def test_only_its_functions_are_visible(folder):
    defined = run("nm", "--extern-only", "--defined-only", "--format=just-symbols", "net.o").decode().split()
    assert sorted(defined) == sorted(re.findall(r"^\w[\w ]* \*?(\w+)\(", Path("net.h").read_text(), re.MULTILINE))
    needed = run("nm", "--undefined-only", "--format=just-symbols", "net.o").decode().split()
    others = {name for name in needed if not name.startswith(("pthread_", "sched_", "mem"))}
    assert others <= {"clock_gettime", "free", "getauxval", "madvise", "malloc", "syscall"}


@only_x86
def test_older_cpus_get_their_own_level_or_a_status(folder, monkeypatch, needs):
    needs("qemu-x86_64")
    assert run("qemu-x86_64", "-cpu", "Nehalem", "./caller", "values") == from_the_jit("x86-64-v2", monkeypatch)
    assert from_the_jit("x86-64-v2", monkeypatch) != from_the_jit(BEST, monkeypatch) or BEST == "x86-64-v2"
    # Here the CPU has AVX2, but the system does not save its registers.
    assert run("qemu-x86_64", "-cpu", "max,-xsave", "./caller", "values") == from_the_jit("x86-64-v2", monkeypatch)
    Path("old.c").write_text('#include "net.h"\nint main() { return dense(0, 0, 0, 1, 0, 0, 0) != EINKERN_OLD_CPU; }')
    run("cc", "-o", "old", "old.c", "net.o", "-pthread")
    run("qemu-x86_64", "-cpu", "Penryn", "./old")


def test_aarch64_under_emulation(tmp_path, monkeypatch, needs):
    """`test_other_machines` compares its bits."""
    needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
    monkeypatch.chdir(exported_to(tmp_path, ["aarch64"]))
    run("aarch64-linux-gnu-gcc", "-static", "-o", "caller", "caller.c", *LINKING)
    found = np.frombuffer(run("qemu-aarch64", "./caller", "values", "rounding"), "float32")
    np.testing.assert_allclose(found, np.frombuffer(from_the_jit(BEST, monkeypatch), "float32"), rtol=1e-5, atol=1e-5)
    assert b"exported for aarch64" in run("qemu-aarch64", "./caller", "statuses")


def make(example, folder):
    settings = f"PYTHON={sys.executable}", f"BUILD={folder}", f"EXPORT=--target {BEST}"
    quiet = {name: value for name, value in os.environ.items() if "MAKE" not in name} | {"HF_HUB_VERBOSITY": "error"}
    return run("make", "--silent", "-C", ROOT / "examples" / example, "run", *settings, env=quiet).decode().splitlines()


def test_the_example_in_c_sees_a_cat(tmp_path):
    assert all("cat" in line for line in make("c_classifier", tmp_path)[-5:-2])


def test_the_example_in_fortran_learns_its_chemistry(tmp_path, needs):
    needs("gfortran")
    learnt, exact = map(float, re.findall(r"\d+\.\d", make("fortran_surrogate", tmp_path)[-1]))
    assert exact > 150 and learnt == pytest.approx(exact, rel=0.02)


def test_the_programs_in_the_docs(tmp_path, needs):
    needs("gfortran")
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / "docs/export.md").read_text(), re.DOTALL | re.MULTILINE)
    texts = {kind: "".join(text for other, text in blocks if other == kind) for kind, _ in blocks}
    for kind, name in {"python": "net.py", "toml": "kernels.toml", "c": "main.c", "fortran": "main.f90"}.items():
        (tmp_path / name).write_text(texts[kind])
    printed = run("sh", "-ec", f'einkern() {{ "{sys.executable}" -m einkern "$@"; }}\n{texts["sh"]}', cwd=tmp_path)
    assert printed.decode().splitlines().count("0.5 3.0") == 2
    header = " ".join((tmp_path / "build/kernels.h").read_text().split())
    assert all(" ".join(line.split()) in header for line in texts["text"].split(";"))
