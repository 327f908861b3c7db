; What the pool and the entry point need of an x86-64 processor.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @relax() {
  call void @llvm.x86.sse2.pause()
  ret void
}

; Sets how this thread rounds and whether it flushes subnormals, and returns how it did.
define internal i64 @swap_float_mode(i64 %mode) {
  %register = alloca i64
  store i64 0, ptr %register
  call void @llvm.x86.sse.stmxcsr(ptr %register)
  %previous = load i64, ptr %register
  store i64 %mode, ptr %register
  call void @llvm.x86.sse.ldmxcsr(ptr %register)
  ret i64 %previous
}
