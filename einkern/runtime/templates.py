"""Makes LLVM IR of the .ll files beside this one, which use `$CONSTANTS` and the fields of records."""

import ctypes
import itertools
import re
import string
import time
from collections.abc import Sequence
from pathlib import Path

from einkern.errors import DeviceError
from einkern.ir.target import Target
from einkern.runtime import records
from einkern.runtime.targets import architecture_of

_SPIN_NANOSECONDS = 200_000  # outlasts a serial kernel, or the Python between two calls; waking costs some 50 us
_STALL_NANOSECONDS = 1_000_000  # far more than waking a thread takes, and less than a turn on a busy core
_STALL_PENALTY = 20  # so stalls take at most a twentieth of the time
_POLL_NANOSECONDS = 50_000_000  # a while loop takes the GIL this often, which may cost it 5 ms
_KEPT_ARENA_BYTES = 1 << 30  # a larger workspace goes back to the system after its call
_STANDARD_FLOAT_MODES = {"x86_64": 0x1F80, "aarch64": 0}  # round to nearest, keep subnormals, trap nothing

_FIELD = re.compile(r"(%([a-z]+)[\w.]*)->(\w+)")
_MOST_AXES = 64  # as in NumPy


def module(target: Target, parts: Sequence[str], more: str = "") -> str:
    """The files named in `parts`, with that for the architecture, and then `more`, which may use fields too."""
    architecture = architecture_of(target.triple)
    if architecture not in _STANDARD_FLOAT_MODES:
        raise DeviceError(f"einkern runs on x86-64 and AArch64 processors, not on {architecture}")
    text = "\n".join(Path(__file__).with_name(f"{name}.ll").read_text() for name in (architecture, *parts))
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
        MOST_THREADS=records.MOST_THREADS,
    )
    return f'target triple = "{target.triple}"\n{_expand_fields(text + more)}'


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
