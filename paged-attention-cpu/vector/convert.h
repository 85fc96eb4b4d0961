// Conversions that keep the elements in order, and shuffles, in the compiler's own vector types.
#pragma once

#include "vector/math.h"

namespace paged_attention::cpu {
namespace {

// One element for each float of a vector. So is Shorts, which the layer defines.
using Chars = uint8_t __attribute__((vector_size(kWidth)));
using SignedChars = int8_t __attribute__((vector_size(kWidth)));

template <typename T>
using Elements =
    std::conditional_t<sizeof(T) == 4, Floats, std::conditional_t<sizeof(T) == 2, Shorts, Chars>>;

INLINE Floats to_floats(float, Floats x) { return x; }
INLINE Floats to_floats(Float16, Shorts x) { return from_float16(x); }
INLINE Floats to_floats(BFloat16, Shorts x) { return (Floats)(zero_extend(x) << 16); }

INLINE Floats to_floats(E5M2, Chars x) {
  return from_float16(__builtin_convertvector(x, Shorts) << 8);
}

// By way of a float16 of 1/256 the value, whose exponent has its top bit set for NaN alone.
INLINE Floats to_floats(E4M3, Chars x) {
  const Shorts halves = __builtin_convertvector((SignedChars)x, Shorts) << 7;
  return from_float16(halves ^ ((halves + 0x80) & 0x4000)) * 256.0f;
}

INLINE Floats from_floats(float, Floats x) { return x; }
INLINE Shorts from_floats(Float16, Floats x) { return to_float16(x); }

// Rounded to nearest even, in the upper half of each lane.
INLINE Bits rounded_to_bfloat16(Floats x) {
  const Bits bits = (Bits)x;
  return x == x ? bits + 0x7FFF + (bits >> 16 & 1) : Bits{} + 0x7FC00000;
}

INLINE Shorts from_floats(BFloat16, Floats x) {
  return __builtin_convertvector(rounded_to_bfloat16(x) >> 16, Shorts);
}

// A vector of the first `count` elements at `from`, and then zeros.
template <typename T>
INLINE Floats load_floats(const T* from, int64_t count = kWidth) {
  Elements<T> x{};
  if (count >= kWidth) return to_floats(T{}, load<Elements<T>>(from));
  if (count > 0) std::memcpy(&x, from, count * sizeof(T));
  return to_floats(T{}, x);
}

// Saves the first `count` elements of `x`, or all.
template <typename T, typename Vector>
INLINE void save_first(T* to, Vector x, int64_t count) {
  if (count >= int64_t{sizeof(x) / sizeof(T)}) return save(to, x);
  std::memcpy(to, &x, count * sizeof(T));
}

// Fills a padded row of floats, with zeros from `count` on.
[[maybe_unused]] NOINLINE void widen_row(DType dtype, float* to, const void* from, int count) {
  const auto widen_from = [&](const auto* elements) ALWAYS {
    for (int i = 0; i < padded_channels(count); i += kWidth) {
      save(to + i, load_floats(elements + i, count - i));
    }
  };
  if (dtype == DType::kBFloat16) return widen_from(static_cast<const BFloat16*>(from));
  if (dtype == DType::kFloat16) return widen_from(static_cast<const Float16*>(from));
  widen_from(static_cast<const float*>(from));
}

// Kernels::narrow.
template <typename = void>
void narrow_row(DType dtype, void* to, const float* from, int count, float factor) {
  const auto narrow_to = [&](auto* elements) ALWAYS {
    using T = std::remove_pointer_t<decltype(elements)>;
    for (int i = 0; i < count; i += kWidth) {
      save_first(elements + i, from_floats(T{}, load<Floats>(from + i) * factor), count - i);
    }
  };
  if (dtype == DType::kBFloat16) return narrow_to(static_cast<BFloat16*>(to));
  if (dtype == DType::kFloat16) return narrow_to(static_cast<Float16*>(to));
  narrow_to(static_cast<float*>(to));
}

// Element i of the result is element Pattern::source(i) of a and b, side by side.
template <typename Pattern, typename Vector, int... Index>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, Index...>) {
  return SHUFFLE(a, b, Pattern::source(Index)...);
}

template <typename Pattern, typename Vector>
INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>{});
}

struct UpperHalves {
  static constexpr int source(int i) { return i % 2 * 2 * kWidth + (i | 1); }
};

// In each lane, the upper half of `a` and then that of `b`.
INLINE Bits join_upper_halves(Bits a, Bits b) {
  using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
  return (Bits)shuffle<UpperHalves>((Halves)a, (Halves)b);
}

// In each lane, `a` and then `b` in 16 bits each.
INLINE Bits to_pair(Float16, Floats a, Floats b) {
  return zero_extend(to_float16(a)) | zero_extend(to_float16(b)) << 16;
}

INLINE Bits to_pair(BFloat16, Floats a, Floats b) {
  return join_upper_halves(rounded_to_bfloat16(a), rounded_to_bfloat16(b));
}

// From each vector in turn, its even or odd runs of `Run` floats.
template <int Run, bool Odd>
struct AlternateRuns {
  static constexpr int source(int i) { return (i & Run ? kWidth + i - Run : i) + Odd * Run; }
};

// Swaps the corners of each 2 x 2 arrangement of squares, for every size of square.
template <int Run = 1>
INLINE void transpose(Floats (&x)[kWidth]) {
  UNROLL for (int i = 0; i < kWidth; ++i) {
    if (i & Run) continue;
    const Floats a = x[i], b = x[i + Run];
    x[i] = shuffle<AlternateRuns<Run, false>>(a, b);
    x[i + Run] = shuffle<AlternateRuns<Run, true>>(a, b);
  }
  if constexpr (2 * Run < kWidth) transpose<2 * Run>(x);
}

// Kernels::transpose.
[[maybe_unused]] NOINLINE void transpose(float* to, int to_stride, const float* from,
                                         int from_stride, int rows, int columns) {
  for (int i = 0; i < rows; i += kWidth) {
    for (int j = 0; j < columns; j += kWidth) {
      Floats square[kWidth];
      const float* source = from + i * from_stride + j;
      UNROLL for (int k = 0; k < kWidth; ++k, source += from_stride) square[k] =
          load<Floats>(source);
      transpose(square);
      float* destination = to + j * to_stride + i;
      UNROLL for (int k = 0; k < kWidth; ++k, destination += to_stride)
          save(destination, square[k]);
    }
  }
}

}  // namespace
}  // namespace paged_attention::cpu
