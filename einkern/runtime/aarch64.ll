; What the pool and the entry point need of a 64-bit Arm processor.

declare void @llvm.aarch64.hint(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)

define internal void @relax() {
  call void @llvm.aarch64.hint(i32 1) ; yield
  ret void
}

; Sets how this thread rounds and whether it flushes subnormals, and returns how it did.
define internal i64 @swap_float_mode(i64 %mode) {
  %previous = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret i64 %previous
}
