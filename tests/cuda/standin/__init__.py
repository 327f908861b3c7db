"""A GPU stand-in: the generated CUDA C, unchanged, compiled by g++ and run behind a library named libcuda.so.1.

- include/ makes CUDA C plain C++.
- machine.cpp runs each thread as a fiber, and checks bounds, alignment, races, and reads of unwritten memory.
- streams.cpp queues work, runs it as late as it may, and enforces the rules of capture.
- driver.cpp is the driver API, so that the real cuda-bindings and PyCUDA are what einkern talks to.
- runtime.cpp is the runtime API, for a CUDA build of PyTorch.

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
        self._library.standin_take_log.restype = self._library.standin_reset.restype = ctypes.c_char_p
        self._library.standin_set_free_bytes.restype = ctypes.c_size_t

    def serve_pytorch(self):
        """Before PyTorch is imported, whose calls of libcudart then come here."""
        library = self.folder / "libcudart_standin.so"
        _run("g++", "-fPIC", "-shared", f"-I{_include()}", HERE / "runtime.cpp", self.path, "-o", library)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    def replace_nvrtc(self, monkeypatch):
        monkeypatch.setenv("EINKERN_CACHE_DIR", str(self.folder))
        monkeypatch.setattr("einkern.codegen.cuda.assemble", self.assemble)

    def assemble(self, source, target=None):
        library = self.folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        entries = [f"STANDIN_ENTRY({name})" for name in re.findall(r"__global__ void .*\n(\w+)\(", source)]
        if not library.exists():
            _run("g++", *_KERNEL_FLAGS, "-xc++", "-", "-xnone", self.path, "-lgcc", "-o", library,
                 text="\n".join([source, *entries]))  # fmt: skip
        return f"standin:{library}\0".encode(), f"standin ptx:{library}\0".encode()

    def take_log(self):
        """The calls since the last time, as lines such as "launch STREAM" and "order EARLIER LATER"."""
        return self._library.standin_take_log().decode().splitlines()

    def reset(self):
        """Runs all that is queued. Returns the fault, if there has been one, and forgets it."""
        return self._library.standin_reset().decode()

    def number(self, stream):
        """What the log calls it."""
        return self._library.standin_stream_number(ctypes.c_void_p(stream))

    def poison(self, address, size, after=None):
        """Makes memory as if unwritten: at once, or after what is now on a stream."""
        pointers = map(ctypes.c_void_p, (address, size, int(after is not None), after))
        self._library.standin_poison(*pointers)

    def set_idle(self, is_idle):
        """Launches then do nothing, and take no time."""
        self._library.standin_set_idle(is_idle)

    def set_free_bytes(self, count):
        """Returns how many were free."""
        return self._library.standin_set_free_bytes(ctypes.c_size_t(count))


def _include():
    import nvidia.cu13

    return Path(nvidia.cu13.__path__[0], "include")


def _build_driver(path):
    include = _include()
    declared = _run("gcc", "-E", "-P", f"-I{include}", "-xc", "-", text="#include <cuda.h>")
    names = {
        *re.findall(r"CUresult\s+(cu[A-Z]\w+)", declared),
        "cuProfilerInitialize",
        "cuProfilerStart",
        "cuProfilerStop",
    }
    unsupported = "\n".join(f"__attribute__((weak)) int {name}() {{ return 801; }}" for name in sorted(names))
    flags = ["-fPIC", "-c", f"-I{include}", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition"]
    levels = {"machine": "-O2", "streams": "-O0", "driver": "-O0"}
    objects = [path.with_name(f"{name}.o") for name in ("unsupported", *levels)]
    _run("gcc", *flags, "-xc", "-", "-o", objects[0], text=unsupported)
    for (name, level), made in zip(levels.items(), objects[1:], strict=True):
        _run("g++", "-std=c++17", level, *flags, "-Wno-deprecated-declarations", HERE / f"{name}.cpp", "-o", made)
    _run("g++", "-shared", "-Wl,-Bsymbolic", "-Wl,-soname,libcuda.so.1", *objects, "-ldl", "-o", path)


def _run(*command, text=""):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\n{text}"
    return done.stdout
