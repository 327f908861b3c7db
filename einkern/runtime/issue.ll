; Queuing a call's launches on a CUDA stream. `%record->field` is the address of a field of a structure in records.py.

declare ptr @PyByteArray_AsString(ptr)
declare ptr @PyLong_FromLongLong(i64)

; Packs a kernel's parameters and launches it. Each is stored as 8 bytes, of which the next overwrites the excess.
define internal i32 @launch_on_gpu(ptr %queue, ptr %command, ptr %frame, ptr %stream) {
entry:
  %packed = alloca [$PARAMETER_BUFFER_BYTES x i8], align 16
  %extra = alloca [5 x i64]
  %count = load i64, ptr %command->parameter_count
  %parameters = load ptr, ptr %command->parameters
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %pack]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %pack, label %launch
pack:
  %parameter = getelementptr [$PARAMETER_BYTES x i8], ptr %parameters, i64 %n
  %cell = load i64, ptr %parameter->cell
  %base = call i64 @cell_of(ptr %frame, i64 %cell)
  %offset = load i64, ptr %parameter->offset
  %value = add i64 %base, %offset
  %place = load i64, ptr %parameter->place
  %to = getelementptr i8, ptr %packed, i64 %place
  store i64 %value, ptr %to, align 1
  %n.next = add i64 %n, 1
  br label %next
launch:
  store [5 x i64] [i64 1, i64 0, i64 2, i64 0, i64 0], ptr %extra ; CU_LAUNCH_PARAM_BUFFER_POINTER, _SIZE and _END
  %extra.pointer = getelementptr i64, ptr %extra, i64 1
  store ptr %packed, ptr %extra.pointer
  %extra.size = getelementptr i64, ptr %extra, i64 3
  store ptr %command->packed_bytes, ptr %extra.size
  %function = load ptr, ptr %command->function
  %blocks = load i32, ptr %command->blocks
  %threads = load i32, ptr %command->threads
  %driver = load ptr, ptr %queue->launch_kernel
  %status = call i32 %driver(ptr %function, i32 %blocks, i32 1, i32 1, i32 %threads, i32 1, i32 1, i32 0, ptr %stream, ptr null, ptr %extra)
  ret i32 %status
}

define internal i64 @cell_of(ptr %frame, i64 %cell) {
  %at = getelementptr i64, ptr %frame, i64 %cell
  %value = load i64, ptr %at
  ret i64 %value
}

define internal i64 @run_commands(ptr %queue, ptr %frame, i64 %start, ptr %stream) {
entry:
  %commands = load ptr, ptr %queue->commands
  %count = load i64, ptr %queue->command_count
  br label %next
next:
  %at = phi i64 [%start, %entry], [%after, %compare], [%after, %launch], [%target, %round], [%after, %pause]
  %more = icmp slt i64 %at, %count
  br i1 %more, label %decode, label %done
decode:
  %command = getelementptr [$COMMAND_BYTES x i8], ptr %commands, i64 %at
  %after = add i64 %at, 1
  %cell = load i64, ptr %command->cell
  %value = call i64 @cell_of(ptr %frame, i64 %cell)
  %function = load ptr, ptr %command->function
  %is_launch = icmp ne ptr %function, null
  br i1 %is_launch, label %compare, label %control
compare:
  %twin = load i64, ptr %command->twin
  %twin.value = call i64 @cell_of(ptr %frame, i64 %twin)
  %is_copy = icmp ne i64 %cell, %twin
  %is_in_place = icmp eq i64 %value, %twin.value
  %is_skipped = and i1 %is_copy, %is_in_place
  br i1 %is_skipped, label %next, label %launch
launch:
  %status = call i32 @launch_on_gpu(ptr %queue, ptr %command, ptr %frame, ptr %stream)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %next
control:
  %rounds = add i64 %value, 1
  %times = load i64, ptr %command->times
  %start.of_loop = load i64, ptr %command->start
  %is_pause = icmp slt i64 %start.of_loop, 0
  br i1 %is_pause, label %pause, label %round
round:
  %goes_on = icmp slt i64 %rounds, %times
  %counter = select i1 %goes_on, i64 %rounds, i64 0
  %counter.at = getelementptr i64, ptr %frame, i64 %cell
  store i64 %counter, ptr %counter.at
  %target = select i1 %goes_on, i64 %start.of_loop, i64 %after
  br label %next
pause:
  %phase = srem i64 %rounds, %times
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %paused, label %next
paused:
  ret i64 %after
fail:
  %status.wide = zext i32 %status to i64
  %negative = sub i64 0, %status.wide
  ret i64 %negative
done:
  ret i64 0
}

; Returns 0 at the end of the commands, a driver's status negated, or at a pause the next command.
define internal i64 @run_in_context(ptr %queue, ptr %frame, i64 %start, ptr %stream) {
entry:
  %found = alloca ptr
  store ptr null, ptr %found
  %get = load ptr, ptr %queue->get_context
  call i32 %get(ptr %found)
  %current = load ptr, ptr %found
  %context = load ptr, ptr %queue->context
  %is_current = icmp eq ptr %current, %context
  br i1 %is_current, label %run, label %push
run:
  %outcome = call i64 @run_commands(ptr %queue, ptr %frame, i64 %start, ptr %stream)
  ret i64 %outcome
push:
  %enter = load ptr, ptr %queue->push_context
  %status = call i32 %enter(ptr %context)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %visit
visit:
  %outcome.there = call i64 @run_commands(ptr %queue, ptr %frame, i64 %start, ptr %stream)
  %leave = load ptr, ptr %queue->pop_context
  call i32 %leave(ptr %found)
  ret i64 %outcome.there
fail:
  %status.wide = zext i32 %status to i64
  %negative = sub i64 0, %status.wide
  ret i64 %negative
}

; issue(frame: bytearray) -> int, bound to a tuple that begins with the address of a queue. The first two cells of the
; frame are the command to start from and the stream.
define ptr @issue(ptr %self, ptr %bytes) {
  %address = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %queue = call ptr @PyLong_AsVoidPtr(ptr %address)
  %frame = call ptr @PyByteArray_AsString(ptr %bytes)
  %start = load i64, ptr %frame
  %stream.cell = getelementptr i64, ptr %frame, i64 1
  %stream = load ptr, ptr %stream.cell
  %thread = call ptr @PyEval_SaveThread() ; a launch waits if the stream is full
  %outcome = call i64 @run_in_context(ptr %queue, ptr %frame, i64 %start, ptr %stream)
  call void @PyEval_RestoreThread(ptr %thread)
  %number = call ptr @PyLong_FromLongLong(i64 %outcome)
  ret ptr %number
}
