// The vector layer in the compiler's own vector types, which is SSE2 on x86-64.
//
// Its comments state what every layer provides. A vector is kLanes lanes of 16 bytes.
#pragma once

#include "isa/target.h"

namespace paged_attention::cpu {
namespace {

constexpr int kLanes = 1;

// Up to this many rows, the sums over four cache vectors are best kept in registers at once.
constexpr int kRowsForFourVectors = 1;

// The sums that the prefill kernel keeps in registers: vectors of rows, times columns.
constexpr int kPanelVectors = 2;
constexpr int kRegisterColumns = 4;

using Floats = float __attribute__((vector_size(16)));
using Quad = Floats;  // one lane of floats
using Bytes = uint8_t __attribute__((vector_size(16)));
using HalfBytes = Bytes;  // what float16 is widened from: half a vector, but at least a lane
using Bits = uint32_t __attribute__((vector_size(16)));
using Shorts = uint16_t __attribute__((vector_size(8)));
using Halves = uint16_t __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));

INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

// NaN if `b` is. If only `a` is NaN, either may come back.
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// The sum and the maximum of the lanes.
INLINE Quad add_lanes(Floats x) { return x; }
INLINE Quad max_lanes(Floats x) { return x; }

// Each lane of fold_pairs(fold_pair(a, b), fold_pair(c, d)) holds the sum of a's four floats in
// that lane, then those of b, c and d.
INLINE Floats fold_pair(Floats a, Floats b) {
  return SHUFFLE(a, b, 0, 1, 4, 5) + SHUFFLE(a, b, 2, 3, 6, 7);
}

INLINE Floats fold_pairs(Floats ab, Floats cd) {
  return SHUFFLE(ab, cd, 0, 2, 4, 6) + SHUFFLE(ab, cd, 1, 3, 5, 7);
}

// From the fold of four vectors, each with `Tokens` tokens side by side, the 4 x Tokens sums.
template <int Tokens>
INLINE Floats in_token_order(Floats x) {
  return x;
}

// `Size` bytes from pieces of `Piece` bytes, which lie `offset` past each of `pieces`.
template <int Size, int Piece>
INLINE Bytes gather(const char* const* pieces, int64_t offset) {
  using Pieces = uint64_t __attribute__((vector_size(16)));
  uint64_t words[2];
  UNROLL for (int i = 0; i < Size / Piece; ++i) std::memcpy(words + i, pieces[i] + offset, Piece);
  return (Bytes)Pieces{words[0], words[1]};
}

// The same `Size` bytes over and over: one lane, or two where HalfBytes is half a vector.
template <int Size>
INLINE Bytes broadcast(const char* from) {
  Bytes x;
  std::memcpy(&x, from, Size);
  return x;
}

// Fills as many vectors as the values need. With two, out[0] gets the first half of each lane.
INLINE void widen(BFloat16, Bytes x, Floats* out) {
  const Halves zero{}, halves = (Halves)x;
  out[0] = (Floats)SHUFFLE(zero, halves, 0, 8, 1, 9, 2, 10, 3, 11);
  out[1] = (Floats)SHUFFLE(zero, halves, 4, 12, 5, 13, 6, 14, 7, 15);
}

INLINE void widen(Float16, Bytes x, Floats* out) {
  widen(BFloat16{}, x, out);
  UNROLL for (int i = 0; i < 2; ++i) {
    const Words bits = (Words)out[i], moved = (bits & 0x7FFFFFFF) >> 3;
    const Words subnormal = (Words)((Floats)(moved + (113 << 23)) - 0x1p-14f);
    const Words finite = moved < (1 << 23) ? subnormal : moved + (112 << 23);
    out[i] = (Floats)(finite | ((moved >= (31 << 23)) & kInfinityBits) | (bits & INT32_MIN));
  }
}

// The 16-bit values with these low and high bytes. out[0] gets the first half of each lane.
INLINE void interleave(Bytes low, Bytes high, Bytes* out) {
  out[0] = SHUFFLE(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  out[1] = SHUFFLE(low, high, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

// Conversions that keep the order of the elements.
INLINE Bits zero_extend(Shorts x) { return __builtin_convertvector(x, Bits); }

INLINE Floats from_float16(Shorts x) {
  Floats out[2];
  widen(Float16{}, (Bytes)Halves{x[0], x[1], x[2], x[3]}, out);
  return out[0];
}

INLINE Shorts to_float16(Floats x) {
  Shorts halves;
  for (int i = 0; i < 4; ++i) halves[i] = from_float<Float16>(x[i]).bits;
  return halves;
}

}  // namespace
}  // namespace paged_attention::cpu
