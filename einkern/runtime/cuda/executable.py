"""A program that is loaded into one CUDA context and ready to launch."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from einkern.ir.formulas import evaluate
from einkern.ir.gpu import require_launchable
from einkern.runtime.cuda import arrays
from einkern.runtime.cuda.driver import Driver, Stream
from einkern.runtime.cuda.image import GpuImage, Launch, Rounds, launches_of
from einkern.runtime.cuda.pool import pool_of
from einkern.runtime.executable import require_addressable


class GpuExecutable:
    """Its slots are the inputs, the `frozen` arrays, the outputs, then the symbols. The driver is current."""

    def __init__(
        self, image: GpuImage, inputs: int, frozen: Sequence[np.ndarray[Any, Any]], driver: Driver, stream: Stream
    ) -> None:
        self.image, self._driver, self._stream = image, driver, stream
        names = list({launch.name: None for launch in launches_of(image.prepare + image.steps)})
        self._functions = dict(zip(names, driver.load(image.code, names) if names else (), strict=True))
        self._frozen = [arrays.upload(array, driver, stream) for array in frozen]
        self._prepared = pool_of(driver).take(image.frozen_bytes, stream) if image.frozen_bytes else None
        self._run(image.prepare, [0] * inputs, [0] * (image.slots - inputs - len(frozen)), stream)

    def run(self, inputs: Sequence[int], others: Sequence[int], stream: Stream) -> None:
        """Each cell is an address, or the bits of a number. `others` are the outputs and the symbols."""
        is_elsewhere = stream != self._stream and bool(self._frozen or self._prepared)
        if is_elsewhere:
            self._driver.order(self._stream, stream)
        self._run(self.image.steps, inputs, others, stream)
        if is_elsewhere:  # the frozen memory goes back to its own stream some day
            self._driver.order(stream, self._stream)

    def _run(self, steps: list[Launch | Rounds], inputs: Sequence[int], others: Sequence[int], stream: Stream) -> None:
        frame = [*inputs, *(array._address for array in self._frozen), *others]
        size = evaluate(self.image.workspace_bytes, frame)
        require_addressable(size, "the workspace")
        workspace = pool_of(self._driver).take(size, stream) if size and steps else None
        self._launch(steps, frame + [block.address if block else 0 for block in (workspace, self._prepared)], stream)

    def _is_set(self, address: int, stream: Stream) -> bool:
        flag = np.zeros(1, np.uint8)
        self._driver.download(flag, address, stream)
        return bool(flag[0])

    def _launch(self, steps: list[Launch | Rounds], frame: list[int], stream: Stream) -> None:
        for step in steps:
            if isinstance(step, Rounds):
                for count in range(evaluate(step.times, frame)):
                    if step.running and not self._is_set(
                        frame[step.running[0]] + evaluate(step.running[1], frame), stream
                    ):
                        break
                    self._launch(step.steps, [*frame, count], stream)
            elif step.copies and frame[step.copies[0]] == frame[step.copies[1]]:
                continue
            elif blocks := evaluate(step.blocks, frame):
                require_launchable(blocks)
                values = [frame[cell] + evaluate(offset, frame) for cell, offset in step.parameters]
                parameters = struct.pack(step.layout, *values)
                self._driver.launch(self._functions[step.name], blocks, step.threads, parameters, stream)
