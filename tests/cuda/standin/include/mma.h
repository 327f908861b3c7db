// Tensor cores, for 16 x 16 x 16. CUDA does not say which lane holds which element. Here a lane owns half a row of
// the sum, and loads all that it needs for that: one row of the left matrix and eight columns of the right.
#pragma once

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <typename Role, int M, int N, int K, typename T, typename Order = void> struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  float values[__is_same(Role, matrix_b) ? 128 : 16];
};

using Sum = fragment<accumulator, 16, 16, 16, float>;

inline int own_row() { return 15 - threadIdx.x % 32 / 2; }
inline int own_columns() { return threadIdx.x % 2 * 8; }

template <typename T> void begin_access(const T* memory, unsigned stride) {
  standin_converge();
  standin_require((unsigned long)memory % 32 == 0 && stride * sizeof(T) % 16 == 0, "a misaligned fragment");
}

template <typename Order, typename T> float element(const T* memory, unsigned stride, int row, int column) {
  return standin_widen(memory[__is_same(Order, row_major) ? row * stride + column : column * stride + row]);
}

inline void fill_fragment(Sum& sum, float value) {
  for (float& element : sum.values) element = value;
}

template <typename T, typename Order>
void load_matrix_sync(fragment<matrix_a, 16, 16, 16, T, Order>& left, const T* memory, unsigned stride) {
  begin_access(memory, stride);
  for (int k = 0, row = own_row(); k < 16; ++k) left.values[k] = element<Order>(memory, stride, row, k);
}

template <typename T, typename Order>
void load_matrix_sync(fragment<matrix_b, 16, 16, 16, T, Order>& right, const T* memory, unsigned stride) {
  begin_access(memory, stride);
  for (int n = 0, first = own_columns(); n < 128; ++n) right.values[n] = element<Order>(memory, stride, n / 8, first + n % 8);
}

template <typename Left, typename Right>
__attribute__((no_sanitize("thread"))) void mma_sync(Sum& sum, const Left& left, const Right& right, const Sum& before) {
  standin_converge();
  sum = before;
  for (int n = 0; n < 128; ++n) sum.values[n % 8] += left.values[n / 8] * right.values[n];
}

inline void store_matrix_sync(float* memory, const Sum& sum, unsigned stride, layout_t) {
  begin_access(memory, stride);
  for (int n = 0; n < 8; ++n) memory[own_row() * stride + own_columns() + n] = sum.values[n];
}

}  // namespace nvcuda::wmma
