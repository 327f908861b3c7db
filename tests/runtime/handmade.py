"""A module written by hand, so that the runtime is tested without the compiler."""

import numpy as np

from einkern.codegen.cpu import assemble
from einkern.runtime.executable import Executable, result_record
from einkern.runtime.image import Image
from einkern.runtime.targets import host_target

# Slots: tasks, launches, microseconds to sleep in a task, counts[tasks] (updated), then the result scratches[tasks].
SOURCE = """
declare i32 @usleep(i32)

define internal void @task(ptr %frame, ptr %scratch, i64 %task) {
  %sleep.cell = getelementptr ptr, ptr %frame, i64 2
  %sleep.place = load ptr, ptr %sleep.cell
  %sleep = load i32, ptr %sleep.place
  %sleeps = icmp ne i32 %sleep, 0
  br i1 %sleeps, label %nap, label %work
nap:
  call i32 @usleep(i32 %sleep)
  br label %work
work:
  %counts.cell = getelementptr ptr, ptr %frame, i64 3
  %counts = load ptr, ptr %counts.cell
  %count.place = getelementptr i64, ptr %counts, i64 %task
  %count = load i64, ptr %count.place
  %count.next = add i64 %count, 1
  store i64 %count.next, ptr %count.place
  %scratches.cell = getelementptr ptr, ptr %frame, i64 4
  %scratches = load ptr, ptr %scratches.cell
  %scratch.place = getelementptr ptr, ptr %scratches, i64 %task
  store ptr %scratch, ptr %scratch.place
  ret void
}

define void @einkern_run(ptr %frame, ptr %team) {
entry:
  %tasks.place = load ptr, ptr %frame
  %tasks = load i64, ptr %tasks.place
  %launches.cell = getelementptr ptr, ptr %frame, i64 1
  %launches.place = load ptr, ptr %launches.cell
  %launches = load i64, ptr %launches.place
  %launch = load ptr, ptr %team
  br label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %next]
  call void %launch(ptr %team, ptr @task, ptr %frame, i64 %tasks)
  %i.next = add i64 %i, 1
  %more = icmp slt i64 %i.next, %launches
  br i1 %more, label %next, label %done
done:
  ret void
}

define void @einkern_prepare(ptr %frame, ptr %team) {
  ret void
}
"""
SCRATCH_BYTES = 1000


def counter(tasks, workspace_bytes=0):
    """A function that launches `tasks` tasks, and returns how often each ran and the scratch that it last had."""
    image = Image(assemble(SOURCE, host_target()), workspace_bytes, SCRATCH_BYTES, parallel=True)
    scratches = result_record(np.dtype(np.int64), (tasks,), (8,))
    launch = Executable(image, 4, [], 1, 0).launcher([], [scratches], data_bytes=0, unwraps=True)

    def run(launches=1, sleep_us=0):
        counts = np.zeros(tasks, np.int64)
        return counts, launch((tasks, launches, sleep_us, counts))

    return run
