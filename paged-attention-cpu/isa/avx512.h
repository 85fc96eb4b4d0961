// The vector layer for AVX-512 F, BW, DQ and VL. baseline.h says what each function does.
#pragma once

#include "isa/x86.h"

namespace paged_attention::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kRowsForFourVectors = 4;
constexpr int kPanelVectors = 3;
constexpr int kRegisterColumns = 8;

using Floats = float __attribute__((vector_size(64)));
using Quad = float __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(64)));
using HalfBytes = uint8_t __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(64)));
using Shorts = uint16_t __attribute__((vector_size(32)));

INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

INLINE Quad add_lanes(Floats x) {
  const __m256 half = _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

INLINE Quad max_lanes(Floats x) {
  const __m256 half = _mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
  return _mm_max_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
}

INLINE Floats fold_pair(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xEE);
}

INLINE Floats fold_pairs(Floats ab, Floats cd) {
  return _mm512_shuffle_ps(ab, cd, 0x88) + _mm512_shuffle_ps(ab, cd, 0xDD);
}

template <int Tokens>
INLINE auto in_token_order(Floats x) {
  if constexpr (Tokens == 2) {
    const __m512i order = _mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    const __m512 halves = _mm512_permutexvar_ps(order, x);
    return _mm512_castps512_ps256(halves) + _mm512_extractf32x8_ps(halves, 1);
  } else {
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_permutexvar_ps(order, x);
  }
}

template <int Size, int Piece>
INLINE auto gather(const char* const* pieces, int64_t offset) {
  if constexpr (Size < 64) {
    return gather_short<Size, Piece>(pieces, offset);
  } else if constexpr (Piece == 64) {
    return _mm512_loadu_si512(pieces[0] + offset);
  } else {
    const __m256i low = gather_short<32, Piece>(pieces, offset);
    const __m256i high = gather_short<32, Piece>(pieces + 32 / Piece, offset);
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
  }
}

template <int Size>
INLINE Bytes broadcast(const char* from) {
  if constexpr (Size == 16) {
    return (Bytes)_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  } else {
    return (Bytes)_mm512_broadcast_f64x4(_mm256_loadu_pd(reinterpret_cast<const double*>(from)));
  }
}

INLINE void widen(BFloat16, Bytes x, Floats* out) {
  out[0] = (Floats)_mm512_unpacklo_epi16(_mm512_setzero_si512(), (__m512i)x);
  out[1] = (Floats)_mm512_unpackhi_epi16(_mm512_setzero_si512(), (__m512i)x);
}

INLINE void widen(Float16, HalfBytes x, Floats* out) { out[0] = _mm512_cvtph_ps((__m256i)x); }

INLINE void interleave(HalfBytes low, HalfBytes high, HalfBytes* out) {
  out[0] = (HalfBytes)_mm256_unpacklo_epi8((__m256i)low, (__m256i)high);
  out[1] = (HalfBytes)_mm256_unpackhi_epi8((__m256i)low, (__m256i)high);
}

INLINE Bits zero_extend(Shorts x) { return (Bits)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Floats from_float16(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Shorts to_float16(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

}  // namespace
}  // namespace paged_attention::cpu
