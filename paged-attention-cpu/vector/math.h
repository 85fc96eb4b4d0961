// Vector functions that every layer gets from the few that it defines.
#pragma once

#include "isa/target.h"
// Only here, behind BEGIN_TARGET, so that its templates are compiled for the instruction set.
#include "rules/logits.h"

namespace paged_attention::cpu {
namespace {

constexpr int kVectorBytes = 16 * kLanes;
constexpr int kWidth = 4 * kLanes;  // floats in a vector

template <typename Vector>
INLINE Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}

template <typename Vector>
INLINE void save(void* to, Vector x) {
  std::memcpy(to, &x, sizeof(x));
}

INLINE float sum_of(Floats x) {
  const Quad quad = add_lanes(x);
  return (quad[0] + quad[1]) + (quad[2] + quad[3]);
}

INLINE float max_of(Floats x) {
  const Quad quad = max_lanes(x);
  const float floats[] = {quad[0], quad[1], quad[2], quad[3]};
  return std::max(std::max(floats[0], floats[1]), std::max(floats[2], floats[3]));
}

using Ints = int32_t __attribute__((vector_size(kVectorBytes)));

// e^x = power * (1 + f * series), where power is a power of two, for x from -87 to 0.
struct Exponential {
  Floats power, f, series;
};

INLINE Exponential split_exp(Floats x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the last bits
  const Floats rounded = x * kLog2E + kRounder;
  const Floats f = x * kLog2E + (kRounder - rounded);
  // (2^f - 1) / f for |f| <= 1/2, to a relative error of 5e-7.
  const Floats high = (f * 0.00133240053f + 0.00966620486f) * f + 0.0555052395f;
  return {(Floats)((Bits)rounded << 23), f, (high * f + 0.240223521f) * f + 0.693147136f};
}

// Zero below -76: so small a weight changes no result, and its products would be subnormal, which
// is slow. NaN stays NaN.
INLINE Floats exp_of_negative(Floats x) {
  const Exponential e = split_exp(x);
  return x < splat(-76) ? Floats{} : (e.f * e.series + 1.0f) * e.power;
}

// Within 0.01%, a twentieth of what rounding to bfloat16 may add. It is exact at 0, and zero from
// -88 down, where the power's exponent runs out. NaN stays NaN.
INLINE Floats exp_for_bfloat16(Floats x) {
  const Exponential e = split_exp(maximum(splat(-88), x));
  return (((e.f * 0.0550089309f + 0.242210969f) * e.f + 0.693282928f) * e.f + 1.0f) * e.power;
}

// factor * e^x = power * rest, for x of at most 0. It is exact at 0 and within 0.2% elsewhere,
// which suffices for a weight of 8 bits. NaN stays NaN.
struct RoughExponential {
  Floats power, rest;
};

INLINE RoughExponential rough_exp(Floats x, float factor) {
  const Exponential e = split_exp(maximum(splat(-76), x));
  return {e.power, (e.f * (0.2398640f * factor) + 0.7029418f * factor) * e.f + factor};
}

// From e^x - 1, which keeps its relative accuracy near zero.
INLINE Floats tanh_of(Floats x) {
  const Bits sign = (Bits)x & 0x80000000u;
  const Floats twice = (Floats)((Bits)(x + x) | 0x80000000u);
  const Exponential e = split_exp(maximum(splat(-76), twice));
  const Floats less_one = e.power * e.f * e.series + (e.power - 1.0f);
  return (Floats)((Bits)(less_one / (splat(-2) - less_one)) ^ sign);
}

// What rules/logits.h asks for.
struct VectorMath {
  static INLINE Floats minus_infinity() { return splat(-INFINITY); }
  static INLINE Floats tanh(Floats x) { return tanh_of(x); }
  static INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7FFFFFFF); }
};

INLINE Floats lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Floats>(kNumbers);
}

}  // namespace
}  // namespace paged_attention::cpu
