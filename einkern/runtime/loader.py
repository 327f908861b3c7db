"""Links object code into this process."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import llvmlite.binding as llvm

from einkern.runtime.lock import LOCK

_loaded: dict[object, tuple[Any, "_Linker"]] = {}  # by a weak reference to each library
_abandoned: list[object] = []
_LIBRARIES_PER_LINKER = 32


class Library:
    """Code that stays in memory for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] = {}) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with LOCK:
            while _abandoned:
                tracker, linker = _loaded.pop(_abandoned.pop())
                linker.unload(tracker)
            linker = _Linker.with_room()
            self._tracker = linker.link(builder)
        # The collector may run on any thread, and LLVM may be entered only under the lock: the next link unloads it.
        _loaded[weakref.ref(self, _abandoned.append)] = self._tracker, linker

    def address(self, name: str) -> int:
        return int(self._tracker[name])


class _Linker:
    """LLVM keeps a record of every library until its linker is closed, so each linker takes only a few."""

    _latest: ClassVar["_Linker | None"] = None

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._linked = self._live = 0

    @classmethod
    def with_room(cls) -> "_Linker":
        if cls._latest is None or cls._latest._linked == _LIBRARIES_PER_LINKER:
            cls._latest = cls()
        return cls._latest

    def link(self, builder: Any) -> Any:
        self._linked += 1
        tracker = builder.link(self._jit, f"einkern{self._linked}")
        self._live += 1
        return tracker

    def unload(self, tracker: Any) -> None:
        tracker.close()
        self._live -= 1
        if not self._live and self._linked == _LIBRARIES_PER_LINKER:
            self._jit.close()
