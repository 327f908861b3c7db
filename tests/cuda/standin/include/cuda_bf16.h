#pragma once

enum class __nv_bfloat16 : unsigned short {};

inline __nv_bfloat16 __float2bfloat16(float number) {
  const unsigned bits = __builtin_bit_cast(unsigned, number);
  return __nv_bfloat16(number != number ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);  // ties go to even
}

inline __nv_bfloat16 __double2bfloat16(double number) { return __float2bfloat16(number); }
inline float __bfloat162float(__nv_bfloat16 half) { return __uint_as_float(unsigned(half) << 16); }
inline short __bfloat16_as_short(__nv_bfloat16 half) { return short(half); }
inline __nv_bfloat16 __short_as_bfloat16(short bits) { return __nv_bfloat16((unsigned short)bits); }
inline float standin_widen(__nv_bfloat16 half) { return __bfloat162float(half); }
