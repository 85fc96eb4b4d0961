// What the C++ from ptx.py calls, beside the emulator's own functions.
#pragma once

#include "cuda_compat.h"

using namespace emulator;
using namespace paged_attention::gpu;

inline void require(bool supported, int line) {
  if (!supported)
    fail("the translator does not know these operands, at line " + std::to_string(line));
}

// bfi: `base` with `count` bits from `first` on taken from `field`.
template <typename T>
T insert_bits(T field, T base, T first, T count) {
  for (T i = 0; i < (count & 0xFF) && (first & 0xFF) + i < 8 * sizeof(T); ++i) {
    const T bit = T(1) << ((first & 0xFF) + i);
    base = field >> i & 1 ? base | bit : base & ~bit;
  }
  return base;
}

// prmt: each nibble of `selector` picks a byte of both words, or with its top bit that byte's sign.
inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint8_t byte = (uint64_t(high) << 32 | low) >> 8 * (selector & 7);
    result |= uint32_t(selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}
