"""How every benchmark here takes memory: as the system sees it, in a process that has done nothing large before."""

import multiprocessing
import os
import re
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from timing import WARM_HEAP


def peak_bytes(prepare: Callable[..., Callable[[], object]], *arguments: object) -> int:
    """By how much the call that `prepare(*arguments)` gives raises resident memory. Its results count."""
    with mock.patch.dict(os.environ):
        for name in WARM_HEAP:
            os.environ.pop(name, None)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(_measure, (prepare, *arguments))


def _measure(prepare: Callable[..., Callable[[], object]], *arguments: object) -> int:
    call = prepare(*arguments)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _peak()
    call()
    return _peak() - before


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
