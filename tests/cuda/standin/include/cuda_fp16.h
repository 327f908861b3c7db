#pragma once

// An enum converts to nothing by itself, and g++ instruments every access to one, which it does not for a struct.
enum class __half : unsigned short {};

inline float __half2float(__half half) { return __builtin_bit_cast(_Float16, half); }
inline __half __double2half(double number) { return __builtin_bit_cast(__half, _Float16(number)); }
inline __half __float2half(float number) { return __double2half(number); }
inline short __half_as_short(__half half) { return short(half); }
inline __half __short_as_half(short bits) { return __half((unsigned short)bits); }
inline float standin_widen(__half half) { return __half2float(half); }
