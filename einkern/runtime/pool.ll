; The thread pool. `%record->field` is the address of a field of a structure in records.py.
;
; A launch deals its tasks into one contiguous range for each thread. A thread works through its own range from
; the front and then takes from the back of the others, so the caller never waits for a thread that has claimed
; nothing. A job stays valid for as long as any of its tasks is pending, and it is read only after a claim.
;
; Whoever owns a pool defines `@borrow_threads` and `@start_worker`: jit_pool.ll or standalone.ll.

declare ptr @memset(ptr, i32, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i64 @llvm.smin.i64(i64, i64)

; Gates: a counter that a thread can wait on.

define internal i64 @nanoseconds() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $CLOCK_MONOTONIC, ptr %time)
  %both = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %both, 0
  %fraction = extractvalue { i64, i64 } %both, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

; Returns once the counter differs from %stale. It spins first, since the next kernel is usually microseconds away.
; An idle thread also offers its core to others while it spins.
define internal void @await_change(ptr %gate, i64 %stale, i1 %idle) {
entry:
  %began = call i64 @nanoseconds()
  br label %spin
spin:
  %turn = phi i64 [0, %entry], [%turn.next, %relax], [0, %check_clock]
  %now = load atomic i64, ptr %gate->counter acquire, align 8
  %changed = icmp ne i64 %now, %stale
  br i1 %changed, label %done, label %relax
relax:
  call void @relax()
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, 256
  br i1 %more, label %spin, label %pause
pause:
  br i1 %idle, label %yield, label %check_clock
yield:
  call i32 @sched_yield()
  br label %check_clock
check_clock:
  %time = call i64 @nanoseconds()
  %waited = sub i64 %time, %began
  %patient = icmp slt i64 %waited, $SPIN_NANOSECONDS
  br i1 %patient, label %spin, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr %gate->mutex)
  br label %announce
announce:
  ; The waker changes the counter and then reads this flag, so one of the two sees the other.
  store atomic i64 1, ptr %gate->has_sleepers seq_cst, align 8
  %latest = load atomic i64, ptr %gate->counter seq_cst, align 8
  %still = icmp eq i64 %latest, %stale
  br i1 %still, label %sleep, label %unlock
sleep:
  call i32 @pthread_cond_wait(ptr %gate->condition, ptr %gate->mutex)
  br label %announce
unlock:
  call i32 @pthread_mutex_unlock(ptr %gate->mutex)
  br label %done
done:
  ret void
}

define internal void @advance(ptr %gate, i64 %amount) {
  atomicrmw add ptr %gate->counter, i64 %amount seq_cst
  %flag = load atomic i64, ptr %gate->has_sleepers seq_cst, align 8
  %asleep = icmp ne i64 %flag, 0
  br i1 %asleep, label %wake, label %done
wake:
  call i32 @pthread_mutex_lock(ptr %gate->mutex)
  store atomic i64 0, ptr %gate->has_sleepers seq_cst, align 8
  call i32 @pthread_mutex_unlock(ptr %gate->mutex)
  call i32 @pthread_cond_broadcast(ptr %gate->condition)
  br label %done
done:
  ret void
}

; Tasks. A range is one word, its start in the low half and its stop in the high half, so one exchange claims.

define internal ptr @range_of(ptr %pool, i64 %thread) {
  %range = getelementptr [$LINE_BYTES x i8], ptr %pool->ranges, i64 %thread
  ret ptr %range
}

define internal ptr @seat_of(ptr %pool, i64 %thread) {
  %range = call ptr @range_of(ptr %pool, i64 %thread)
  %seat = getelementptr i64, ptr %range, i64 1
  ret ptr %seat
}

; Runs claimed tasks, of which there is at least one.
define internal void @run_tasks(ptr %job, i64 %thread, i64 %from, i64 %count) {
entry:
  %kernel = load ptr, ptr %job->kernel
  %frame = load ptr, ptr %job->frame
  %team = load ptr, ptr %job->team
  %first = load i64, ptr %job->first_task
  %base = load ptr, ptr %team->scratch
  %stride = load i64, ptr %team->scratch_bytes
  %offset = mul i64 %thread, %stride
  %scratch = getelementptr i8, ptr %base, i64 %offset
  %start = add i64 %first, %from
  %stop = add i64 %start, %count
  br label %next
next:
  %task = phi i64 [%start, %entry], [%task.next, %next]
  call void %kernel(ptr %frame, ptr %scratch, i64 %task)
  %task.next = add i64 %task, 1
  %more = icmp slt i64 %task.next, %stop
  br i1 %more, label %next, label %done
done:
  ret void
}

; Empties one range, an eighth of what is left at a time: few exchanges, and single tasks towards the end.
define internal void @drain(ptr %pool, i64 %thread, i64 %owner) {
entry:
  %range = call ptr @range_of(ptr %pool, i64 %owner)
  %own = icmp eq i64 %thread, %owner
  br label %look
look:
  %ran = phi i64 [0, %entry], [%ran, %claim], [%ran.next, %run]
  %word = load atomic i64, ptr %range monotonic, align 8
  %start = and i64 %word, 4294967295
  %stop = lshr i64 %word, 32
  %left = sub i64 %stop, %start
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %empty
claim:
  %rounded = add i64 %left, 7
  %count = lshr i64 %rounded, 3
  %without_front = add i64 %word, %count
  %count.high = shl i64 %count, 32
  %without_back = sub i64 %word, %count.high
  %rest = select i1 %own, i64 %without_front, i64 %without_back
  %exchange = cmpxchg ptr %range, i64 %word, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %stop, %count
  %from = select i1 %own, i64 %start, i64 %back
  call void @run_tasks(ptr %pool->job, i64 %thread, i64 %from, i64 %count)
  %ran.next = add i64 %ran, %count
  br label %look
empty:
  %worked = icmp ne i64 %ran, 0
  br i1 %worked, label %report, label %done
report:
  %fewer = sub i64 0, %ran
  call void @advance(ptr %pool->pending, i64 %fewer)
  br label %done
done:
  ret void
}

; A number stands for a scratch block, and a worker that wakes late may meet the borrowed thread with its number. The
; number's seat admits one of them. The caller has 0 to itself, so every task is still run.
define internal void @drain_all(ptr %pool, i64 %thread) {
entry:
  %seat = call ptr @seat_of(ptr %pool, i64 %thread)
  %held = atomicrmw xchg ptr %seat, i64 1 acquire
  %threads = load atomic i64, ptr %pool->threads monotonic, align 8
  %free = icmp eq i64 %held, 0
  br i1 %free, label %next, label %done
next:
  %owner = phi i64 [%thread, %entry], [%owner.next, %next]
  call void @drain(ptr %pool, i64 %thread, i64 %owner)
  %after = add i64 %owner, 1
  %wraps = icmp eq i64 %after, %threads
  %owner.next = select i1 %wraps, i64 0, i64 %after
  %more = icmp ne i64 %owner.next, %thread
  br i1 %more, label %next, label %leave
leave:
  store atomic i64 0, ptr %seat release, align 8
  br label %done
done:
  ret void
}

define internal void @await_tasks(ptr %pool) {
entry:
  %gate = getelementptr i8, ptr %pool->pending, i64 0
  br label %check
check:
  %pending = load atomic i64, ptr %gate->counter acquire, align 8
  %finished = icmp eq i64 %pending, 0
  br i1 %finished, label %done, label %wait
wait:
  call void @await_change(ptr %gate, i64 %pending, i1 false)
  br label %check
done:
  ret void
}

; Suits the pool to a team of %threads. The seats of the other workers stay taken, as that team has no scratch for them.
define internal void @resize(ptr %pool, i64 %threads) {
entry:
  %before = load i64, ptr %pool->threads
  %same = icmp eq i64 %before, %threads
  br i1 %same, label %done, label %shrink
shrink:
  %surplus = phi i64 [%threads, %entry], [%surplus.next, %take]
  %any_surplus = icmp slt i64 %surplus, %before
  br i1 %any_surplus, label %take, label %switch
take:
  %taken = call ptr @seat_of(ptr %pool, i64 %surplus)
  %held = atomicrmw xchg ptr %taken, i64 1 acquire
  %won = xor i64 %held, 1
  %surplus.next = add i64 %surplus, %won
  call void @relax()
  br label %shrink
switch:
  store atomic i64 %threads, ptr %pool->threads monotonic, align 8
  br label %grow
grow:
  %new = phi i64 [%before, %switch], [%new.next, %free]
  %any_new = icmp slt i64 %new, %threads
  br i1 %any_new, label %free, label %announce
free:
  %freed = call ptr @seat_of(ptr %pool, i64 %new)
  store atomic i64 0, ptr %freed release, align 8
  %new.next = add i64 %new, 1
  br label %grow
announce:
  call void @advance(ptr %pool->resizes, i64 1)
  br label %done
done:
  ret void
}

; Runs %count tasks from %first on. The caller holds `busy`, and is thread 0.
define internal void @share(ptr %pool, ptr %team, ptr %kernel, ptr %frame, i64 %first, i64 %count) {
entry:
  %job = getelementptr i8, ptr %pool->job, i64 0
  store ptr %kernel, ptr %job->kernel
  store ptr %frame, ptr %job->frame
  store ptr %team, ptr %job->team
  store i64 %first, ptr %job->first_task
  %gate = getelementptr i8, ptr %pool->pending, i64 0
  store atomic i64 %count, ptr %gate->counter monotonic, align 8
  %threads = load i64, ptr %team->threads
  call void @resize(ptr %pool, i64 %threads)
  %round_up = sub i64 %threads, 1
  br label %deal
deal:
  %thread = phi i64 [0, %entry], [%thread.next, %deal]
  %start = phi i64 [0, %entry], [%stop, %deal]
  %thread.next = add i64 %thread, 1
  %scaled = mul i64 %thread.next, %count
  %rounded = add i64 %scaled, %round_up
  %stop = udiv i64 %rounded, %threads
  %stop.high = shl i64 %stop, 32
  %word = or i64 %stop.high, %start
  %range = call ptr @range_of(ptr %pool, i64 %thread)
  store atomic i64 %word, ptr %range release, align 8
  %more = icmp ult i64 %thread.next, %threads
  br i1 %more, label %deal, label %borrow
borrow:
  %borrowed = call i1 @borrow_threads(ptr %pool, ptr %team)
  br i1 %borrowed, label %done, label %work
work:
  call void @start_workers(ptr %pool)
  call void @advance(ptr %pool->launches, i64 1)
  call void @drain_all(ptr %pool, i64 0)
  call void @await_tasks(ptr %pool)
  br label %done
done:
  ret void
}

; What generated code calls. While another caller has the pool, this one works alone and asks again after each task.
define internal void @launch(ptr %team, ptr %kernel, ptr %frame, i64 %tasks) {
entry:
  %pool = load ptr, ptr %team->pool
  %scratch = load ptr, ptr %team->scratch
  %has_pool = icmp ne ptr %pool, null
  br label %next
next:
  %task = phi i64 [0, %entry], [%after_one, %alone], [%after_batch, %together]
  %left = sub i64 %tasks, %task
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %choose, label %done
choose:
  %several = icmp sgt i64 %left, 1
  %worthwhile = and i1 %has_pool, %several
  br i1 %worthwhile, label %peek, label %alone
peek:
  %busy = load atomic i64, ptr %pool->busy monotonic, align 8
  %free = icmp eq i64 %busy, 0
  br i1 %free, label %ask, label %alone
ask:
  %exchange = cmpxchg ptr %pool->busy, i64 0, i64 1 acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %together, label %alone
together:
  %batch = call i64 @llvm.smin.i64(i64 %left, i64 4294967295)
  call void @share(ptr %pool, ptr %team, ptr %kernel, ptr %frame, i64 %task, i64 %batch)
  store atomic i64 0, ptr %pool->busy release, align 8
  %after_batch = add i64 %task, %batch
  br label %next
alone:
  call void %kernel(ptr %frame, ptr %scratch, i64 %task)
  %after_one = add i64 %task, 1
  br label %next
done:
  ret void
}

; Workers.

define internal ptr @work(ptr %pool) {
entry:
  call i64 @swap_float_mode(i64 $STANDARD_FLOAT_MODE)
  %earlier = atomicrmw add ptr %pool->arrived, i64 1 monotonic
  %thread = add i64 %earlier, 1
  %gate.launches = getelementptr i8, ptr %pool->launches, i64 0
  %gate.resizes = getelementptr i8, ptr %pool->resizes, i64 0
  br label %next
next:
  %launches = load atomic i64, ptr %gate.launches->counter acquire, align 8
  %resizes = load atomic i64, ptr %gate.resizes->counter acquire, align 8
  %retired = load atomic i64, ptr %pool->retired acquire, align 8
  %leave = icmp ne i64 %retired, 0
  br i1 %leave, label %done, label %choose
choose:
  %threads = load atomic i64, ptr %pool->threads monotonic, align 8
  %wanted = icmp slt i64 %thread, %threads
  br i1 %wanted, label %serve, label %park
serve:
  call void @drain_all(ptr %pool, i64 %thread)
  call void @await_change(ptr %gate.launches, i64 %launches, i1 true)
  br label %next
park:
  call void @await_change(ptr %gate.resizes, i64 %resizes, i1 true)
  br label %next
done:
  ret ptr null
}

; Starts those that are lacking. If the system refuses a thread, the others take its range.
define internal void @start_workers(ptr %pool) {
entry:
  %threads = load i64, ptr %pool->threads
  br label %next
next:
  %started = load i64, ptr %pool->started
  %started.next = add i64 %started, 1
  %more = icmp ult i64 %started.next, %threads
  br i1 %more, label %create, label %done
create:
  store atomic i64 %started.next, ptr %pool->started monotonic, align 8
  call void @start_worker(ptr %pool)
  br label %next
done:
  ret void
}

; The workers leave, and calls in flight finish without them.
define internal void @retire(ptr %pool) {
  store atomic i64 1, ptr %pool->retired release, align 8
  call void @advance(ptr %pool->launches, i64 1)
  call void @advance(ptr %pool->resizes, i64 1)
  ret void
}
