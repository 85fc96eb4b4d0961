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

// A vector that holds the same bytes so many times over.
template <typename Vector, int Times>
INLINE Vector repeated(const char* from) {
  if constexpr (Times == 1) {
    return load<Vector>(from);
  } else {
    const Bytes all = broadcast<sizeof(Vector) / Times>(from);
    return load<Vector>(&all);
  }
}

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

// The same for one row, over kStreams blocks of 16 keys. With a sum for every key it reads the
// blocks side by side, in the order in which they are fetched.
template <typename Codec>
NOINLINE void multiply_blocks_side_by_side(const Slice& keys, const float* queries, float scale,
                                           float* logits, Prefetcher& prefetcher) {
  constexpr int kKeys = kRawLanes<Codec>, kVectors = 16 / kKeys, kPart = kPartElements<Codec>;
  constexpr int kPack = 16 / sizeof(typename Codec::Element);
  const auto* query = reinterpret_cast<const typename Codec::Factor*>(queries);
  Floats sums[kStreams][1][kVectors] = {};
  for (int64_t d = 0, offset = keys.offset; d < keys.head_size; d += kPack, offset += 256) {
    auto streams = prefetcher.take<256>(kStreams);
    UNROLL for (int b = 0; b < kStreams; ++b) {
      streams.step();
      const char* const line = keys.tile.keys[b * 16 / kUnitKeys] + offset;
      accumulate<Codec>(
          sums[b], [&](int v) ALWAYS { return load<typename Codec::Raw>(line + v * kKeys * 16); },
          [&](int, int part) ALWAYS {
            const auto* channels = reinterpret_cast<const char*>(query + d + part * kPart);
            return broadcast<kPart * sizeof(*query)>(channels);
          });
    }
  }
  UNROLL for (int b = 0; b < kStreams; ++b) {
    const Floats* const x = sums[b][0];
    const Floats dots = fold_pairs(fold_pair(x[0], x[1]), fold_pair(x[2], x[3]));
    save(logits + 16 * b, in_token_order<kKeys>(dots) * (scale * Codec::kUnit));
  }
}

// totals[r][d] = totals[r][d] * decays[r] + dot(weights[r], V[d]). The keys of a vector come
// from the blocks in runs of `Run`. `mask` has the bits set of the keys that count: the others
// may be NaN, which a weight of zero does not remove.
//
// With two `Channels`, a vector holds both over one whole block. That is one load rather than two,
// and leaves half as many sums to fold.
template <typename Codec, int Rows, int Run, int Channels = 1>
NOINLINE void multiply_paged_values(const Slice& values, const float (*weights)[kPagedTileKeys],
                                    const char* mask, const float* decays, Sums totals,
                                    Prefetcher& prefetcher) {
  using Raw = typename Codec::Raw;
  constexpr int kVectors = vectors_for(Rows), kBytes = sizeof(typename Codec::Element);
  constexpr unsigned kStep = kStepElements<Codec> / Channels, kPieces = kStep / Run;
  const Tile& tile = values.tile;
  const int64_t line_bytes = Channels > 1 ? sizeof(Raw) : values.block_size * kBytes;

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

  const auto multiply = [&](auto& sums, unsigned line) ALWAYS {
    const int64_t offset = line * line_bytes;
    auto streams = prefetcher.take<kVectors * sizeof(Raw)>(end - begin);
    const auto add_step = [&](int64_t step, auto masked) ALWAYS {
      streams.step();
      const char* starts[kPieces];
      UNROLL for (unsigned i = 0; i < kPieces; ++i) {
        hide(starts[i] = pieces[step * kPieces + i] + offset);
        // Asks again for channels that come soon, in case their first prefetch was dropped. They
        // stay out of the first level, where the lines of all blocks would share a few sets.
        if (kOutrunsMemory) {
          prefetch<kVectors * Channels * Run * kBytes, 2>(starts[i] + 4 * kVectors * line_bytes);
        }
      }
      const auto cache = [&](int v) ALWAYS {
        const Raw x = (Raw)gather<sizeof(Raw), Channels * Run * kBytes>(starts, v * line_bytes);
        return masked ? x & repeated<Raw, Channels>(mask + step * kStep * kBytes) : x;
      };
      accumulate<Codec>(sums, cache, [&](int r, int part) ALWAYS {
        // The weights lie in the order of whole vectors, each of which serves `Channels` steps.
        const int64_t share = (step / Channels * Codec::kParts + part) * Channels + step % Channels;
        const float* const first =
            weights[r] + (Codec::kParts == 1 ? step : share) * (kWidth / Channels);
        return repeated<Bytes, Channels>(reinterpret_cast<const char*>(first));
      });
    };
    for (int64_t step = whole_begin; step < whole_end; ++step) add_step(step, std::false_type{});
    for (int64_t i = 0; i < edge_count; hide(++i)) add_step(edges[i], std::true_type{});
  };
  const auto finish = [&](int r, unsigned line, Floats dots) ALWAYS {
    float* total = totals[r].values() + line * Channels;
    const auto add = [&](auto sums) ALWAYS {
      save(total, load<decltype(sums)>(total) * decays[r] + sums * Codec::kUnit);
    };
    if constexpr (Channels == 1) {
      add(add_lanes(dots));
    } else {
      add(in_token_order<Channels>(dots));
    }
  };
  dot_products<Rows>(values.head_size / Channels, multiply, finish);
}

// The form of that product for blocks of this size.
template <typename Codec, int Rows>
INLINE auto values_product(int block_size) {
  constexpr int kStep = kStepElements<Codec>;
  if constexpr (kStep == 32 && kWidth == 16) {  // bfloat16 or fp8, with AVX-512
    if (block_size == 16) return multiply_paged_values<Codec, Rows, 16, 2>;
  }
  return run_keys(block_size) == 16 ? multiply_paged_values<Codec, Rows, std::min(16, kStep)>
                                    : multiply_paged_values<Codec, Rows, std::min(8, kStep)>;
}

}  // namespace
}  // namespace paged_attention::cpu
