// The two products of attention over keys whose channels lie together, for a few rows that share
// a KV head.
#pragma once

#include "decode/registers.h"

namespace paged_attention::cpu {
namespace {

// One head of some keys or values.
struct Lines {
  const char* const* starts;     // of each, for KV head 0
  const char* const* ahead;      // for each, one to prefetch
  int count;                     // a multiple of four
  int64_t offset, ahead_offset;  // of this head, in bytes
  int bytes;                     // of one head
};

// A vector of which only the first `bytes` may be read. The other lanes are zero.
template <typename Raw>
INLINE Raw load_lanes(const char* from, int bytes) {
  static constexpr char kZeros[16] = {};
  const char* lanes[sizeof(Raw) / 16];
  UNROLL for (int i = 0; i < int{sizeof(Raw)}; i += 16) lanes[i / 16] =
      i < bytes ? from + i : kZeros;
  return (Raw)gather<sizeof(Raw), 16>(lanes, 0);
}

// logits[r][t] = scale * dot(queries[r], K[t]). The queries are in the order of Codec's operands.
template <typename Codec, int Rows>
NOINLINE void multiply_flash_keys(const Lines& keys, const float* queries, int query_stride,
                                  float scale, float* logits) {
  using Raw = typename Codec::Raw;
  constexpr int kVectors = vectors_for(Rows), kSize = sizeof(Raw);
  const auto multiply = [&](auto& sums, unsigned first) ALWAYS {
    const char* lines[kVectors];
    const char* ahead[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      lines[v] = keys.starts[first + v] + keys.offset;
      ahead[v] = keys.ahead[first + v] + keys.ahead_offset;
    }
    const char* query = reinterpret_cast<const char*>(queries);
    const auto add_step = [&](int64_t at, auto read) ALWAYS {
      UNROLL for (int v = 0; v < kVectors; ++v) prefetch<1, 2>(ahead[v] + at);
      accumulate<Codec>(
          sums, [&](int v) ALWAYS { return read(lines[v] + at); },
          [&](int r, int part) ALWAYS {
            return load<Bytes>(query + r * query_stride * sizeof(float) + part * sizeof(Bytes));
          });
      query += Codec::kParts * sizeof(Bytes);
    };
    int64_t at = 0;
    for (; at + kSize <= keys.bytes; hide(at += kSize)) {
      add_step(at, [&](const char* from) ALWAYS { return load<Raw>(from); });
    }
    if (kSize > 16 && at < keys.bytes) {
      add_step(at, [&](const char* from) ALWAYS { return load_lanes<Raw>(from, keys.bytes - at); });
    }
  };
  const auto finish = [&](int r, unsigned first, Floats dots) ALWAYS {
    save(logits + r * kFlashTileKeys + first, add_lanes(dots) * (scale * Codec::kUnit));
  };
  dot_products<Rows>(keys.count, multiply, finish);
}

// totals[r] += weights[r][t] * V[t], for `Vectors` of the cache from byte `at` of each value on.
template <typename Codec, int Rows, int Vectors, typename Read>
INLINE void add_channels(const Lines& values, int at, const float* weights, Sums totals,
                         Read read) {
  constexpr int kSize = sizeof(typename Codec::Raw), kSums = Vectors * Codec::kValueParts;
  const int64_t offset = values.offset + at, ahead_offset = values.ahead_offset + at;
  Floats sums[Rows][kSums] = {};
  for (int64_t t = 0; t < values.count; hide(t += Codec::kDepth)) {
    typename Codec::Operand parts[kSums];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      typename Codec::Raw lines[Codec::kDepth];
      UNROLL for (int i = 0; i < Codec::kDepth; ++i) {
        lines[i] = read(values.starts[t + i] + offset + v * kSize);
        if (v * kSize % 64 == 0) prefetch<1, 2>(values.ahead[t + i] + ahead_offset + v * kSize);
      }
      Codec::decode_values(lines, parts + v * Codec::kValueParts);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const auto weight =
          (Bytes)splat(load<float>(weights + r * kFlashTileKeys + t / Codec::kDepth));
      UNROLL for (int s = 0; s < kSums; ++s) sums[r][s] =
          Codec::accumulate(parts[s], weight, sums[r][s]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    float* total = totals[r].values() + at / sizeof(typename Codec::Element);
    UNROLL for (int s = 0; s < kSums; ++s, total += kWidth) {
      save(total, load<Floats>(total) + sums[r][s]);
    }
  }
}

// totals[r] += the sum of weights[r][t] * V[t]. The totals are in the order in which the cache's
// elements are widened, and count in its units.
template <typename Codec, int Rows>
NOINLINE void multiply_flash_values(const Lines& values, const float* weights, Sums totals) {
  using Raw = typename Codec::Raw;
  constexpr int kVectors = std::max(1, vectors_for(Rows) / Codec::kValueParts), kSize = sizeof(Raw);
  int at = 0;
  for (; at + kVectors * kSize <= values.bytes; hide(at += kVectors * kSize)) {
    add_channels<Codec, Rows, kVectors>(values, at, weights, totals,
                                        [&](const char* from) ALWAYS { return load<Raw>(from); });
  }
  for (; kVectors * kSize > 16 && at < values.bytes; hide(at += kSize)) {
    add_channels<Codec, Rows, 1>(values, at, weights, totals, [&](const char* from) ALWAYS {
      return load_lanes<Raw>(from, values.bytes - at);
    });
  }
}

}  // namespace
}  // namespace paged_attention::cpu
