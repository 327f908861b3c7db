; What a 64-bit Arm processor and its system can run, as the words that `aot/standalone/features.py` lists.

declare i64 @getauxval(i64)

define internal <8 x i32> @features() {
  %hwcap = call i64 @getauxval(i64 16)
  %hwcap2 = call i64 @getauxval(i64 26)
  %first = trunc i64 %hwcap to i32
  %second = trunc i64 %hwcap2 to i32
  %one = insertelement <8 x i32> zeroinitializer, i32 %first, i64 0
  %both = insertelement <8 x i32> %one, i32 %second, i64 1
  ret <8 x i32> %both
}
