// Encoding fp8: rounded to nearest even and saturated, with NaN kept.
#pragma once

#include "vector/convert.h"

namespace paged_attention::cpu {
namespace {

template <int Mantissa, int Bias>
INLINE Chars to_fp8(Floats x, float largest) {
  constexpr int kDropped = 23 - Mantissa, kLeastExponent = 128 - Bias;
  const Floats magnitude = (Floats)((Bits)x & 0x7FFFFFFF);
  const Floats clamped = magnitude < splat(largest) ? magnitude : splat(largest);
  // Adding a number whose last bit is one step of the format rounds, and counts the steps.
  const Floats least = (Floats)(Bits{} + (kLeastExponent << 23));
  const Bits power = (Bits)maximum((Floats)((Bits)clamped & kInfinityBits), least);
  const Bits steps = (Bits)(clamped + (Floats)(power + (kDropped << 23)));
  const Bits code = steps + (power >> kDropped) - (kLeastExponent << Mantissa);
  const Bits with_sign = (x == x ? code & 0x7F : Bits{} + 0x7F) | ((Bits)x >> 24 & 0x80);
  return __builtin_convertvector(__builtin_convertvector(with_sign, Shorts), Chars);
}

INLINE Chars from_floats(E4M3, Floats x) { return to_fp8<3, 7>(x, 448); }
INLINE Chars from_floats(E5M2, Floats x) { return to_fp8<2, 15>(x, 57344); }

template <typename Fp8, typename T>
void encode_elements(void* to, const void* from, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i += kWidth) {
    const Floats x = load_floats(static_cast<const T*>(from) + i, count - i);
    save_first(static_cast<Fp8*>(to) + i, from_floats(Fp8{}, x / scale), count - i);
  }
}

// Kernels::encode.
template <typename = void>
void encode_fp8(DType dtype, CacheFormat format, void* to, const void* from, int64_t count,
                float scale) {
  with_dtype(dtype, [&](auto wide) {
    return with_fp8(format,
                    [](auto fp8) { return encode_elements<decltype(fp8), decltype(wide)>; });
  })(to, from, count, scale);
}

}  // namespace
}  // namespace paged_attention::cpu
