// Tensor cores, for 16 x 16 sums. CUDA does not say which lane holds which element. Here a lane owns half a row of
// the sum, and loads all that it needs for that: one row of the left matrix and eight columns of the right.
#pragma once

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

namespace precision { struct tf32; }

template <typename Role, int M, int N, int K, typename T, typename Order = void> struct fragment {
  static_assert(M == 16 && N == 16 && (__is_same(T, float) || K == (__is_same(T, precision::tf32) ? 8 : 16)));
  static constexpr int num_elements = __is_same(Role, accumulator) ? 8 : __is_same(Role, matrix_b) ? 8 * K : K;
  float x[num_elements];
};

template <int K> using Sum = fragment<accumulator, 16, 16, K, float>;

// Ties go away from zero. A tensor core ignores the low bits of what was not rounded.
inline float standin_widen(float number) { return __int_as_float(__float_as_int(number) & ~0x1fff); }
inline float __float_to_tf32(float number) {
  return number != number ? __int_as_float(0x7fffe000) : standin_widen(__uint_as_float(unsigned(__float_as_int(number)) + 0x1000));
}

inline int own_row() { return 15 - threadIdx.x % 32 / 2; }
inline int own_columns() { return threadIdx.x % 2 * 8; }

template <typename T> void begin_access(const T* memory, unsigned stride) {
  standin_converge();
  standin_require((unsigned long)memory % 32 == 0 && stride * sizeof(T) % 16 == 0, "a misaligned fragment");
}

template <typename Order, typename T> float element(const T* memory, unsigned stride, int row, int column) {
  return standin_widen(memory[__is_same(Order, row_major) ? row * stride + column : column * stride + row]);
}

template <int K> void fill_fragment(Sum<K>& sum, float value) {
  for (float& element : sum.x) element = value;
}

template <int K, typename T, typename Order, typename Element>
void load_matrix_sync(fragment<matrix_a, 16, 16, K, T, Order>& left, const Element* memory, unsigned stride) {
  begin_access(memory, stride);
  for (int k = 0, row = own_row(); k < K; ++k) left.x[k] = element<Order>(memory, stride, row, k);
}

template <int K, typename T, typename Order, typename Element>
void load_matrix_sync(fragment<matrix_b, 16, 16, K, T, Order>& right, const Element* memory, unsigned stride) {
  begin_access(memory, stride);
  for (int n = 0, first = own_columns(); n < 8 * K; ++n) right.x[n] = element<Order>(memory, stride, n / 8, first + n % 8);
}

template <int K, typename Left, typename Right>
__attribute__((no_sanitize("thread"))) void mma_sync(Sum<K>& sum, const Left& left, const Right& right, const Sum<K>& before) {
  standin_converge();
  sum = before;
  for (int n = 0; n < 8 * K; ++n) sum.x[n % 8] += left.x[n / 8] * right.x[n];
}

template <int K> void store_matrix_sync(float* memory, const Sum<K>& sum, unsigned stride, layout_t) {
  begin_access(memory, stride);
  for (int n = 0; n < 8; ++n) memory[own_row() * stride + own_columns() + n] = sum.x[n];
}

}  // namespace nvcuda::wmma
