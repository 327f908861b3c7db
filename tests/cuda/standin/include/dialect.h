// CUDA C as plain C++, so that g++ compiles generated kernels unchanged. It includes nothing, to compile fast.
#pragma once

struct Dim3 { unsigned x, y, z; };

extern "C" {
Dim3 standin_block_index();
Dim3 standin_thread_index();
void standin_sync_block();
void standin_sync_warp();
void standin_converge();  // the whole warp must get here, but that orders no memory
void standin_exchange(void* value, int size, int distance);
void standin_atomic(const void* address, int size);
void standin_require(bool condition, const char* otherwise);

#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf) BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(copysign)
UNARY(exp2) UNARY(log2) UNARY(log10) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(erfc) BINARY(atan2)
float fmaf(float, float, float);
double fma(double, double, double);
}

#define __global__
#define __device__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("standin_shared")))  // one block runs at a time
#define blockIdx standin_block_index()
#define threadIdx standin_thread_index()
#define __syncthreads standin_sync_block
#define __syncwarp standin_sync_warp

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float number) { return __builtin_bit_cast(int, number); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double number) { return __builtin_bit_cast(long long, number); }

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  standin_require(mask == ~0u, "a shuffle of part of a warp");
  standin_exchange(&value, sizeof value, distance);
  return value;
}

template <typename T> __attribute__((no_sanitize("thread"))) void standin_update(T* to, T value) {
  standin_atomic(to, sizeof value);
  *to = value;
}

template <typename T> __attribute__((no_sanitize("thread"))) T standin_peek(T* at) { return standin_atomic(at, sizeof *at), *at; }
template <typename T> void atomicAdd(T* to, T value) { standin_update(to, T((unsigned long long)standin_peek(to) + value)); }
template <typename T> void atomicMin(T* to, T value) { standin_update(to, standin_peek(to) < value ? standin_peek(to) : value); }
template <typename T> void atomicMax(T* to, T value) { standin_update(to, standin_peek(to) > value ? standin_peek(to) : value); }

// How the driver finds a module's shared memory, and calls a kernel on its packed parameters.

extern "C" {
extern char __start_standin_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_standin_shared[] __attribute__((weak, visibility("hidden")));
void standin_shared_memory(char** begin, char** end) { *begin = __start_standin_shared, *end = __stop_standin_shared; }
}

struct Unpacker {
  const char* packed;
  unsigned long used = 0;

  template <typename T> __attribute__((no_sanitize("thread"))) T next() {
    used = (used + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    return *reinterpret_cast<const T*>(packed + used - sizeof(T));
  }
};

template <typename... Parameters> void standin_call(void (*kernel)(Parameters...), const char* packed, unsigned long size) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... parameters, bool fits) {
      standin_require(fits, "parameters of the wrong size");
      kernel(parameters...);
    }
  };
  Unpacker unpacker{packed};
  Call{kernel, unpacker.next<Parameters>()..., unpacker.used == size};  // braces evaluate from left to right
}

#define STANDIN_ENTRY(kernel) \
  extern "C" void standin_##kernel(const char* packed, unsigned long size) { standin_call(kernel, packed, size); }
