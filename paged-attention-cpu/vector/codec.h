// How a vector of the cache is multiplied with factors: a query's channels, or keys' weights.
//
// A codec decodes a Raw vector into kParts operands. Elements keep to their
// lane: part 0 gets the first elements of each, part 1 the next, and so on. Where Raw is half as
// wide as an operand, each of its lanes spreads over two.
#pragma once

#include "vector/convert.h"

namespace paged_attention::cpu {
namespace {

// The two fp8 formats as float16. Processors convert that fast, subnormals included.
INLINE void to_float16(E5M2, HalfBytes x, HalfBytes* out) { interleave(HalfBytes{}, x, out); }

// Gives 1/256 of the value. The exponent gains a top bit, which is set for NaN alone.
INLINE void to_float16(E4M3, HalfBytes x, HalfBytes* out) {
  using Signed = int8_t __attribute__((vector_size(sizeof(HalfBytes))));
  using Halves = uint16_t __attribute__((vector_size(sizeof(HalfBytes))));
  interleave(x ^ ((x + 1) & 0x80), (HalfBytes)((Signed)x < 0), out);
  UNROLL for (int i = 0; i < 2; ++i) out[i] = (HalfBytes)((Halves)out[i] << 7);
}

// A vector layer may have a faster overload.
template <typename Fp8>
INLINE void widen(Fp8, HalfBytes x, Floats* out) {
  HalfBytes halves[2];
  to_float16(Fp8{}, x, halves);
  widen(Float16{}, halves[0], out);
  widen(Float16{}, halves[1], out + sizeof(HalfBytes) / 2 / kWidth);
}

// Widens the cache to float32, and multiplies in float32.
template <typename T>
struct FloatCodec {
  using Element = T;
  using Factor = float;
  static constexpr bool kFullWidth = std::is_same_v<T, float> || std::is_same_v<T, BFloat16>;
  using Raw = std::conditional_t<kFullWidth, Bytes, HalfBytes>;
  using Operand = Floats;
  using Sum = Floats;
  static constexpr int kParts = sizeof(Raw) / sizeof(T) / kWidth;
  static constexpr float kUnit = std::is_same_v<T, E4M3> ? 256 : 1;  // what a decoded 1 stands for
  static constexpr int kDepth = 1;  // the factors in 32 bits, whose products join one sum
  static constexpr int kValueParts = kParts;

  static INLINE void decode(Raw x, Floats* parts) {
    if constexpr (sizeof(T) == 4) {
      parts[0] = (Floats)x;
    } else {
      widen(T{}, x, parts);
    }
  }

  // From the same channels of kDepth values, operands whose lanes are channels.
  static INLINE void decode_values(const Raw* x, Floats* parts) { decode(x[0], parts); }

  static INLINE Floats accumulate(Floats part, Bytes factors, Floats sum) {
    return multiply_add(part, (Floats)factors, sum);
  }

  // e^x for x of at most 0, as accurate as a factor needs.
  static INLINE Floats weight(Floats x) { return exp_of_negative(x); }

  static INLINE Floats to_factors(Floats x) { return x; }

  // In each lane, the factors that kDepth vectors have there.
  static INLINE Floats to_word(const Floats* x) { return x[0]; }
};

// From each vector in turn, the 16-bit values in the lower or upper half of each lane.
template <bool Upper>
struct AlternateHalves {
  static constexpr int source(int i) {
    return i % 2 * 2 * kWidth + i / 8 * 8 + Upper * 4 + i % 8 / 2;
  }
};

// Multiplies pairs of bfloat16 into float32 sums, with the instructions in `Pairs`.
template <typename Pairs>
struct PairCodec : Pairs {
  using Element = BFloat16;
  using Factor = BFloat16;
  using Raw = Bytes;
  using Operand = Bytes;
  using Sum = Floats;
  static constexpr int kParts = 1;
  static constexpr float kUnit = 1;
  static constexpr int kDepth = 2;
  static constexpr int kValueParts = 2;

  static INLINE void decode(Bytes x, Bytes* parts) { parts[0] = x; }

  // The channels come in the order in which FloatCodec widens them.
  static INLINE void decode_values(const Bytes* x, Bytes* parts) {
    using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
    parts[0] = (Bytes)shuffle<AlternateHalves<false>>((Halves)x[0], (Halves)x[1]);
    parts[1] = (Bytes)shuffle<AlternateHalves<true>>((Halves)x[0], (Halves)x[1]);
  }

  static INLINE Floats weight(Floats x) { return exp_for_bfloat16(x); }

  // Ties round up. A NaN may be lost, but the sum of the weights keeps it.
  static INLINE Floats to_word(const Floats* x) {
    return (Floats)join_upper_halves((Bits)x[0] + 0x8000, (Bits)x[1] + 0x8000);
  }
};

// A codec with the same factors, which it takes in their natural order.
template <typename Codec>
using InOrder = std::conditional_t<Codec::kDepth == 2, Codec, FloatCodec<float>>;

// The bytes and lanes of a cache vector. In paged K each lane is a key.
template <typename Codec>
constexpr int kRawBytes = sizeof(typename Codec::Raw);
template <typename Codec>
constexpr int kRawLanes = kRawBytes<Codec> / 16;

// The elements of a cache vector.
template <typename Codec>
constexpr int kStepElements = kRawBytes<Codec> / sizeof(typename Codec::Element);

// The elements that a part takes from each lane.
template <typename Codec>
constexpr int kPartElements = 16 / sizeof(typename Codec::Element) / Codec::kParts;

// The floats of a step that stay together when its elements are put in the order of the operands.
template <typename Codec>
constexpr int kTogether = Codec::kParts == 1 ? kWidth : std::min(kWidth, kPartElements<Codec>);

// Where element `i` of a step lies among its operands.
template <typename Codec>
constexpr int operand_index(int i) {
  constexpr int kRun = kPartElements<Codec>;
  const int part = i / kRun % Codec::kParts, lane = i / kRun / Codec::kParts;
  return (part * kRawLanes<Codec> + lane) * kRun + i % kRun;
}

// Replaces `count` floats, a whole number of steps, with the factors of map(float), in the order
// of the operands.
template <typename Codec, typename Map>
INLINE void rewrite_as_factors(float* floats, int count, Map map) {
  constexpr int kBytes = sizeof(typename Codec::Factor), kStep = kStepElements<Codec>;
  for (int step = 0; step < count; step += kStep) {
    decltype(Codec::to_factors(Floats{})) factors[kStep / kWidth];
    UNROLL for (int i = 0; i < kStep; i += kWidth) {
      factors[i / kWidth] = Codec::to_factors(map(load<Floats>(floats + step + i)));
    }
    UNROLL for (int i = 0; i < kStep; i += kTogether<Codec>) {
      std::memcpy(reinterpret_cast<char*>(floats) + (step + operand_index<Codec>(i)) * kBytes,
                  reinterpret_cast<const char*>(&factors[i / kWidth]) + i % kWidth * kBytes,
                  kTogether<Codec> * kBytes);
    }
  }
}

// The reverse, for sums that took the order and the unit of a FloatCodec's operands.
template <typename Codec>
INLINE void restore_order(float* sums, int count) {
  constexpr int kStep = kStepElements<Codec>;
  for (float* step = sums; Codec::kParts > 1 && step < sums + count; step += kStep) {
    Quad quads[kStep / 4];
    UNROLL for (int i = 0; i < kStep; i += 4) quads[i / 4] =
        load<Quad>(step + operand_index<Codec>(i));
    UNROLL for (int i = 0; i < kStep; i += 4) save(step + i, quads[i / 4] * Codec::kUnit);
  }
}

// The rows' queries as factors, each in the room of a padded row of floats.
template <typename Codec>
NOINLINE void load_queries(const AttentionParams& p, const RowState* rows, int count, float* to) {
  const int channels = key_channels(p);
  for (int r = 0; r < count; ++r, to += channels) {
    widen_row(p.dtype, to, rows[r].query, p.cache.key_size);
    if constexpr (Codec::kParts > 1 || Codec::kDepth > 1) {
      rewrite_as_factors<Codec>(to, channels, [&](Floats x) ALWAYS { return x; });
    }
  }
}

}  // namespace
}  // namespace paged_attention::cpu
