"""A compiled program that is loaded and ready to run."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einkern.ir.formulas import evaluate
from einkern.ir.loops import ALIGNMENT
from einkern.runtime import records
from einkern.runtime.image import Image
from einkern.runtime.loader import Library
from einkern.runtime.native import native
from einkern.runtime.threads import ensure_pool

ADDRESSABLE_BYTES = 1 << 48
_BRIEF_BYTES = 16 << 10  # over so little data, getting the GIL back could take a thousand times the run


class Executable:
    """Its slots are: `parameters` inputs, the `frozen` arrays, `outputs` outputs, then `symbols` symbols."""

    def __init__(
        self,
        image: Image,
        parameters: int,
        frozen: Sequence[np.ndarray[Any, Any]],
        outputs: int,
        symbols: int,
        exports: Sequence[str] = (),
    ) -> None:
        require_addressable(image.frozen_bytes, "what is prepared at load")
        self.image = image
        self.library = Library(image.code, ("einkern_run", "einkern_prepare", *exports))
        self._frozen = tuple(frozen)
        self._prepared = np.empty(image.frozen_bytes + ALIGNMENT, np.uint8)
        self._array_cells = [0] * parameters + [native().address(array) for array in frozen] + [0] * outputs
        self._outputs = outputs
        if image.parallel:
            ensure_pool()
        if image.frozen_bytes:
            self.launcher([0] * symbols, [], ADDRESSABLE_BYTES, "einkern_prepare", given_outputs=0)(())

    def launcher(
        self,
        symbols: Sequence[int],
        results: Sequence[Any],
        data_bytes: int,
        entry: str = "einkern_run",
        **options: int,
    ) -> Callable[[tuple[Any, ...]], Any]:
        """A builtin that takes a tuple of the inputs and the first outputs, and returns a tuple of the other outputs.

        It skips None among the inputs. It checks nothing: the caller knows from `Native.describe` that they fit.
        `results` come from `result_record`, and `options` are fields of `records.Launcher`.
        """
        image = self.image
        workspace, scratch = evaluate(image.workspace_bytes, symbols), evaluate(image.scratch_bytes, symbols)
        require_addressable(workspace + scratch, "the workspace")
        cells = [*self._array_cells, *symbols, 0, _round_up(native().address(self._prepared), ALIGNMENT)]
        frame_bytes = _round_up(8 * len(cells), ALIGNMENT)
        launcher = records.Launcher(
            function=self.library.address(entry),
            frame=(ctypes.c_int64 * (frame_bytes // 8))(*cells),
            frame_bytes=frame_bytes,
            scratch_bytes=_round_up(scratch, records.LINE_BYTES),
            workspace_bytes=workspace,
            workspace_slot=len(cells) - 2,
            output_slot=len(self._array_cells) - self._outputs,
            results=(records.Result * len(results))(*results),
            result_count=len(results),
            parallel=image.parallel,
            keeps_gil=not (image.parallel or image.repeats) and data_bytes + workspace <= _BRIEF_BYTES,
            **{"given_outputs": self._outputs - len(results), **options},
        )
        return native().runner(launcher, owner=(self, results))


def record_address(launcher: Any) -> int:
    """What `Native.enter` takes in place of `launcher`. It is valid for as long as `launcher` lives."""
    return int(launcher.__self__[0])


def require_addressable(size: int, what: str) -> None:
    """Refuses sizes that would overflow on their way to the allocator."""
    if size >= ADDRESSABLE_BYTES:
        raise MemoryError(f"cannot allocate 2^{math.log2(size):.0f} bytes for {what}")


def result_record(dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int]) -> records.Result:
    """An array that a launcher makes anew on every call. Strides count bytes."""
    sizes = ctypes.c_int64 * len(shape)
    return records.Result(dtype, len(shape), sizes(*shape), sizes(*strides))


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
