"""Runs an op on the CPU with its workspace, and each thread's scratch, full of poison and between guard bytes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

import einkern as ek
from einkern.ir.loops import ALIGNMENT
from einkern.jit.arguments import Launch, admit, layout_of
from einkern.jit.launcher import Device, Hazards, Writer
from einkern.runtime import records
from einkern.testing.buffers import GUARD_BYTES, Data

_Entry = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(records.Team))


def call_guarded(
    op: ek.Op, poison: int, args: Sequence[Any], kwargs: dict[str, Any], outputs: Sequence[Data]
) -> str | None:
    """Writes the results into `outputs`. Describes a write outside the temporary memory, if there was one."""
    flat, leaves = op._parse(tuple(args), kwargs)
    items = tuple(map(admit, leaves))
    variant, device = flat.variant(tuple(map(layout_of, items))), _GuardedHost(poison)
    Writer(variant, items, variant.assemble(outputs), device)((*items, *outputs))
    return next((problem for diversion in device.diversions for problem in diversion.problems()), None)


class _GuardedHost(Device):
    """No op keeps its launchers, so ordinary calls never meet those that it alters."""

    def __init__(self, poison: int) -> None:
        super().__init__()
        self._poison = poison
        self.diversions: list[_Diversion] = []

    def bind(self, *args: Any) -> tuple[Launch, Hazards]:
        launch, hazards = super().bind(*args)
        if bound := getattr(launch, "__self__", None):  # native code, as `Native.runner` binds it
            self.diversions.append(_Diversion(bound[1], self._poison))
        return launch, hazards


class _Diversion:
    """Stands between a launcher and the compiled code, and hands that code other memory than the launcher's."""

    def __init__(self, launcher: records.Launcher, poison: int) -> None:
        self._slot = launcher.workspace_slot
        self._workspace = _Blocks("its workspace", 1, launcher.workspace_bytes, poison)
        self._scratch = _Blocks("a thread's scratch memory", ek.get_num_threads(), launcher.scratch_bytes, poison)
        self._compiled, self._callback = _Entry(launcher.function), _Entry(self._run)
        launcher.function = ctypes.cast(self._callback, ctypes.c_void_p)

    def _run(self, frame: Any, teams: Any) -> None:
        team = teams[0]
        if team.pool and records.Pool.from_address(team.pool).threads > self._scratch.count:
            team.pool = None  # another thread has just enlarged it
        frame[self._slot] = self._workspace.address
        team.scratch, team.scratch_bytes = self._scratch.address, self._scratch.stride
        self._compiled(frame, teams)

    def problems(self) -> list[str]:
        return [problem for blocks in (self._workspace, self._scratch) if (problem := blocks.stray_write())]


class _Blocks:
    """`count` aligned blocks of `size` bytes, each with guards of its own."""

    def __init__(self, name: str, count: int, size: int, poison: int) -> None:
        self._name, self.count, self._size, self._poison = name, count, size, poison
        self.stride = size + -size % ALIGNMENT + 2 * GUARD_BYTES
        memory = np.full(count * self.stride + ALIGNMENT, poison, np.uint8)
        self._rows = memory[-memory.ctypes.data % ALIGNMENT :][: count * self.stride].reshape(count, self.stride)
        self.address = self._rows.ctypes.data + GUARD_BYTES

    def stray_write(self) -> str | None:
        changed = (self._rows != self._poison).any(axis=0)
        changed[GUARD_BYTES : GUARD_BYTES + self._size] = False
        if not changed.any():
            return None
        return f"it wrote outside {self._name} of {self._size} bytes, at byte {int(changed.argmax()) - GUARD_BYTES}"
