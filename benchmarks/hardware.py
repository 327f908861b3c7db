"""All that should be run on a real GPU, with one report. It needs no network, and installs nothing.

Each part is stopped after nine minutes, and keeps what it has printed. The report is written again after each, from
all the parts in its folder, so they may run in any number of goes. With no names, all of them run.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 9 * 60
_PACKAGES = ("torch", "cuda-bindings", "nvidia-cuda-nvrtc", "numpy", "llvmlite", "pycuda")
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_SAMPLE = "tests/cuda/test_gpu_kernels.py tests/cuda/test_gpu_chains.py tests/cuda/test_gpu_irregular.py"
_SAMPLED = "rows_fuse or tensor_cores or large_tiles or scatter or scans or attention or sort"
_MOST_LINES = 150  # of what tests print


class Part(NamedTuple):
    title: str
    commands: list[list[str]]
    is_table: bool = True


def parts() -> dict[str, Part]:
    def script(name: str, *arguments: str) -> list[str]:
        return [sys.executable, f"benchmarks/{name}.py", *arguments]

    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider"]
    tests = [*pytest, "tests/cuda"]
    if importlib.util.find_spec("xdist"):
        tests += ["--numprocesses", str(min(len(os.sched_getaffinity(0)), 8))]
    if not importlib.util.find_spec("pycuda"):
        tests.append("--ignore=tests/cuda/test_gpu_pycuda.py")
    sanitize = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "--tool"]
    sample = [*pytest, *_SAMPLE.split(), "-k", _SAMPLED]
    return {
        "tests": Part("Tests", [tests], is_table=False),
        "sanitizer": Part("compute-sanitizer", [[*sanitize, tool, *sample] for tool in _SANITIZERS], is_table=False),
        "peaks": Part(
            "Bandwidth, products and overhead", [script("gpu", "memory", "products"), script("gpu_overhead")]
        ),
        "custom": Part("Custom and fused ops", [script("gpu", "custom", "fused")]),
        "vendor": Part("Ops with a vendor's kernel", [script("gpu", "vendor")]),
        "irregular": Part("Irregular ops and lean gradients", [script("gpu", "irregular", "lean")]),
        "schedules": Part("Other schedules", [script("gpu_sweep")]),
    }


def run(command: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, str | None]:
    """What it printed, and what went wrong."""
    if not shutil.which(command[0]):
        return "", f"{command[0]} is not on PATH"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment, start_new_session=True)
        try:
            problem = f"exit status {status}" if (status := process.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            problem = f"stopped after {seconds:.0f} s"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return log.read().strip(), problem


def run_part(part: Part, seconds: float, environment: dict[str, str]) -> tuple[str, bool]:
    """Its section of the report, and whether all went well. Its commands share the time that is left."""
    start, texts, problems = time.monotonic(), [], []
    for done, command in enumerate(part.commands):
        output, problem = run(command, (seconds - time.monotonic() + start) / (len(part.commands) - done), environment)
        shown = " ".join("python" if word == sys.executable else word for word in command)
        body = output if part.is_table else "```text\n" + "\n".join(output.splitlines()[-_MOST_LINES:]) + "\n```"
        texts.append(f"`{shown}`: {f'FAILED, {problem}' if problem else 'passed'}\n\n{body}")
        problems += [problem] if problem else []
    return "\n\n".join([f"## {part.title} ({time.monotonic() - start:.0f} s)", *texts]) + "\n", not problems


def heading() -> str:
    card = run(
        ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"], 60, dict(os.environ)
    )
    found = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {found.get(name, 'absent')}" for name in _PACKAGES)
    return f"# einkern on a GPU\n\n{card[1] or card[0]}\n\nPython {platform.python_version()}, {versions}\n"


def main() -> int:
    known = parts()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="the report's folder (default: build/gpu)")
    parser.add_argument("--seconds", type=float, default=SECONDS, help=f"for each part (default: {SECONDS})")
    options = parser.parse_args()
    if unknown := set(options.names) - known.keys():
        parser.error(f"no part is named {' or '.join(sorted(unknown))}; choose from {', '.join(known)}")
    options.out.mkdir(parents=True, exist_ok=True)
    all_passed, report, top = True, options.out / "report.md", heading()
    with tempfile.TemporaryDirectory() as cache:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        settings = {"EINKERN_TEST_GPU": "1", "EINKERN_CACHE_DIR": cache, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        for name in options.names or known:
            section, passed = run_part(known[name], options.seconds, os.environ | settings)
            all_passed &= passed
            print(section, flush=True)
            (options.out / f"{name}.md").write_text(section)
            sections = [file.read_text() for each in known if (file := options.out / f"{each}.md").exists()]
            report.write_text("\n".join([top, *sections]))
    print(f"The report is {report}")
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
