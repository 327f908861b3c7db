"""The device functions that give C the operators of the IR. A module includes only those that it calls."""

# Integers go through `unsigned long long`, where overflow is defined.
HELPERS = {
    "move": """\
// N elements in one access.
template <typename T, int N> struct alignas(N * sizeof(T)) Run { T elements[N]; };
template <int N, typename T> __device__ __forceinline__ void move(T* to, const T* from) {
  *reinterpret_cast<Run<T, N>*>(to) = *reinterpret_cast<const Run<T, N>*>(from);
}""",
    "infinity": "__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000u); }",
    "not_a_number": "__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fc00000u); }",
    "clear": """\
template <int N, typename T> __device__ __forceinline__ void clear(T* to) {
  #pragma unroll
  for (int n = 0; n < N; ++n) to[n] = T();
}""",
    **{
        f"wrapping_{name}": f"""\
template <typename T> __device__ __forceinline__ T wrapping_{name}(T a, T b) {{
  return T((unsigned long long)a {sign} (unsigned long long)b);
}}"""
        for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    "wrapping_abs": """\
template <typename T> __device__ __forceinline__ T wrapping_abs(T a) {
  return a < 0 ? T(0ull - (unsigned long long)a) : a;
}""",
    "wrapping_pow": """\
template <typename T> __device__ T wrapping_pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || (base == -1 && exponent % 2 == 0) ? 1 : base == -1 ? -1 : 0;
  unsigned long long result = 1, square = base;
  for (; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
  return T(result);
}""",
    "integer_floordiv": """\
template <typename T> __device__ __forceinline__ T integer_floordiv(T a, T b) {
  if (b == 0) return 0;
  if (b == -1) return T(0ull - (unsigned long long)a);
  return T(a / b - (a % b != 0 && (a < 0) != (b < 0)));
}""",
    "integer_mod": """\
template <typename T> __device__ __forceinline__ T integer_mod(T a, T b) {
  if (b == 0 || b == -1) return 0;
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}""",
    "integer_shl": """\
template <typename T> __device__ __forceinline__ T integer_shl(T a, T count) {
  return (unsigned long long)count < 8 * sizeof(T) ? T((unsigned long long)a << count) : T(0);
}""",
    "integer_shr": """\
template <typename T> __device__ __forceinline__ T integer_shr(T a, T count) {
  return (unsigned long long)count < 8 * sizeof(T) ? T(a >> count) : T(a < 0 ? -1 : 0);
}""",
    **{
        f"integer_{name}": f"""\
template <typename T> __device__ __forceinline__ T integer_{name}(T a, T b) {{ return a {sign} b ? a : b; }}"""
        for name, sign in (("minimum", "<"), ("maximum", ">"))
    },
    "atomic_add": """\
__device__ __forceinline__ void atomic_add(int* to, int value) { atomicAdd(to, value); }
__device__ __forceinline__ void atomic_add(long long* to, long long value) {
  atomicAdd((unsigned long long*)to, (unsigned long long)value);
}""",
    **{
        f"atomic_{name}": f"""\
template <typename T> __device__ __forceinline__ void atomic_{name}(T* to, T value) {{ atomic{short}(to, value); }}"""
        for name, short in (("minimum", "Min"), ("maximum", "Max"))
    },
    "zero": """\
template <typename Sum, int N> __device__ __forceinline__ void zero(Sum (&sums)[N]) {
  #pragma unroll
  for (int n = 0; n < N; ++n) wmma::fill_fragment(sums[n], 0.0f);
}""",
    "empty_into": """\
// Fragments of one type hold the same elements in the same places.
template <typename Sum, int N> __device__ __forceinline__ void empty_into(Sum (&totals)[N], Sum (&sums)[N]) {
  #pragma unroll
  for (int n = 0; n < N; ++n) {
    #pragma unroll
    for (int k = 0; k < Sum::num_elements; ++k) totals[n].x[k] += sums[n].x[k];
    wmma::fill_fragment(sums[n], 0.0f);
  }
}""",
    "saturate": """\
// NaN gives the least integer.
template <typename T, typename F> __device__ __forceinline__ T saturate(F x, T least, T greatest) {
  return x >= F(greatest) ? greatest : x > F(least) ? T(x) : least;
}""",
    **{
        name: f"""\
// Unlike f{short}, this propagates NaN.
__device__ __forceinline__ float {name}(float a, float b) {{
#if __CUDA_ARCH__ >= 800
  float result;
  asm("{short}.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a != a || b != b ? a + b : f{short}f(a, b);
#endif
}}"""
        for name, short in (("minimumf", "min"), ("maximumf", "max"))
    },
    **{
        name: f"""\
__device__ __forceinline__ double {name}(double a, double b) {{ return a != a || b != b ? a + b : f{short}(a, b); }}"""
        for name, short in (("minimum", "min"), ("maximum", "max"))
    },
    **{
        name + f: text
        for kind, f in (("float", "f"), ("double", ""))
        for name, text in {
            "sigmoid": f"""\
__device__ __forceinline__ {kind} sigmoid{f}({kind} x) {{
  const {kind} small = exp{f}(-fabs{f}(x));
  return (x < 0 ? small : 1) / (1 + small);
}}""",
            "floor_mod": f"""\
__device__ {kind} floor_mod{f}({kind} a, {kind} b) {{
  const {kind} rest = fmod{f}(a, b);
  return rest == 0 ? copysign{f}(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}}""",
            "floor_div": f"""\
__device__ {kind} floor_div{f}({kind} a, {kind} b) {{
  if (b == 0) return a / b;
  const {kind} rest = fmod{f}(a, b);
  const {kind} nearly = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)), below = floor{f}(nearly);
  return copysign{f}(nearly - below > 0.5f ? below + 1 : below, a / b);
}}""",
        }.items()
    },
}
