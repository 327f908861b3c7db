"""A GPU stand-in: the generated CUDA C, unchanged, compiled by g++ and run behind a library named libcuda.so.1.

- include/ makes CUDA C plain C++.
- machine.cpp runs each thread as a fiber, and checks bounds, alignment, races, and reads of unwritten memory.
- driver.cpp is the driver API, so that the real cuda-bindings and PyCUDA are what einkern talks to.

It shows that kernels are right by CUDA's rules. It says nothing about speed, or about NVIDIA's own arithmetic.
"""

import ctypes
import hashlib
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent

_KERNEL_FLAGS = [
    *("-std=c++17", "-O0", "-fPIC", "-shared", "-pipe", "-nostdlib", "-fno-exceptions", "-Werror=return-type"),
    "-fsanitize=thread,bounds,signed-integer-overflow",  # -nostdlib leaves their hooks to machine.cpp
    "--param=tsan-instrument-func-entry-exit=0",
    "-ftrivial-auto-var-init=pattern",  # a register that was never set holds a huge number
    "-ffp-contract=off",
    *(f"-I{HERE / 'include'}", "-include", "dialect.h"),
]


class StandIn:
    """Loading it makes it this process's CUDA driver, so it must come before anything else asks for one."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.path = self.folder / "libcuda.so.1"
        if not self.path.exists():
            _build_driver(self.path)
        self._library = ctypes.CDLL(str(self.path))
        self._library.standin_take_log.restype = ctypes.c_char_p
        self._library.standin_set_free_bytes.restype = ctypes.c_size_t

    def replace_nvrtc(self, monkeypatch):
        monkeypatch.setenv("EINKERN_CACHE_DIR", str(self.folder))
        monkeypatch.setattr("einkern.codegen.cuda.assemble", self.assemble)

    def assemble(self, source, target=None):
        library = self.folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        entries = [f"STANDIN_ENTRY({name})" for name in re.findall(r"__global__ void .*\n(\w+)\(", source)]
        if not library.exists():
            _run("g++", *_KERNEL_FLAGS, "-xc++", "-", "-xnone", self.path, "-lm", "-lc", "-lgcc", "-o", library,
                 text="\n".join([source, *entries]))  # fmt: skip
        return f"standin:{library}\0".encode()

    def take_log(self):
        """The calls since the last time, as lines such as "launch STREAM" and "order EARLIER LATER"."""
        return self._library.standin_take_log().decode().splitlines()

    def clear_fault(self):
        self._library.standin_clear_fault()

    def set_free_bytes(self, count):
        """Returns how many were free."""
        return self._library.standin_set_free_bytes(ctypes.c_size_t(count))


def _build_driver(path):
    import nvidia.cu13

    include = Path(nvidia.cu13.__path__[0], "include")
    declared = _run("gcc", "-E", "-P", f"-I{include}", "-xc", "-", text="#include <cuda.h>")
    names = {
        *re.findall(r"CUresult\s+(cu[A-Z]\w+)", declared),
        "cuProfilerInitialize",
        "cuProfilerStart",
        "cuProfilerStop",
    }
    unsupported = "\n".join(f"__attribute__((weak)) int {name}() {{ return 801; }}" for name in sorted(names))
    _run("gcc", "-fPIC", "-c", "-xc", "-", "-o", path.with_suffix(".o"), text=unsupported)
    _run("g++", "-std=c++17", "-O2", "-fPIC", "-shared", f"-I{include}", "-U_FORTIFY_SOURCE", "-fcf-protection=none",
         "-fno-semantic-interposition", "-Wno-deprecated-declarations", "-Wl,-Bsymbolic", "-Wl,-soname,libcuda.so.1",
         HERE / "machine.cpp", HERE / "driver.cpp", path.with_suffix(".o"), "-ldl", "-o", path)  # fmt: skip


def _run(*command, text=""):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\n{text}"
    return done.stdout
