"""The runtime's own machine code: the thread pool and the entry points, as a Python process loads it."""

import ctypes
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.ir.target import Target
from einkern.runtime import cache, prebuilt, records, templates
from einkern.runtime.loader import Library
from einkern.runtime.lock import LOCK
from einkern.runtime.targets import host_target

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

    return assemble(templates.module(target, ("pool", "jit_pool", "describe", "entry", "issue")), target)
