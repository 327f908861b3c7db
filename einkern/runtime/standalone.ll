; Running exported functions in a Linux program that has no Python. `%record->field` is as in pool.ll.
;
; All of its state is static and starts as zeros, which Linux takes for an unlocked mutex. So a function may be called
; before `@on_load` and after `@on_unload`, and unloading a plug-in frees everything.

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

@pool = internal global { [$POOL_BYTES x i8], [$MOST_THREADS x [$LINE_BYTES x i8]] } zeroinitializer, align $LINE_BYTES
@workers = internal global [$MOST_THREADS x i64] zeroinitializer, align 8
@worker_count = internal global i64 0, align 8
@preparing = internal global [64 x i8] zeroinitializer, align 8 ; a mutex
@cores = internal global i64 0, align 8
@level = internal global i32 0, align 4 ; 1 more than what `@best_level` gave, or 0 before it is asked

; All but SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS, and SIGPROF, by which profilers sample.
@asynchronous_signals = internal constant { i64, [15 x i64] } { i64 u0xFFFFFFFFBBFFFB07, [15 x i64] zeroinitializer }

@at_load = internal constant ptr @on_load, section ".init_array", align 8
@at_unload = internal constant ptr @on_unload, section ".fini_array", align 8

; The pool.

define internal i1 @borrow_threads(ptr %pool, ptr %team) {
  ret i1 false
}

; The program's signals are not for it: one that the program blocks later, to wait for it, would kill the process here.
define internal void @start_worker(ptr %pool) {
  %usual = alloca [16 x i64], align 8
  %count = load i64, ptr @worker_count
  %handle = getelementptr i64, ptr @workers, i64 %count
  call i32 @pthread_sigmask(i32 0, ptr @asynchronous_signals, ptr %usual) ; SIG_BLOCK
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @work, ptr %pool)
  call i32 @pthread_sigmask(i32 2, ptr %usual, ptr null) ; SIG_SETMASK
  %started = icmp eq i32 %error, 0
  %one = zext i1 %started to i64
  %more = add i64 %count, %one
  store i64 %more, ptr @worker_count
  ret void
}

define internal void @on_load() {
  call i32 @pthread_atfork(ptr @before_fork, ptr @after_fork, ptr @after_fork_in_child)
  ret void
}

; No child gets frozen memory that is half prepared.
define internal void @before_fork() {
  call i32 @pthread_mutex_lock(ptr @preparing)
  ret void
}

define internal void @after_fork() {
  call i32 @pthread_mutex_unlock(ptr @preparing)
  ret void
}

; The workers did not survive, nor did any other caller. Only the ranges of the last team can hold tasks.
define internal void @after_fork_in_child() {
  %pool = getelementptr i8, ptr @pool, i64 0
  %threads = load i64, ptr %pool->threads
  %range_bytes = mul i64 %threads, $LINE_BYTES
  %bytes = add i64 %range_bytes, $POOL_BYTES
  call ptr @memset(ptr %pool, i32 0, i64 %bytes)
  store i64 0, ptr @worker_count
  call void @after_fork()
  ret void
}

; No worker may outlive a plug-in's code. The pool stays busy, so that later calls work alone. If it is busy already,
; the process is exiting in the middle of a call, perhaps on this very thread, and nothing must wait for that.
define internal void @on_unload() {
entry:
  %pool = getelementptr i8, ptr @pool, i64 0
  %exchange = cmpxchg ptr %pool->busy, i64 0, i64 1 acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %retire, label %done
retire:
  call void @retire(ptr %pool)
  %count = load i64, ptr @worker_count
  br label %next
next:
  %i = phi i64 [0, %retire], [%i.next, %join]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %join, label %done
join:
  %place = getelementptr i64, ptr @workers, i64 %i
  %thread = load i64, ptr %place
  call i32 @pthread_join(i64 %thread, ptr null)
  %i.next = add i64 %i, 1
  br label %next
done:
  ret void
}

; The machine.

; The first answer stands, so that a workspace that was asked for once always suffices.
define internal i64 @count_cores() {
entry:
  %mask = alloca [128 x i64], align 8
  %known = load atomic i64, ptr @cores monotonic, align 8
  %is_known = icmp ne i64 %known, 0
  br i1 %is_known, label %done, label %ask
ask:
  call ptr @memset(ptr %mask, i32 0, i64 1024)
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  br label %next
next:
  %i = phi i64 [0, %ask], [%i.next, %next]
  %sum = phi i64 [0, %ask], [%sum.next, %next]
  %place = getelementptr i64, ptr %mask, i64 %i
  %word = load i64, ptr %place
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %sum.next = add i64 %sum, %bits
  %i.next = add i64 %i, 1
  %more = icmp ult i64 %i.next, 128
  br i1 %more, label %next, label %keep
keep:
  %count = call i64 @llvm.smax.i64(i64 %sum.next, i64 1)
  cmpxchg ptr @cores, i64 0, i64 %count monotonic monotonic
  br label %done
done:
  %cores = load atomic i64, ptr @cores monotonic, align 8
  ret i64 %cores
}

; The place of the best target that this CPU runs, or the number of targets. The exporter defines `@best_level`.
define internal i32 @choose_level() {
entry:
  %known = load atomic i32, ptr @level monotonic, align 4
  %is_known = icmp ne i32 %known, 0
  br i1 %is_known, label %done, label %ask
ask:
  %best = call i32 @best_level()
  %shifted = add i32 %best, 1
  cmpxchg ptr @level, i32 0, i32 %shifted monotonic monotonic
  br label %done
done:
  %kept = load atomic i32, ptr @level monotonic, align 4
  %level = sub i32 %kept, 1
  ret i32 %level
}

; Of the whole pages within a block. No system's are larger than 64 KiB.
define internal void @advise(ptr %start, i64 %bytes, i32 %advice) {
entry:
  %address = ptrtoint ptr %start to i64
  %beyond = add i64 %address, 65535
  %first = and i64 %beyond, -65536
  %end = add i64 %address, %bytes
  %last = and i64 %end, -65536
  %length = sub i64 %last, %first
  %any = icmp sgt i64 %length, 0
  br i1 %any, label %tell, label %done
tell:
  %pages = inttoptr i64 %first to ptr
  call i32 @madvise(ptr %pages, i64 %length, i32 %advice)
  br label %done
done:
  ret void
}

; A call.

define internal i64 @team_size(ptr %call, i32 %threads) {
entry:
  %parallel = load i1, ptr %call->parallel
  br i1 %parallel, label %choose, label %alone
alone:
  ret i64 1
choose:
  %given = sext i32 %threads to i64
  %is_given = icmp sgt i64 %given, 0
  br i1 %is_given, label %limit, label %all
all:
  %cores = call i64 @count_cores()
  br label %limit
limit:
  %wanted = phi i64 [%given, %choose], [%cores, %all]
  %size = call i64 @llvm.smin.i64(i64 %wanted, i64 $MOST_THREADS)
  ret i64 %size
}

; Room to align the memory, each thread's scratch, and the workspace proper, in that order.
define internal i64 @memory_needed(ptr %call, i32 %threads) {
  %size = call i64 @team_size(ptr %call, i32 %threads)
  %scratch_bytes = load i64, ptr %call->scratch_bytes
  %workspace_bytes = load i64, ptr %call->workspace_bytes
  %all_scratch = mul i64 %scratch_bytes, %size
  %used = add i64 %all_scratch, %workspace_bytes
  %bytes = add i64 %used, 64
  ret i64 %bytes
}

define internal i1 @always(ptr %team) {
  ret i1 true
}

define internal void @nothing(ptr %arguments, ptr %scratch, i64 %task) {
  ret void
}

; Starts the workers even if these extents need none, so that no later call has to.
define internal void @hire(ptr %team) {
entry:
  %pool = getelementptr i8, ptr @pool, i64 0
  %threads = load i64, ptr %team->threads
  %started = load atomic i64, ptr %pool->started monotonic, align 8
  %present = add i64 %started, 1
  %lacking = icmp slt i64 %present, %threads
  br i1 %lacking, label %start, label %done
start:
  call void @launch(ptr %team, ptr @nothing, ptr null, i64 2)
  br label %done
done:
  ret void
}

define internal void @prepare_once(ptr %call, ptr %frame, ptr %team) {
entry:
  %flag = load ptr, ptr %call->is_prepared
  %seen = load atomic i8, ptr %flag acquire, align 1
  %is_ready = icmp ne i8 %seen, 0
  br i1 %is_ready, label %done, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr @preparing)
  %latest = load atomic i8, ptr %flag monotonic, align 1
  %is_first = icmp eq i8 %latest, 0
  br i1 %is_first, label %prepare, label %unlock
prepare:
  %function = load ptr, ptr %call->prepare
  call void %function(ptr %frame, ptr %team)
  store atomic i8 1, ptr %flag release, align 1
  br label %unlock
unlock:
  call i32 @pthread_mutex_unlock(ptr @preparing)
  br label %done
done:
  ret void
}

define internal void @run_in(ptr %call, ptr %frame, ptr %memory, i32 %threads) {
  %team = alloca [$TEAM_BYTES x i8], align 8
  %size = call i64 @team_size(ptr %call, i32 %threads)
  %several = icmp sgt i64 %size, 1
  %chosen = select i1 %several, ptr @pool, ptr null
  %beyond = getelementptr i8, ptr %memory, i64 63
  %scratch = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  %scratch_bytes = load i64, ptr %call->scratch_bytes
  store ptr @launch, ptr %team->launch
  store ptr %scratch, ptr %team->scratch
  store ptr @always, ptr %team->may_go_on
  store i64 %size, ptr %team->threads
  store i64 %scratch_bytes, ptr %team->scratch_bytes
  store ptr %chosen, ptr %team->pool
  %all_scratch = mul i64 %scratch_bytes, %size
  %workspace = getelementptr i8, ptr %scratch, i64 %all_scratch
  %slot = load i64, ptr %call->workspace_slot
  %cell = getelementptr ptr, ptr %frame, i64 %slot
  store ptr %workspace, ptr %cell
  %mode = call i64 @swap_float_mode(i64 $STANDARD_FLOAT_MODE)
  call void @hire(ptr %team)
  call void @prepare_once(ptr %call, ptr %frame, ptr %team)
  %function = load ptr, ptr %call->run
  call void %function(ptr %frame, ptr %team)
  call i64 @swap_float_mode(i64 %mode)
  ret void
}

; %frame lacks only the workspace. False if %given is null and there is no memory.
define internal i1 @run(ptr %call, ptr %frame, ptr %given, i32 %threads) {
entry:
  %is_given = icmp ne ptr %given, null
  br i1 %is_given, label %borrow, label %allocate
borrow:
  call void @run_in(ptr %call, ptr %frame, ptr %given, i32 %threads)
  ret i1 true
allocate:
  %bytes = call i64 @memory_needed(ptr %call, i32 %threads)
  %memory = call ptr @malloc(i64 %bytes)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %fail, label %own
own:
  call void @run_in(ptr %call, ptr %frame, ptr %memory, i32 %threads)
  call void @free(ptr %memory)
  ret i1 true
fail:
  ret i1 false
}
