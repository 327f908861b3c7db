"""Compiles CUDA C with NVRTC, which needs neither a GPU nor a driver."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from einkern.errors import DeviceError
from einkern.ir.gpu import GpuTarget

_REMEDY = "install einkern's `cuda` extra, which has cuda-bindings and NVIDIA's wheels"


def assemble(source: str, target: GpuTarget) -> tuple[bytes, bytes]:
    """The cubin and the PTX. For a GPU that is newer than NVRTC there is only PTX, which its driver compiles."""
    return compile_with_log(source, target)[0]


def compile_with_log(source: str, target: GpuTarget, options: Sequence[str] = ()) -> tuple[tuple[bytes, bytes], str]:
    nvrtc = _library()
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if not (earlier := [capability for capability in known if capability <= target.capability]):
        names = ", ".join(f"sm_{capability}" for capability in known)
        raise DeviceError(f"this NVRTC cannot compile for {target.name}; choose one of {names}")
    has_cubin = max(earlier) // 10 == target.capability // 10
    architecture = f"--gpu-architecture={'sm' if has_cubin else 'compute'}_{max(earlier)}"
    options = [architecture, "--std=c++17", "--fmad=false", *_include_options(nvrtc.nvrtcVersion()[1]), *options]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"einkern.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0\n")
        if not status:
            return (fetch("CUBIN") if has_cubin else b"", fetch("PTX")), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if "cannot open source file" in log:
        raise DeviceError(f"NVRTC cannot find CUDA's headers; {_REMEDY}, or set CUDA_HOME to a toolkit\n{log}")
    raise DeviceError(f"NVRTC refused the code that einkern generated; please report this with the op\n{log}")


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as problem:
        raise DeviceError(f"compiling for a GPU needs NVRTC, which cannot be loaded ({problem}); {_REMEDY}") from None
    return nvrtc


def _include_options(major: int) -> list[str]:
    """Half types and tensor cores need CUDA's headers: from NVIDIA's wheels, or else from a toolkit."""
    wheels = ["cuda_runtime", "cuda_nvcc", "cu13"] if major == 12 else [f"cu{major}"]
    roots = [Path(entry, "nvidia", wheel) for wheel in wheels for entry in sys.path]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    roots.append(Path("/usr/local/cuda"))
    return [f"--include-path={root / 'include'}" for root in roots if (root / "include").is_dir()]
