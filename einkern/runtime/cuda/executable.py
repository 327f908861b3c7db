"""A program that is loaded into one CUDA context, and the commands that launch it at given sizes."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from einkern.errors import DeviceError
from einkern.ir.formulas import Formula, evaluate
from einkern.ir.gpu import require_launchable
from einkern.runtime import records
from einkern.runtime.cuda import pool
from einkern.runtime.cuda.driver import Driver, Stream, described, failure
from einkern.runtime.cuda.image import Code, GpuImage, Launch, Rounds, launches_of
from einkern.runtime.executable import require_addressable
from einkern.runtime.native import native

IN_GRAPHS: set[object] = set()  # what a CUDA graph reads. Nothing says when a graph is destroyed, so these stay

_ROUNDS_AHEAD = 8  # of a while loop, queued before the host looks whether it has stopped
_MOST_CAPTURED_ROUNDS = 4096

_Source = tuple[int | None, int]  # a cell of the caller's frame, if any, and what to add to it


class GpuExecutable:
    """Its slots are `inputs` inputs, the `frozen` arrays, the outputs, then the symbols."""

    def __init__(self, image: GpuImage, inputs: int, frozen: Sequence[np.ndarray[Any, Any]], driver: Driver) -> None:
        self.image, self.driver, self.inputs = image, driver, inputs
        names = list({launch.name: None for launch in launches_of(image.prepare + image.steps)})
        with driver.current():
            functions = driver.load(image.code.for_gpu(driver.capability), names) if names else ()
            self.functions = dict(zip(names, functions, strict=True))
            self.frozen = [self._new(array.nbytes) for array in frozen]
            self.prepared = self._new(image.frozen_bytes)
            for block, array in zip(self.frozen, frozen, strict=True):
                if block:
                    driver.upload(block.address, array.ravel("K").view(np.uint8), driver.side_stream)
            if image.prepare:
                queue = Queue(self, "Q" * inputs, [0] * (image.slots - inputs - len(frozen)), image.prepare)
                workspace = self._new(queue.workspace_bytes)
                queue(driver.side_stream, *[0] * inputs, workspace.address if workspace else 0)
                driver.wait(driver.side_stream)

    def _new(self, size: int) -> pool.Block | None:
        return pool.pool_of(self.driver).new(pool.size_class(size)) if size else None


class Queue:
    """Launches on a stream, given the values of the inputs, of the first outputs, and of the workspace.

    `letters` says how `struct` packs each of the first two kinds. The next `checks` outputs lie at the start of the
    workspace. `symbols` has the values of the slots after those.
    """

    def __init__(
        self,
        executable: GpuExecutable,
        letters: str,
        symbols: Sequence[int],
        steps: list[Launch | Rounds] | None = None,
        checks: int = 0,
    ) -> None:
        self._executable, self._driver, image = executable, executable.driver, executable.image
        self._may_need_keeping = any((*executable.frozen, executable.prepared))
        # The frame has the first command and the stream, the given cells, a zero, and then the counters of loops.
        given: list[_Source] = [(cell, 0) for cell in range(2, 2 + len(letters))]
        workspace, reserved = 2 + len(letters), -(-8 * checks // 256) * 256
        self._zero, self._cells = workspace + 1, workspace + 2
        sources = given[: executable.inputs] + [(None, block.address if block else 0) for block in executable.frozen]
        sources += given[executable.inputs :] + [(workspace, 8 * n) for n in range(checks)]
        sources += [(None, value) for value in symbols]
        sources += [(workspace, reserved), (None, executable.prepared.address if executable.prepared else 0)]
        self._values = [value for _, value in sources]
        self.workspace_bytes = reserved + evaluate(image.workspace_bytes, self._values)
        require_addressable(self.workspace_bytes, "the workspace")
        self._commands: list[records.Command] = []
        self._pauses: dict[int, tuple[int, int, int, int]] = {}  # the flag's cell and offset, the counter, the rounds
        self._add(image.steps if steps is None else steps, sources)
        commands = (records.Command * len(self._commands))(*self._commands)
        record = records.Queue(commands, len(commands), self._driver.context, *self._driver.entry_points)
        self._issue = native().issuer(record)
        self._pack = struct.Struct(f"=8xQ{letters}Q{8 * (self._cells - self._zero)}x").pack

    def __call__(self, stream: Stream, *cells: float) -> None:
        if self._may_need_keeping and stream and self._driver.is_capturing(stream):
            IN_GRAPHS.add(self._executable)
            self._may_need_keeping = False
        frame = bytearray(self._pack(stream, *cells))
        while outcome := self._issue(frame):
            if outcome < 0:
                raise failure("to launch a kernel", described(-outcome))
            self._pause(outcome, memoryview(frame).cast("Q"), stream)

    def _pause(self, following: int, frame: memoryview, stream: Stream) -> None:
        """The kernels of a loop that has stopped do nothing, so the host need look only now and then."""
        frame[0], (cell, offset, counter, times) = following, self._pauses[following]
        if not self._driver.is_capturing(stream):
            with self._driver.current():
                self._driver.download(flag := np.zeros(1, np.uint8), frame[cell] + offset, stream)
            if not flag[0]:
                frame[counter] = times
        elif times > _MOST_CAPTURED_ROUNDS:
            raise DeviceError(
                "a CUDA graph cannot hold a `while_loop` whose steps are too large for one block, unless its"
                f" `max_steps` is at most {_MOST_CAPTURED_ROUNDS:,}"
            )

    def _add(self, steps: list[Launch | Rounds], sources: list[_Source]) -> None:
        def locate(slot: int, offset: Formula = 0) -> tuple[int, int]:
            cell, base = sources[slot]
            return self._zero if cell is None else cell, base + evaluate(offset, self._values)

        for step in steps:
            if isinstance(step, Rounds) and (times := evaluate(step.times, self._values)):
                counter, start = self._cells, len(self._commands)
                self._cells += 1
                self._add(step.steps, [*sources, (counter, 0)])
                if step.running and times > _ROUNDS_AHEAD:
                    self._commands.append(records.Command(cell=counter, times=_ROUNDS_AHEAD, start=-1))
                    self._pauses[len(self._commands)] = *locate(*step.running), counter, times
                self._commands.append(records.Command(cell=counter, times=times, start=start))
            elif isinstance(step, Launch) and (blocks := evaluate(step.blocks, self._values)):
                require_launchable(blocks)
                ends = [struct.calcsize(step.layout[: n + 1]) for n in range(len(step.layout))]
                if ends and ends[-1] > records.MOST_PARAMETER_BYTES:
                    raise DeviceError(f"a kernel would take {len(ends):,} arrays and numbers, more than CUDA allows")
                parameters = [
                    records.Parameter(*locate(*source), end - struct.calcsize(letter))
                    for source, letter, end in zip(step.parameters, step.layout, ends, strict=True)
                ]
                table = (records.Parameter * len(parameters))(*parameters)
                function, size = self._executable.functions[step.name], struct.calcsize(step.layout)
                twins = [locate(slot)[0] for slot in step.copies or ()]
                self._commands.append(records.Command(function, blocks, step.threads, table, len(table), size, *twins))


def assertion(driver: Driver, passed: int, message: str, file: str, function: str, line: int) -> Queue:
    """It takes the address of an int64, and fails on the GPU unless that is `passed`."""
    launch = Launch("einkern_assert", 1, 1, "QqQQQI", [(0, 0), (4, 0), (1, 0), (2, 0), (3, 0), (5, 0)])
    code = Code(0, b"", Path(__file__).with_name("assertion.ptx").read_bytes() + b"\0")
    texts = [np.frombuffer(text.encode(errors="replace") + b"\0", np.uint8) for text in (message, file, function)]
    return Queue(GpuExecutable(GpuImage(code, 6, [], [launch], 0, 0, ()), 1, texts, driver), "Q", [passed, line])
