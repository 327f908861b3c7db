; What an x86-64 processor and its system can run, as the words that `aot/standalone/features.py` lists.

declare i64 @syscall(i64, ...)

; void cpuid(leaf, subleaf, uint32_t registers[4]). It is written in bytes, since llvmlite assembles text only for the
; machine that it runs on.
;   push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid
;   mov [r8], eax; mov [r8+4], ebx; mov [r8+8], ecx; mov [r8+12], edx; pop rbx; ret
define internal void @cpuid(i32, i32, ptr) naked noinline
    prologue [27 x i8] c"\53\49\89\D0\89\F8\89\F1\0F\A2\41\89\00\41\89\58\04\41\89\48\08\41\89\50\0C\5B\C3" {
  unreachable
}

; Zeros for a leaf that the processor lacks, where it would give those of another.
define internal <4 x i32> @leaf(i32 %leaf, i32 %subleaf) {
  %registers = alloca <4 x i32>
  %family = and i32 %leaf, -2147483648
  call void @cpuid(i32 %family, i32 0, ptr %registers)
  %last = load i32, ptr %registers
  call void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %found = load <4 x i32>, ptr %registers
  %exists = icmp ule i32 %leaf, %last
  %chosen = select i1 %exists, <4 x i32> %found, <4 x i32> zeroinitializer
  ret <4 x i32> %chosen
}

; The registers that the system saves for each thread.
define internal i32 @saved_state(i32 %basic) "target-features"="+xsave" {
entry:
  %osxsave = and i32 %basic, 134217728
  %may_ask = icmp ne i32 %osxsave, 0
  br i1 %may_ask, label %ask, label %none
ask:
  %state = call i64 @llvm.x86.xgetbv(i32 0)
  %low = trunc i64 %state to i32
  ret i32 %low
none:
  ret i32 0
}

define internal <8 x i32> @features() {
  %one = call <4 x i32> @leaf(i32 1, i32 0)
  %seven = call <4 x i32> @leaf(i32 7, i32 0)
  %seven.one = call <4 x i32> @leaf(i32 7, i32 1)
  %extended = call <4 x i32> @leaf(i32 -2147483647, i32 0)
  %first = shufflevector <4 x i32> %one, <4 x i32> %seven, <4 x i32> <i32 2, i32 5, i32 6, i32 7>
  %second = shufflevector <4 x i32> %seven.one, <4 x i32> %extended, <4 x i32> <i32 0, i32 6, i32 0, i32 0>
  %basic = extractelement <4 x i32> %one, i64 2
  %state = call i32 @saved_state(i32 %basic)
  %rest = insertelement <4 x i32> %second, i32 %state, i64 2
  %all = shufflevector <4 x i32> %first, <4 x i32> %rest, <8 x i32> <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7>
  ret <8 x i32> %all
}

; Linux kills a process that uses AMX before it has asked to: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
define internal i1 @request_matrix_registers() {
  %status = call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)
  %granted = icmp eq i64 %status, 0
  ret i1 %granted
}
