"""The runtime's own machine code: the thread pool and the entry points, built from the .ll files beside this one."""

import ctypes
import itertools
import re
import string
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.ir.target import Target
from einkern.runtime import cache, prebuilt, records
from einkern.runtime.loader import Library
from einkern.runtime.lock import LOCK
from einkern.runtime.targets import architecture_of, host_target

_SPIN_NANOSECONDS = 200_000  # outlasts a serial kernel, or the Python between two calls; waking costs some 50 us
_STALL_NANOSECONDS = 1_000_000  # far more than waking a thread takes, and less than a turn on a busy core
_STALL_PENALTY = 20  # so stalls take at most a twentieth of the time
_POLL_NANOSECONDS = 50_000_000  # a while loop takes the GIL this often, which may cost it 5 ms
_KEPT_ARENA_BYTES = 1 << 30  # a larger workspace goes back to the system after its call
_STANDARD_FLOAT_MODES = {"x86_64": 0x1F80, "aarch64": 0}  # round to nearest, keep subnormals, trap nothing

_FIELD = re.compile(r"(%([a-z]+)[\w.]*)->(\w+)")
_MOST_AXES = 64  # as in NumPy
_METH_O = 8
_NEW_FROM_DESCR = 94  # its place in NumPy's table of C functions
_DLPACK_MAJOR_VERSION = 1
_DLPACK_VIEW = 5  # its place in `DLPackExchangeAPI`


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    """A prototype of our own: those of `ctypes.pythonapi` are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_function = _python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
open_capsule = _python_api("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
_keep_forever = _python_api("Py_IncRef", None, ctypes.py_object)


class Native:
    """The loaded code. Its functions trust their arguments.

    `describe(items)` gives equal bytes for tuples whose items have the same types, dtypes, shapes, strides,
    devices and writability. It gives None unless each is an aligned, plain ndarray or guest, a 64-bit Python number,
    or None.
    """

    describe: Callable[[tuple[Any, ...]], bytes | None]
    address: Callable[[Any], int]

    def __init__(self, code: bytes) -> None:
        objects: dict[str, object] = {"py.none": None, "py.bool": bool, "py.int": int, "py.float": float}
        objects |= {"numpy.ndarray": np.ndarray, "numpy.uint8": np.dtype(np.uint8)}
        imports = {name: id(value) for name, value in objects.items()}
        numpy_api = open_capsule(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
        imports["PyArray_NewFromDescr"] = numpy_api[_NEW_FROM_DESCR]

        methods = ("describe", "address", "run", "issue")
        exports = (*methods, "enter", "replace_pool", "current_pool", "guest", "openmp")
        self._library = library = Library(code, exports, imports)
        self._methods = {name: _MethodDefinition(name.encode(), library.address(name), _METH_O) for name in methods}
        self.describe, self.address = self._function("describe", None), self._function("address", None)
        self.replace_pool = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(library.address("replace_pool"))
        self.current_pool = ctypes.c_void_p.from_address(library.address("current_pool"))
        self.openmp = records.OpenMP.from_address(library.address("openmp"))
        self.enter = library.address("enter")
        self._guest = records.Guest.from_address(library.address("guest"))
        _keep_forever(self)  # workers and builtins point into it, even while the interpreter shuts down

    def host(self, array_type: type, subtype: type, questions: tuple[Callable[[Any], bool], ...]) -> None:
        """Lets these two types be items, if they offer DLPack's C exchange interface."""
        if capsule := getattr(array_type, "__dlpack_c_exchange_api__", None):
            table, guest = open_capsule(capsule, b"dlpack_exchange_api"), self._guest
            if table[0] & 0xFFFFFFFF == _DLPACK_MAJOR_VERSION and table[_DLPACK_VIEW]:
                guest.view, (guest.first_question, guest.second_question) = table[_DLPACK_VIEW], questions
                guest.type, guest.subtype = array_type, subtype

    def runner(self, launcher: records.Launcher, owner: object) -> Callable[[tuple[Any, ...]], Any]:
        """A builtin that runs `launcher` on a tuple of items, and keeps `owner` alive."""
        return self._function("run", (ctypes.addressof(launcher), launcher, owner))

    def issuer(self, queue: records.Queue) -> Callable[[bytearray], int]:
        """A builtin that runs the commands of `queue` on a frame."""
        return self._function("issue", (ctypes.addressof(queue), queue))

    def _function(self, name: str, bound: object) -> Callable[[Any], Any]:
        function: Callable[[Any], Any] = _new_function(ctypes.addressof(self._methods[name]), bound, None)
        return function


def view_at(address: int, size: int, shape: Any, strides: Any, writable: bool = True, owner: object = None) -> Any:
    """Unsigned integers of `size` bytes, in memory that lasts as long as `owner`. Strides count bytes."""
    interface = {
        "version": 3,
        "data": (address, not writable),
        "typestr": f"=u{size}",
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


_loaded: Native | None = None


def native() -> Native:
    """Loaded once, on first use. After that it takes no lock, so a call never waits for another thread's compile."""
    global _loaded
    if _loaded is None:
        if object.__basicsize__ != ctypes.sizeof(records.Object):
            raise DeviceError("einkern runs on 64-bit CPython with the GIL, and this interpreter is another kind")
        with LOCK:
            _loaded = _loaded or Native(object_code(host_target()))
    return _loaded


def object_code(target: Target) -> bytes:
    key = cache.key_for(prebuilt.RUNTIME, target)
    code = prebuilt.read(prebuilt.RUNTIME, target) or cache.read(key)
    if code is None:  # even under EINKERN_JIT=0, so that the call gets far enough to say what it lacks
        code = assembled(target)
        cache.write(key, code, f"{target.name} runtime")
    return code


def assembled(target: Target) -> bytes:
    from einkern.codegen.cpu import assemble

    return assemble(_source(target), target)


def _source(target: Target) -> str:
    architecture = architecture_of(target.triple)
    if architecture not in _STANDARD_FLOAT_MODES:
        raise DeviceError(f"einkern runs on x86-64 and AArch64 processors, not on {architecture}")
    parts = (architecture, "pool", "describe", "entry", "issue")
    text = "\n".join(Path(__file__).with_name(f"{name}.ll").read_text() for name in parts)
    text = string.Template(re.sub(";.*", "", text)).substitute(
        {f"{name.upper()}_BYTES": ctypes.sizeof(record) for name, record in records.BY_NAME.items()},
        MOST_AXES=_MOST_AXES,
        MOST_ITEM_BYTES=8 * (6 + 2 * _MOST_AXES),
        PARAMETER_BUFFER_BYTES=records.MOST_PARAMETER_BYTES + 8,
        LINE_BYTES=records.LINE_BYTES,
        CLOCK_MONOTONIC=time.CLOCK_MONOTONIC if "darwin" in target.triple else 1,
        KEPT_ARENA_BYTES=_KEPT_ARENA_BYTES,
        STALL_NANOSECONDS=_STALL_NANOSECONDS,
        STALL_PENALTY=_STALL_PENALTY,
        POLL_NANOSECONDS=_POLL_NANOSECONDS,
        SPIN_NANOSECONDS=_SPIN_NANOSECONDS,
        STANDARD_FLOAT_MODE=_STANDARD_FLOAT_MODES[architecture],
    )
    return f'target triple = "{target.triple}"\n{_expand_fields(text)}'


def _expand_fields(text: str) -> str:
    """Turns each `%pool.old->users` into an address computed on the line before. A name begins with its record's."""
    lines: list[str] = []
    serials = itertools.count()

    def address(match: re.Match[str]) -> str:
        pointer, record, field = match.groups()
        name = f"%{field}.at{next(serials)}"
        offset = getattr(records.BY_NAME[record], field).offset
        lines.append(f"  {name} = getelementptr i8, ptr {pointer}, i64 {offset}")
        return name

    for line in text.splitlines():
        lines.append(_FIELD.sub(address, line))
    return "\n".join(lines)
