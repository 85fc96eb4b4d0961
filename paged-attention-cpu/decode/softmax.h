// The decode kernels' online softmax: from one row's logits over a tile to the weights of its keys.
#pragma once

#include "vector/biases.h"
#include "vector/codec.h"

namespace paged_attention::cpu {
namespace {

// Applies the options and the mask to `count` logits. Returns the row's largest logit so far.
[[maybe_unused]] NOINLINE float finish_logits(const AttentionParams& p, const Sequence& seq,
                                              const RowState& row, const TileKeys& tile, int count,
                                              float* logits, float earlier_max) {
  if (p.softcap != 0) {
    const float cap = p.softcap, inverse = 1 / cap;
    for (int t = 0; t < tile.end; t += kWidth) {
      save(logits + t, with_softcap<VectorMath>(load<Floats>(logits + t), cap, inverse));
    }
  }
  if (p.alibi_slopes.data) {
    const auto distance = [&](int t) ALWAYS {  // less t; a vector may span two units
      const int unit = std::min(t, tile.end - 1) / kUnitKeys;
      return splat(static_cast<float>(int64_t{tile.units[unit]} - unit * kUnitKeys - row.position));
    };
    for (int t = 0; t < tile.end; t += kWidth) {
      const Floats first =
          lane_numbers() < float{kUnitKeys} ? distance(t) : distance(t + kUnitKeys);
      save(logits + t, with_alibi<VectorMath>(load<Floats>(logits + t), splat(row.slope),
                                              first + (lane_numbers() + static_cast<float>(t))));
    }
  }
  if (tile.biased) {
    float room[kPagedTileKeys];
    const int covered = round_up(tile.end, kWidth);
    const float* biases = biases_of({p, seq}, row.mask, tile.units[0], covered, room);
    for (int t = 0; t < covered; t += kWidth) {
      save(logits + t, with_bias<VectorMath>(load<Floats>(logits + t), load<Floats>(biases + t)));
    }
  }
  // Only a sparse tile skips keys, and then the row keeps all that it has.
  const int begin = std::clamp(row.keys.begin - tile.units[0], tile.begin, tile.end);
  const int end = std::clamp(row.keys.end - tile.units[0], tile.begin, tile.end);
  for (int t = 0; t < begin; ++t) logits[t] = -INFINITY;
  for (int t = end; t < count; ++t) logits[t] = -INFINITY;

  Floats largest = splat(earlier_max);
  for (int t = 0; t < count; t += kWidth) largest = maximum(load<Floats>(logits + t), largest);
  return max_of(largest);
}

// Turns `count` logits into weights in place, as Codec's factors, and adds them to `total`. The
// padding gets zero. Returns the factor by which a larger maximum shrinks the earlier weights.
template <typename Codec>
NOINLINE float weigh_keys(const AttentionParams& p, const Sequence& seq, const RowState& row,
                          const TileKeys& tile, int count, float* logits, Sums total) {
  const Denominator before = total.denominator();
  const float max = finish_logits(p, seq, row, tile, count, logits, before.maximum);
  Floats sum = {};
  rewrite_as_factors<Codec>(logits, count, [&](Floats logit) ALWAYS {
    const Floats weight = Codec::weight(logit - max);
    sum += weight;
    return weight;
  });
  const float decay = exp_of_negative(splat(before.maximum - max))[0];
  total.set({max, before.sum * decay + sum_of(sum)});
  return decay;
}

}  // namespace
}  // namespace paged_attention::cpu
