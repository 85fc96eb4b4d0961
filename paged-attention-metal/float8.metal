// The cache's element: the compute dtype, e4m3fn or e5m2, as CONFIG_FORMAT says.
#pragma once

#include "utils.metal"

#define FORMAT_NATIVE 0
#define FORMAT_E4M3 1
#define FORMAT_E5M2 2

#if CONFIG_FORMAT == FORMAT_NATIVE
typedef Element Stored;
#else
typedef uchar Stored;
#endif

// What stored_value() leaves out, for its caller to fold into a scale.
constant constexpr float kStoredUnit = CONFIG_FORMAT == FORMAT_E4M3 ? 256.0f : 1.0f;

template <uint kWords>
ALWAYS_INLINE void load_words(device const uchar* from, thread uint* words) {
  if (kWords == 2) {
    const uint2 loaded = reinterpret_cast<device const uint2*>(from)[0];
    words[0] = loaded.x;
    words[1] = loaded.y;
  }
  UNROLLED for (uint i = 0; i + 4 <= kWords; i += 4) {
    const uint4 loaded = reinterpret_cast<device const uint4*>(from)[i / 4];
    words[i] = loaded.x;
    words[i + 1] = loaded.y;
    words[i + 2] = loaded.z;
    words[i + 3] = loaded.w;
  }
}

// Element `i` of the memory that was loaded into `words`, divided by kStoredUnit.
ALWAYS_INLINE float stored_value(thread const uint* words, uint i) {
#if CONFIG_FORMAT == FORMAT_NATIVE
  constexpr uint kPerWord = 4 / sizeof(Stored);
  return to_float(Element(words[i / kPerWord] >> (i % kPerWord * 16)));
#else
  // Two bytes at a time move to the top of a half each, which is all that e5m2 needs.
  uint halves = (words[i / 4] << (i % 2 == 0 ? 8 : 0)) & 0xff00ff00u;
#if CONFIG_FORMAT == FORMAT_E4M3
  // The exponent gains a leading zero. Only NaN's magnitude carries into that bit, and so becomes
  // a half's NaN.
  const uint magnitudes = (halves & 0x7f007f00u) >> 1;
  halves = (halves & 0x80008000u) | magnitudes | ((magnitudes + 0x00800080u) & 0x40004000u);
#endif
  return float(as_type<half>(ushort(halves >> (i % 4 / 2 * 16))));
#endif
}

// Rounds to nearest even and saturates. Integer arithmetic keeps that true under any math mode.
ALWAYS_INLINE uchar encode_fp8(float value) {
  constexpr uint kMantissaBits = CONFIG_FORMAT == FORMAT_E4M3 ? 3 : 2;
  constexpr uint kLargest = CONFIG_FORMAT == FORMAT_E4M3 ? 0x43e00000u : 0x47600000u;  // 448, 57344
  constexpr uint kFirstNormal = CONFIG_FORMAT == FORMAT_E4M3 ? 121 : 113;  // as a float's exponent

  const uint bits = as_type<uint>(value);
  const uint sign_bit = (bits >> 24) & 0x80u;
  if ((bits & 0x7fffffffu) > 0x7f800000u) return uchar(sign_bit | 0x7fu);

  uint magnitude = metal::min(bits & 0x7fffffffu, kLargest);
  uint dropped = 23 - kMantissaBits;
  const uint exponent = magnitude >> 23;
  if (exponent >= kFirstNormal) {
    magnitude -= (kFirstNormal - 1) << 23;
  } else {
    magnitude = (magnitude & 0x7fffffu) | 0x800000u;
    dropped = metal::min(dropped + kFirstNormal - exponent, 25u);
  }
  const uint rounding = (1u << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1u);
  return uchar(sign_bit | ((magnitude + rounding) >> dropped));
}

ALWAYS_INLINE Stored to_stored(Element element, float scale) {
  return CONFIG_FORMAT == FORMAT_NATIVE ? Stored(element)
                                        : Stored(encode_fp8(to_float(element) / scale));
}

ALWAYS_INLINE float read_scale(ScaleSource source, device const float* memory, int kv_head) {
  if (source.head_stride >= 0) return memory[kv_head * source.head_stride];
  return source.value;
}
