// The two products of attention over one tile of the paged layout, for a few rows that share a KV
// head. The sums run along the cache's lines and are folded at the end.
#pragma once

#include "decode/registers.h"
#include "decode/streams.h"

namespace paged_attention::cpu {
namespace {

// One tile of one KV head.
struct Slice {
  const Tile& tile;
  int64_t offset;  // of this head, in bytes
  int head_size, block_size;
};

// logits[r][t] = scale * dot(queries[r], K[t]).
template <typename Codec, int Rows>
NOINLINE void multiply_paged_keys(const Slice& keys, const float* queries, float scale,
                                  float (*logits)[kPagedTileKeys], Prefetcher& prefetcher) {
  constexpr int kVectors = vectors_for(Rows), kKeys = kRawLanes<Codec>;
  constexpr int kPack = 16 / sizeof(typename Codec::Element), kPart = kPartElements<Codec>;
  const int64_t head_size = keys.head_size, line_bytes = keys.block_size * 16;
  const auto* first_query = reinterpret_cast<const typename Codec::Factor*>(queries);
  const int64_t query_stride = padded_channels(keys.head_size) * Codec::kDepth;
  const auto multiply = [&](auto& sums, unsigned line) ALWAYS {
    const unsigned start = line * kKeys;
    const char* const* unit = keys.tile.keys + start / kUnitKeys;
    const char* const units[] = {unit[0], unit[kVectors * kKeys > kUnitKeys]};
    int64_t offset = keys.offset + start % kUnitKeys * 16;
    auto streams = prefetcher.take<kVectors * kRawBytes<Codec>>(head_size / size_t{kPack});
    const char* ahead = unit[std::max(1, kVectors * kKeys / kUnitKeys)];
    const auto* query = first_query;
    do {
      streams.step();
      // From the second level to the first. With few rows, memory needs those slots more.
      if (kOutrunsMemory || Rows > 2) prefetch<kVectors * kRawBytes<Codec>, 1>(ahead + offset);
      const auto cache = [&](int v) ALWAYS {
        const int t = v * kKeys;
        return load<typename Codec::Raw>(units[t / kUnitKeys] + offset + t % kUnitKeys * 16);
      };
      accumulate<Codec>(sums, cache, [&](int r, int part) ALWAYS {
        const auto* channels = query + r * query_stride + part * kPart;
        return broadcast<kPart * sizeof(*query)>(reinterpret_cast<const char*>(channels));
      });
      offset += line_bytes;
    } while ((query += kPack) != first_query + head_size);
  };
  const auto finish = [&](int r, unsigned line, Floats dots) ALWAYS {
    save(logits[r] + line * kKeys, in_token_order<kKeys>(dots) * (scale * Codec::kUnit));
  };
  dot_products<Rows>(round_up(keys.tile.end, 4 * kKeys) / kKeys, multiply, finish);
}

// totals[r][d] = totals[r][d] * decays[r] + dot(weights[r], V[d]). The keys of a vector come
// from the blocks in runs of `Run`. `mask` has the bits set of the keys that count: the others
// may be NaN, which a weight of zero does not remove.
template <typename Codec, int Rows, int Run>
NOINLINE void multiply_paged_values(const Slice& values, const float (*weights)[kPagedTileKeys],
                                    const char* mask, const float* decays, Sums totals,
                                    Prefetcher& prefetcher) {
  using Raw = typename Codec::Raw;
  constexpr int kVectors = vectors_for(Rows), kBytes = sizeof(typename Codec::Element);
  constexpr unsigned kStep = kStepElements<Codec>, kPieces = kStep / Run;
  const Tile& tile = values.tile;
  const int64_t line_bytes = values.block_size * kBytes;

  // Only the first and the last step can need the mask.
  const int64_t begin = tile.begin / kStep, end = (tile.end + kStep - 1) / kStep;
  const int64_t whole_begin = (tile.begin + kStep - 1) / kStep;
  const int64_t whole_end = std::max<int64_t>(whole_begin, tile.end / kStep);
  const int64_t edges[] = {begin < whole_begin ? begin : whole_end, whole_end};
  const int64_t edge_count = (end - begin) - (whole_end - whole_begin);

  const char* pieces[kPagedTileKeys / Run];
  for (unsigned i = 0; i < end * kPieces; hide(++i)) {
    pieces[i] = tile.values[i * Run / kUnitKeys] + values.offset + i * Run % kUnitKeys * kBytes;
  }

  const auto multiply = [&](auto& sums, unsigned channel) ALWAYS {
    const int64_t offset = channel * line_bytes, ahead = offset + 2 * kVectors * line_bytes;
    auto streams = prefetcher.take<kVectors * sizeof(Raw)>(end - begin);
    const auto add_step = [&](int64_t step, auto masked) ALWAYS {
      streams.step();
      // Asks again for channels that come soon, in case their first prefetch was dropped.
      UNROLL for (unsigned i = 0; i < (kOutrunsMemory ? kPieces : 0); ++i) {
        prefetch<kVectors * Run * kBytes, 1>(pieces[step * kPieces + i] + ahead);
      }
      const auto cache = [&](int v) ALWAYS {
        const Raw x = (Raw)gather<sizeof(Raw), Run * kBytes>(pieces + step * kPieces,
                                                             offset + v * line_bytes);
        return masked ? x & load<Raw>(mask + step * sizeof(Raw)) : x;
      };
      accumulate<Codec>(sums, cache, [&](int r, int part) ALWAYS {
        return load<Bytes>(weights[r] + (step * Codec::kParts + part) * kWidth);
      });
    };
    for (int64_t step = whole_begin; step < whole_end; ++step) add_step(step, std::false_type{});
    for (int64_t i = 0; i < edge_count; hide(++i)) add_step(edges[i], std::true_type{});
  };
  const auto finish = [&](int r, unsigned channel, Floats dots) ALWAYS {
    float* total = totals[r].values() + channel;
    save(total, load<Quad>(total) * decays[r] + add_lanes(dots) * Codec::kUnit);
  };
  dot_products<Rows>(values.head_size, multiply, finish);
}

}  // namespace
}  // namespace paged_attention::cpu
