// From a block's sums to its results.
#pragma once

#include "attention/masks.cuh"

namespace paged_attention::gpu {

// Where in shared memory a block gathers softmaxes over `kParts` disjoint sets of tokens. For each
// part and head: the largest logit, the sum of weights, and the weighted sum of values.
template <int kPartCount, int kHeads, int kHeadSize, int kValuesAt, int kPartBytes, int kStatsAt>
struct Gathered {
  static_assert(kPartBytes >= kHeads * kHeadSize * 4);
  static constexpr int kParts = kPartCount;
  static constexpr int kEnd = kStatsAt + kParts * kHeads * 8;

  static GPU_FUNCTION int max(int part, int head) { return kStatsAt + (part * kHeads + head) * 8; }
  static GPU_FUNCTION int sum(int part, int head) { return max(part, head) + 4; }
  static GPU_FUNCTION int value(int part, int head, int channel) {
    return kValuesAt + part * kPartBytes + (head * kHeadSize + channel) * 4;
  }
};

// Which results a block writes: a split's, the final one, or both.
struct Destination {
  uint32_t split;
  bool partial, final;
};

GPU_FUNCTION Destination destination_of(const AttentionArgs& args, const Sequence& sequence,
                                        uint32_t split) {
  const bool alone = sequence.splits == 1;
  return {split, args.partials.partitioned ? sequence.attended.end > 0 : !alone, alone};
}

GPU_FUNCTION float normaliser(float sum) { return sum == 0 ? 0 : fast_reciprocal(sum); }

// Joins the gathered parts and writes them out. A barrier must come before, and another before
// their memory is used again.
template <typename Parts, int kThreads>
GPU_FUNCTION void write_results(const AttentionArgs& args, const Sequence& sequence, Heads heads,
                                int thread, Destination destination, float value_scale) {
  const int lane = thread % kLanes;
#pragma unroll 1
  for (int head = thread / kLanes; head < heads.count; head += kThreads / kLanes) {
    // A sink is one more logit. It comes with decode alone, where no result is written twice.
    const bool has_sink = destination.final && args.sinks;
    const float sink = has_sink ? load<float>(args.sinks + heads.first + head) : minus_infinity();
    float weights[Parts::kParts], max = maximum(sink, kLowestFloat);
#pragma unroll
    for (int part = 0; part < Parts::kParts; ++part) {
      weights[part] = load_shared<float>(Parts::max(part, head));
      max = maximum(max, weights[part]);
    }
    float sum = sequence.bad ? not_a_number() : fast_exp(sink - max);
#pragma unroll
    for (int part = 0; part < Parts::kParts; ++part) {
      weights[part] = fast_exp(weights[part] - max);
      sum += weights[part] * load_shared<float>(Parts::sum(part, head));
    }

    const Partials& partials = args.partials;
    const int64_t row = sequence.index * args.num_heads + heads.first + head;
    const int64_t slot = row * partials.count + destination.split;
    if (lane == 0 && destination.partial) {
      store<float>(partials.max_logits + slot, max);
      store<float>(partials.exp_sums + slot, sum);
    }
    if (lane == 0 && destination.final && args.lse) {
      store<float>(args.lse + row, max + fast_log2(sum) * 0.693147181f);
    }
    const float inverse = normaliser(sum);
#pragma unroll 1
    for (int channel = lane; channel < args.head_size; channel += kLanes) {
      float value = 0;
#pragma unroll
      for (int part = 0; part < Parts::kParts; ++part) {
        value += weights[part] * load_shared<float>(Parts::value(part, head, channel));
      }
      value = value * inverse * value_scale;
      if (destination.partial) {
        store_float(partials.values, slot * args.head_size + channel, partials.dtype, value);
      }
      if (destination.final) {
        store_float(args.out, row * args.head_size + channel, args.dtype, value);
      }
    }
  }
}

}  // namespace paged_attention::gpu
