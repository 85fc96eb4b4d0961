// The vector layer for NEON. baseline.h says what each function does.
#pragma once

#include "isa/target.h"

namespace paged_attention::cpu {
namespace {

constexpr int kLanes = 1;
constexpr int kRowsForFourVectors = 4;
constexpr int kPanelVectors = 3;
constexpr int kRegisterColumns = 8;

using Floats = float32x4_t;
using Quad = float32x4_t;
using Bytes = uint8x16_t;
using HalfBytes = Bytes;
using Bits = uint32_t __attribute__((vector_size(16)));
using Shorts = uint16_t __attribute__((vector_size(8)));

INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }

INLINE Quad add_lanes(Floats x) { return x; }
INLINE Quad max_lanes(Floats x) { return x; }

INLINE Floats fold_pair(Floats a, Floats b) { return vpaddq_f32(a, b); }
INLINE Floats fold_pairs(Floats ab, Floats cd) { return vpaddq_f32(ab, cd); }

template <int Tokens>
INLINE Floats in_token_order(Floats x) {
  return x;
}

template <int Size, int Piece>
INLINE Bytes gather(const char* const* pieces, int64_t offset) {
  const auto* first = reinterpret_cast<const uint8_t*>(pieces[0] + offset);
  if constexpr (Piece == Size) {
    return vld1q_u8(first);
  } else {
    const auto* second = reinterpret_cast<const uint8_t*>(pieces[1] + offset);
    return vcombine_u8(vld1_u8(first), vld1_u8(second));
  }
}

template <int Size>
INLINE Bytes broadcast(const char* from) {
  return gather<Size, Size>(&from, 0);
}

// Zips, since most cores run them on twice as many pipes as the widening shifts.
INLINE void widen(BFloat16, Bytes x, Floats* out) {
  out[0] = vreinterpretq_f32_u16(vzip1q_u16(vdupq_n_u16(0), vreinterpretq_u16_u8(x)));
  out[1] = vreinterpretq_f32_u16(vzip2q_u16(vdupq_n_u16(0), vreinterpretq_u16_u8(x)));
}

INLINE void widen(Float16, Bytes x, Floats* out) {
  out[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u8(x)));
  out[1] = vcvt_high_f32_f16(vreinterpretq_f16_u8(x));
}

INLINE void interleave(Bytes low, Bytes high, Bytes* out) {
  out[0] = vzip1q_u8(low, high);
  out[1] = vzip2q_u8(low, high);
}

INLINE Bits zero_extend(Shorts x) { return (Bits)vmovl_u16((uint16x4_t)x); }
INLINE Floats from_float16(Shorts x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Shorts to_float16(Floats x) { return (Shorts)vcvt_f16_f32(x); }

}  // namespace
}  // namespace paged_attention::cpu
