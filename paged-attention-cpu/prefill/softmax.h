// The prefill kernel's online softmax, for one vector of rows. Each row has a lane to itself.
#pragma once

#include "prefill/product.h"
#include "vector/biases.h"

namespace paged_attention::cpu {
namespace {

// The logits of one vector of a panel, for `count` keys from `first_key` on.
struct Logits {
  PanelLine* lines;
  int vector;
  int32_t first_key;
  int count;  // a multiple of eight

  INLINE Floats& operator[](int t) const { return lines[t][vector]; }
};

template <typename Vector, typename Get>
INLINE Vector lanes_of(const RowState* rows, Get get) {
  Vector x;
  for (int lane = 0; lane < kWidth; ++lane) x[lane] = get(rows[lane]);
  return x;
}

[[maybe_unused]] NOINLINE void apply_options(const AttentionParams& p, const RowState* rows,
                                             Logits logits) {
  if (p.softcap != 0) {
    const float cap = p.softcap, inverse = 1 / cap;
    for (int t = 0; t < logits.count; ++t) {
      logits[t] = with_softcap<VectorMath>(logits[t], cap, inverse);
    }
  }
  if (p.alibi_slopes.data) {
    const auto slopes = lanes_of<Floats>(rows, [](const RowState& row) { return row.slope; });
    const auto distances = lanes_of<Floats>(rows, [&](const RowState& row) {
      return static_cast<float>(int64_t{logits.first_key} - row.position);
    });
    for (int t = 0; t < logits.count; ++t) {
      logits[t] = with_alibi<VectorMath>(logits[t], slopes, distances + static_cast<float>(t));
    }
  }
}

// Each row's biases lie along the keys, so they are turned a square at a time.
[[maybe_unused]] NOINLINE void apply_biases(MaskedKeys keys, const RowState* rows, Logits logits) {
  float room[kWidth][kPrefillTileKeys];
  const float* lines[kWidth];
  bool all_alike = true;
  for (int r = 0; r < kWidth; ++r) {
    const bool repeats = r > 0 && rows[r].mask == rows[r - 1].mask;
    lines[r] = repeats ? lines[r - 1]
                       : biases_of(keys, rows[r].mask, logits.first_key,
                                   round_up(logits.count, kWidth), room[r]);
    all_alike &= r == 0 || repeats;
  }
  if (all_alike) {
    for (int t = 0; t < logits.count; ++t) {
      logits[t] = with_bias<VectorMath>(logits[t], splat(lines[0][t]));
    }
    return;
  }
  for (int t = 0; t < logits.count; t += kWidth) {
    Floats square[kWidth];
    UNROLL for (int r = 0; r < kWidth; ++r) square[r] = load<Floats>(lines[r] + t);
    transpose(square);
    UNROLL for (int i = 0; i < kWidth; ++i) {
      if (i < kUnitKeys || t + i < logits.count) {
        logits[t + i] = with_bias<VectorMath>(logits[t + i], square[i]);
      }
    }
  }
}

// Only keys that some of the rows drop cost anything. The rows' ranges rise from lane to lane.
[[maybe_unused]] NOINLINE void apply_window(const RowState* rows, Logits logits) {
  const int32_t first = logits.first_key;
  const int all_from = std::min(rows[kWidth - 1].keys.begin - first, logits.count);
  const int all_until = std::max(rows[0].keys.end - first, 0);
  if (all_from > 0) {
    const auto begins = lanes_of<Ints>(rows, [&](auto& row) { return row.keys.begin - first; });
    for (int t = 0; t < all_from; ++t) logits[t] = begins <= t ? logits[t] : splat(-INFINITY);
  }
  if (all_until < logits.count) {
    const auto ends = lanes_of<Ints>(rows, [&](auto& row) { return row.keys.end - first; });
    for (int t = all_until; t < logits.count; ++t)
      logits[t] = ends > t ? logits[t] : splat(-INFINITY);
  }
}

INLINE Floats largest_of(Logits logits) {
  const Floats least = splat(kLowest);
  Floats largest[4] = {least, least, least, least};
  for (int t = 0; t < logits.count; t += 4) {
    UNROLL for (int i = 0; i < 4; ++i) largest[i] = maximum(logits[t + i], largest[i]);
  }
  return maximum(maximum(largest[0], largest[1]), maximum(largest[2], largest[3]));
}

// Applies the options, the mask's biases for the `biased` keys, and the window. `largest` is the
// largest of the logits as they are, and it returns the largest of them afterwards.
INLINE Floats finish_logits(const AttentionParams& p, const Sequence& seq, const RowState* rows,
                            Logits logits, KeyRange biased, Floats largest) {
  const bool has_options = p.softcap != 0 || p.alibi_slopes.data;
  if (has_options) apply_options(p, rows, logits);
  const int begin = std::max(biased.begin - logits.first_key, 0) & -kUnitKeys;
  const int end = std::min(biased.end - logits.first_key, logits.count);
  if (begin < end) {
    apply_biases({p, seq}, rows,
                 {logits.lines + begin, logits.vector, logits.first_key + begin,
                  round_up(end - begin, kUnitKeys)});
  }
  const bool drops_keys = rows[kWidth - 1].keys.begin > logits.first_key ||
                          rows[0].keys.end - logits.first_key < logits.count;
  if (drops_keys) apply_window(rows, logits);
  return has_options || begin < end || drops_keys ? largest_of(logits) : largest;
}

// Turns the logits into words of weights in place, and updates the rows' `max` and `denominator`.
// Returns the factors by which larger maxima shrink the earlier weights.
template <typename Codec>
NOINLINE Floats weigh_logits(Logits logits, Floats largest, Floats& max, Floats& denominator) {
  const Floats new_max = maximum(largest, max);
  Floats sum = {};
  for (int t = 0; t < logits.count; t += 4) {
    Floats weights[4];
    UNROLL for (int i = 0; i < 4; ++i) weights[i] = Codec::weight(logits[t + i] - new_max);
    sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    UNROLL for (int i = 0; i < 4; i += Codec::kDepth) {
      logits[(t + i) / Codec::kDepth] = Codec::to_word(weights + i);
    }
  }
  const Floats decay = exp_of_negative(max - new_max);
  max = new_max;
  denominator = denominator * decay + sum;
  return decay;
}

}  // namespace
}  // namespace paged_attention::cpu
