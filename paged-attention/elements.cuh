// The types that tensors store. Each can widen the elements of a 32-bit word to floats, which are
// the stored values divided by its unit().
#pragma once

#include "cuda_compat.h"
#include "kernel_api.h"

namespace paged_attention::gpu {

struct Float32 {
  using Bits = uint32_t;
  static constexpr int kBytes = 4;
  static GPU_FUNCTION float unit() { return 1; }
  static GPU_FUNCTION float widen(Bits bits) { return float_of(bits); }
  static GPU_FUNCTION Bits narrow(float value) { return bits_of(value); }
  static GPU_FUNCTION void unpack(uint32_t word, float* values) { values[0] = widen(word); }
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr int kBytes = 2;
  static GPU_FUNCTION float unit() { return 1; }
  static GPU_FUNCTION float widen(Bits bits) { return half_to_float(bits); }
  static GPU_FUNCTION Bits narrow(float value) { return float_to_half(value); }
  static GPU_FUNCTION void unpack(uint32_t word, float* values) {
    values[0] = widen(Bits(word));
    values[1] = widen(Bits(word >> 16));
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr int kBytes = 2;
  static GPU_FUNCTION float unit() { return 1; }
  static GPU_FUNCTION float widen(Bits bits) { return float_of(uint32_t(bits) << 16); }
  static GPU_FUNCTION Bits narrow(float value) {
    const uint32_t bits = bits_of(value);
    return value != value ? 0x7FC0 : Bits((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
  static GPU_FUNCTION void unpack(uint32_t word, float* values) {
    values[0] = float_of(word << 16);
    values[1] = float_of(word & 0xFFFF0000);
  }
};

// Every fp8 number is a float16, so that is the way out of both formats.
template <typename Format>
struct Float8 {
  static constexpr int kBytes = 1;
  static GPU_FUNCTION void unpack(uint32_t word, float* values) {
    Float16::unpack(Format::halves(word, 0), values);
    Float16::unpack(Format::halves(word, 1), values + 2);
  }
};

struct E5M2 : Float8<E5M2> {
  static GPU_FUNCTION float unit() { return 1; }
  static GPU_FUNCTION uint32_t halves(uint32_t word, int pair) { return spread_bytes(word, pair); }
};

struct E4M3 : Float8<E4M3> {
  // Without an instruction the bits move into place, and the exponent keeps its bias of 7 or 8.
  static GPU_FUNCTION float unit() { return converts_e4m3() ? 1 : e4m3_is_fnuz() ? 128 : 256; }

  static GPU_FUNCTION uint32_t halves(uint32_t word, int pair) {
    if (converts_e4m3()) return convert_e4m3_pair(uint16_t(word >> 16 * pair));
    const uint32_t spread = spread_bytes(word, pair);
    const uint32_t sign = spread & 0x80008000, magnitude = spread >> 1 & 0x3F803F80;
    if (e4m3_is_fnuz()) {
      // NaN is the sign alone: any other magnitude carries into the sign's place.
      const uint32_t nan = sign & ~(magnitude + 0x7F807F80);
      return sign | magnitude | (nan - (nan >> 8));
    }
    // NaN is the largest magnitude, the only one to carry into the exponent's top bit.
    return sign | magnitude | ((magnitude + 0x00800080) & 0x40004000);
  }
};

// Elements in 16 bytes: the key cache's x.
template <typename Element>
constexpr int kPackOf = sizeof(Chunk) / Element::kBytes;

GPU_FUNCTION Chunk chunk_of(const float* values) {
  return {bits_of(values[0]), bits_of(values[1]), bits_of(values[2]), bits_of(values[3])};
}

// Outside the main loops the dtype is a run-time argument, since templates cost build time.
// Loads elements `index(i)`, or zero where `wanted(i)` is false, with all loads in flight at once.
template <int kCount, typename Wanted, typename Index>
GPU_FUNCTION void load_floats(const void* base, DType dtype, float (&values)[kCount], Wanted wanted,
                              Index index) {
  if (dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = wanted(i) ? load<float>(static_cast<const float*>(base) + index(i)) : 0;
    }
    return;
  }
  uint32_t bits[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    bits[i] = wanted(i) ? load<uint16_t>(static_cast<const uint16_t*>(base) + index(i)) : 0;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = dtype == DType::kFloat16 ? Float16::widen(bits[i]) : BFloat16::widen(bits[i]);
  }
}

GPU_FUNCTION void store_float(void* base, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFloat32) return store<float>(static_cast<float*>(base) + index, value);
  store<uint16_t>(static_cast<uint16_t*>(base) + index,
                  dtype == DType::kFloat16 ? Float16::narrow(value) : BFloat16::narrow(value));
}

GPU_FUNCTION float load_scale(const Scale& scale, uint32_t kv_head) {
  const float* const memory = static_cast<const float*>(scale.memory.data);
  return memory ? load<float>(memory + kv_head * scale.head_stride) : scale.value;
}

}  // namespace paged_attention::gpu
