; The pool of a Python process, and the threads that it borrows from OpenMP.
;
; Every team is as large as its pool: another count of threads gets another pool. A retired one loses its workers and
; keeps its few bytes, since a caller without the GIL may have just found it.

declare ptr @aligned_alloc(i64, i64)
declare i32 @pthread_detach(i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_cond_init(ptr, ptr)

; Null means that every task runs on its caller.
@current_pool = global ptr null

; An OpenMP runtime that another library keeps busy, or zeros.
@openmp = global [$OPENMP_BYTES x i8] zeroinitializer, align 8

define internal void @start_worker(ptr %pool) {
  %handle = alloca i64
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @work, ptr %pool)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %done, label %detach
detach:
  %thread = load i64, ptr %handle
  call i32 @pthread_detach(i64 %thread)
  br label %done
done:
  ret void
}

define internal void @open_gate(ptr %gate) {
  call i32 @pthread_mutex_init(ptr %gate->mutex, ptr null)
  call i32 @pthread_cond_init(ptr %gate->condition, ptr null)
  ret void
}

; Called with the GIL held. Calls in flight finish on the old pool.
define void @replace_pool(i64 %threads) {
entry:
  %pool.old = load ptr, ptr @current_pool
  store atomic ptr null, ptr @current_pool release, align 8
  %exists = icmp ne ptr %pool.old, null
  br i1 %exists, label %retire, label %choose
retire:
  call void @retire(ptr %pool.old)
  br label %choose
choose:
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %allocate, label %done
allocate:
  %range_bytes = mul i64 %threads, $LINE_BYTES
  %bytes = add i64 %range_bytes, $POOL_BYTES
  %pool = call ptr @aligned_alloc(i64 $LINE_BYTES, i64 %bytes)
  %failed = icmp eq ptr %pool, null
  br i1 %failed, label %done, label %install
install:
  call ptr @memset(ptr %pool, i32 0, i64 %bytes)
  call void @open_gate(ptr %pool->launches)
  call void @open_gate(ptr %pool->pending)
  call void @open_gate(ptr %pool->resizes)
  store i64 %threads, ptr %pool->threads
  store atomic ptr %pool, ptr @current_pool release, align 8
  br label %done
done:
  ret void
}

define internal void @serve_borrowed(ptr %pool) {
entry:
  %openmp = getelementptr i8, ptr @openmp, i64 0
  %ask = load ptr, ptr %openmp->thread_number
  %narrow = call i32 %ask()
  %thread = zext i32 %narrow to i64
  %threads = load i64, ptr %pool->threads
  %wanted = icmp ult i64 %thread, %threads
  br i1 %wanted, label %serve, label %done
serve:
  %mode = call i64 @swap_float_mode(i64 $STANDARD_FLOAT_MODE)
  call void @drain_all(ptr %pool, i64 %thread)
  call i64 @swap_float_mode(i64 %mode)
  %is_caller = icmp eq i64 %thread, 0
  br i1 %is_caller, label %finish, label %done
finish:
  call void @await_tasks(ptr %pool)
  %now = call i64 @nanoseconds()
  store i64 %now, ptr %pool->finished_at
  br label %done
done:
  ret void
}

; Runs the dealt tasks on OpenMP's threads, which would otherwise spin on the cores that the workers need. False if
; there are too few of them. The team keeps its usual size, since OpenMP ends the threads that a region leaves out.
; A region waits even for a thread that has no core. After such a stall, the workers serve for a multiple of its length.
define internal i1 @borrow_threads(ptr %pool, ptr %team) {
entry:
  %openmp = getelementptr i8, ptr @openmp, i64 0
  %parallel = load atomic ptr, ptr %openmp->parallel acquire, align 8
  %loaded = icmp ne ptr %parallel, null
  %borrows = load i1, ptr %team->borrows_threads
  %possible = and i1 %loaded, %borrows
  br i1 %possible, label %count, label %no
count:
  %ask = load ptr, ptr %openmp->team_size
  %narrow = call i32 %ask()
  %available = zext i32 %narrow to i64
  %threads = load i64, ptr %pool->threads
  %enough = icmp uge i64 %available, %threads
  %began = call i64 @nanoseconds()
  %shunned_until = load i64, ptr %pool->shunned_until
  %forgiven = icmp sge i64 %began, %shunned_until
  %usable = and i1 %enough, %forgiven
  br i1 %usable, label %yes, label %no
yes:
  call void %parallel(ptr @serve_borrowed, ptr %pool, i32 0, i32 0)
  %now = call i64 @nanoseconds()
  %finished_at = load i64, ptr %pool->finished_at
  %lost = sub i64 %now, %finished_at
  %stalled = icmp sgt i64 %lost, $STALL_NANOSECONDS
  %penalty = mul i64 %lost, $STALL_PENALTY
  %later = add i64 %now, %penalty
  %until = select i1 %stalled, i64 %later, i64 0
  store i64 %until, ptr %pool->shunned_until
  ret i1 true
no:
  ret i1 false
}
