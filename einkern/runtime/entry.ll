; Running a launcher. `%record->field` is the address of a field of a structure in records.py.

declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_New(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)

@numpy.uint8 = external global i8

; Guarded by the GIL: a stack of the arenas that no call is using. There are never more than calls once overlapped.
@spare_arenas = internal global ptr null

define internal ptr @new_array(ptr %dtype, i32 %rank, ptr %shape, ptr %strides) {
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @PyArray_NewFromDescr(
      ptr @numpy.ndarray, ptr %dtype, i32 %rank, ptr %shape, ptr %strides, ptr null, i32 0, ptr null)
  ret ptr %array
}

; A tuple of new arrays, or null with MemoryError set.
define internal ptr @new_results(ptr %launcher) {
entry:
  %count = load i64, ptr %launcher->result_count
  %first = load ptr, ptr %launcher->results
  %tuple = call ptr @PyTuple_New(i64 %count)
  %no_tuple = icmp eq ptr %tuple, null
  br i1 %no_tuple, label %done, label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %keep]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %allocate, label %done
allocate:
  %result = getelementptr [$RESULT_BYTES x i8], ptr %first, i64 %i
  %dtype = load ptr, ptr %result->dtype
  %rank = load i32, ptr %result->rank
  %shape = load ptr, ptr %result->shape
  %strides = load ptr, ptr %result->strides
  %array = call ptr @new_array(ptr %dtype, i32 %rank, ptr %shape, ptr %strides)
  %no_array = icmp eq ptr %array, null
  br i1 %no_array, label %fail, label %keep
keep:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %i, ptr %array)
  %i.next = add i64 %i, 1
  br label %next
fail:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
done:
  ret ptr %tuple
}

; An arena of at least %bytes, or null with MemoryError set. NumPy allocates it, and so asks for huge pages.
define internal ptr @take_arena(i64 %bytes) {
entry:
  %shape = alloca i64
  %arena.spare = load ptr, ptr @spare_arenas
  %none = icmp eq ptr %arena.spare, null
  br i1 %none, label %allocate, label %pop
pop:
  %below = load ptr, ptr %arena.spare->below
  store ptr %below, ptr @spare_arenas
  %capacity = load i64, ptr %arena.spare->capacity
  %enough = icmp uge i64 %capacity, %bytes
  br i1 %enough, label %reuse, label %discard
reuse:
  ret ptr %arena.spare
discard:
  %owner = load ptr, ptr %arena.spare->owner
  call void @Py_DecRef(ptr %owner)
  br label %allocate
allocate:
  %padded = add i64 %bytes, 127 ; the header, and room to align it
  store i64 %padded, ptr %shape
  %array = call ptr @new_array(ptr @numpy.uint8, i32 1, ptr %shape, ptr null)
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %fail, label %label
label:
  %data = load ptr, ptr %array->data
  %beyond = getelementptr i8, ptr %data, i64 63
  %arena = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  store ptr %array, ptr %arena->owner
  store i64 %bytes, ptr %arena->capacity
  ret ptr %arena
fail:
  ret ptr null
}

define internal void @return_arena(ptr %arena) {
  %capacity = load i64, ptr %arena->capacity
  %huge = icmp ugt i64 %capacity, $KEPT_ARENA_BYTES
  br i1 %huge, label %discard, label %push
discard:
  %owner = load ptr, ptr %arena->owner
  call void @Py_DecRef(ptr %owner)
  ret void
push:
  %below = load ptr, ptr @spare_arenas
  store ptr %below, ptr %arena->below
  store ptr %arena, ptr @spare_arenas
  ret void
}

; Points the frame's cells, from %cells on, at the items that are not None, and returns the next cell.
; A Python number is stored %frame_bytes after its cell.
define internal ptr @bind(ptr %items, i64 %from, i64 %to, ptr %cells, i64 %frame_bytes) {
entry:
  br label %next
next:
  %i = phi i64 [%from, %entry], [%i.next, %item], [%i.next, %point]
  %cell = phi ptr [%cells, %entry], [%cell, %item], [%cell.next, %point]
  %more = icmp slt i64 %i, %to
  br i1 %more, label %item, label %done
item:
  %object = call ptr @PyTuple_GetItem(ptr %items, i64 %i)
  %i.next = add i64 %i, 1
  %is_none = icmp eq ptr %object, @py.none
  br i1 %is_none, label %next, label %present
present:
  %type = load ptr, ptr %object->type
  %is_ndarray = icmp eq ptr %type, @numpy.ndarray
  %is_guest = call i1 @is_guest(ptr %type)
  %is_array = or i1 %is_ndarray, %is_guest
  br i1 %is_array, label %array.data, label %number
array.data:
  %data = call ptr @data_of(ptr %object)
  br label %point
number:
  %place = getelementptr i8, ptr %cell, i64 %frame_bytes
  %is_float = icmp eq ptr %type, @py.float
  br i1 %is_float, label %float, label %integer
float:
  %real = call double @PyFloat_AsDouble(ptr %object)
  store double %real, ptr %place
  br label %point
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %object)
  store i64 %whole, ptr %place ; a bool is its first byte
  br label %point
point:
  %pointer = phi ptr [%data, %array.data], [%place, %float], [%place, %integer]
  store ptr %pointer, ptr %cell
  %cell.next = getelementptr ptr, ptr %cell, i64 1
  br label %next
done:
  ret ptr %cell
}

define internal void @bind_all(ptr %launcher, ptr %frame, ptr %items, ptr %results) {
  %frame_bytes = load i64, ptr %launcher->frame_bytes
  %item_count = call i64 @PyTuple_Size(ptr %items)
  %given_outputs = load i64, ptr %launcher->given_outputs
  %input_count = sub i64 %item_count, %given_outputs
  call ptr @bind(ptr %items, i64 0, i64 %input_count, ptr %frame, i64 %frame_bytes)
  %output_slot = load i64, ptr %launcher->output_slot
  %outputs = getelementptr ptr, ptr %frame, i64 %output_slot
  %rest = call ptr @bind(ptr %items, i64 %input_count, i64 %item_count, ptr %outputs, i64 %frame_bytes)
  %result_count = load i64, ptr %launcher->result_count
  call ptr @bind(ptr %results, i64 0, i64 %result_count, ptr %rest, i64 %frame_bytes)
  ret void
}

; Lets Python handle its signals now and then. False, with the exception set, if a handler raised one.
define internal i1 @may_go_on(ptr %team) {
entry:
  %now = call i64 @nanoseconds()
  %due = load i64, ptr %team->next_poll
  %early = icmp slt i64 %now, %due
  br i1 %early, label %go_on, label %schedule
schedule:
  %later = add i64 %now, $POLL_NANOSECONDS
  store i64 %later, ptr %team->next_poll
  %first = icmp eq i64 %due, 0
  br i1 %first, label %go_on, label %ask
ask:
  %state = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %state)
  %quiet = icmp eq i32 %status, 0
  br i1 %quiet, label %go_on, label %stop
stop:
  store i64 -1, ptr %team->next_poll
  ret i1 false
go_on:
  ret i1 true
}

; Chooses the threads of a call. Returns how much memory the call needs: for the frame, the Python numbers, each
; thread's scratch and the workspace, in that order.
define internal i64 @gather_team(ptr %launcher, ptr %team) {
entry:
  %pool = load atomic ptr, ptr @current_pool acquire, align 8
  %has_pool = icmp ne ptr %pool, null
  %parallel = load i1, ptr %launcher->parallel
  %threaded = and i1 %has_pool, %parallel
  br i1 %threaded, label %count, label %fill
count:
  %size = load i64, ptr %pool->threads
  br label %fill
fill:
  %threads = phi i64 [1, %entry], [%size, %count]
  %chosen = select i1 %threaded, ptr %pool, ptr null
  %scratch_bytes = load i64, ptr %launcher->scratch_bytes
  %borrows = load i1, ptr %launcher->borrows_threads
  store ptr @launch, ptr %team->launch
  store ptr @may_go_on, ptr %team->may_go_on
  store i64 %threads, ptr %team->threads
  store i64 0, ptr %team->next_poll
  store i64 %scratch_bytes, ptr %team->scratch_bytes
  store ptr %chosen, ptr %team->pool
  store i1 %borrows, ptr %team->borrows_threads
  %frame_bytes = load i64, ptr %launcher->frame_bytes
  %workspace_bytes = load i64, ptr %launcher->workspace_bytes
  %scratch_offset = mul i64 %frame_bytes, 2
  %all_scratch = mul i64 %scratch_bytes, %threads
  %workspace_offset = add i64 %scratch_offset, %all_scratch
  %bytes = add i64 %workspace_offset, %workspace_bytes
  ret i64 %bytes
}

; Divides the %bytes at %frame as `gather_team` counted them, and fills all of the frame but the arguments.
define internal void @move_in(ptr %launcher, ptr %team, ptr %frame, i64 %bytes) {
  %frame_bytes = load i64, ptr %launcher->frame_bytes
  %template = load ptr, ptr %launcher->frame
  call ptr @memcpy(ptr %frame, ptr %template, i64 %frame_bytes)
  %scratch_offset = mul i64 %frame_bytes, 2
  %scratch = getelementptr i8, ptr %frame, i64 %scratch_offset
  store ptr %scratch, ptr %team->scratch
  %workspace_bytes = load i64, ptr %launcher->workspace_bytes
  %workspace_offset = sub i64 %bytes, %workspace_bytes
  %workspace = getelementptr i8, ptr %frame, i64 %workspace_offset
  %workspace_slot = load i64, ptr %launcher->workspace_slot
  %workspace.cell = getelementptr ptr, ptr %frame, i64 %workspace_slot
  store ptr %workspace, ptr %workspace.cell
  ret void
}

; Every thread computes in the standard floating-point mode, or bits would depend on who ran a task.
define internal void @execute(ptr %launcher, ptr %frame, ptr %team) {
  %mode = call i64 @swap_float_mode(i64 $STANDARD_FLOAT_MODE)
  %function = load ptr, ptr %launcher->function
  call void %function(ptr %frame, ptr %team)
  call i64 @swap_float_mode(i64 %mode)
  ret void
}

; False, with an exception set, if there is no memory for an arena or the call was interrupted.
define internal i1 @run_in_arena(ptr %launcher, ptr %items, ptr %results) {
entry:
  %team = alloca [$TEAM_BYTES x i8], align 64
  %bytes = call i64 @gather_team(ptr %launcher, ptr %team)
  %arena = call ptr @take_arena(i64 %bytes)
  %failed = icmp eq ptr %arena, null
  br i1 %failed, label %fail, label %go
go:
  %frame = getelementptr i8, ptr %arena, i64 64
  call void @move_in(ptr %launcher, ptr %team, ptr %frame, i64 %bytes)
  call void @bind_all(ptr %launcher, ptr %frame, ptr %items, ptr %results)
  %keeps_gil = load i1, ptr %launcher->keeps_gil
  br i1 %keeps_gil, label %holding, label %releasing
holding:
  call void @execute(ptr %launcher, ptr %frame, ptr %team)
  br label %done
releasing:
  %state = call ptr @PyEval_SaveThread()
  call void @execute(ptr %launcher, ptr %frame, ptr %team)
  call void @PyEval_RestoreThread(ptr %state)
  br label %done
done:
  call void @return_arena(ptr %arena)
  %poll = load i64, ptr %team->next_poll
  %finished = icmp sge i64 %poll, 0
  ret i1 %finished
fail:
  ret i1 false
}

; For compiled callers, with or without the GIL. %addresses holds those of the inputs, then those of all the outputs.
; Returns 0 if there is no memory.
define i32 @enter(ptr %launcher, ptr %addresses, i64 %inputs, i64 %outputs) {
entry:
  %team = alloca [$TEAM_BYTES x i8], align 64
  %bytes = call i64 @gather_team(ptr %launcher, ptr %team)
  store i64 9223372036854775807, ptr %team->next_poll ; these callers could not pass an exception on
  %padded = add i64 %bytes, 63
  %memory = call ptr @malloc(i64 %padded)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %fail, label %go
go:
  %beyond = getelementptr i8, ptr %memory, i64 63
  %frame = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  call void @move_in(ptr %launcher, ptr %team, ptr %frame, i64 %bytes)
  %input_bytes = mul i64 %inputs, 8
  call ptr @memcpy(ptr %frame, ptr %addresses, i64 %input_bytes)
  %output_slot = load i64, ptr %launcher->output_slot
  %output.cells = getelementptr ptr, ptr %frame, i64 %output_slot
  %output.addresses = getelementptr ptr, ptr %addresses, i64 %inputs
  %output_bytes = mul i64 %outputs, 8
  call ptr @memcpy(ptr %output.cells, ptr %output.addresses, i64 %output_bytes)
  call void @execute(ptr %launcher, ptr %frame, ptr %team)
  call void @free(ptr %memory)
  ret i32 1
fail:
  ret i32 0
}

; run(items: tuple) -> ndarray | tuple[ndarray, ...], where %self begins with the address of a launcher.
define ptr @run(ptr %self, ptr %items) {
entry:
  %address = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %launcher = call ptr @PyLong_AsVoidPtr(ptr %address)
  %results = call ptr @new_results(ptr %launcher)
  %failed = icmp eq ptr %results, null
  br i1 %failed, label %fail, label %go
go:
  %ran = call i1 @run_in_arena(ptr %launcher, ptr %items, ptr %results)
  br i1 %ran, label %finish, label %discard
finish:
  %unwraps = load i1, ptr %launcher->unwraps
  br i1 %unwraps, label %only, label %all
all:
  ret ptr %results
only:
  %result = call ptr @PyTuple_GetItem(ptr %results, i64 0)
  call void @Py_IncRef(ptr %result)
  call void @Py_DecRef(ptr %results)
  ret ptr %result
discard:
  call void @Py_DecRef(ptr %results)
  br label %fail
fail:
  ret ptr null
}
