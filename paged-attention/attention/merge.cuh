// Joins the splits of one head by log-sum-exp, in a fixed order. It is a launch of its own, so the
// stream orders it after the partial results and no kernel needs an atomic or a fence.
#pragma once

#include "attention/results.cuh"

namespace paged_attention::gpu {

// The time here is nearly all latency: so many loads in flight, and few registers for many blocks.
struct Merge {
  static constexpr int kTeams = 4, kThreads = kTeams * kLanes, kResidentBlocks = 8;
  static constexpr int kSplits = 4, kLoads = 4;  // that a lane takes at once
  static constexpr int kPartBytes = 4 * kMaxHeadSize;
  using Parts = Gathered<kTeams, 1, kMaxHeadSize, 0, kPartBytes, kTeams * kPartBytes>;

  // A team joins every kTeams-th split, for kLoads * kLanes channels.
  static GPU_FUNCTION void join(const AttentionArgs& args, const Sequence& sequence,
                                int first_channel) {
    const Partials& partials = args.partials;
    const int team = thread_index() / kLanes, lane = thread_index() % kLanes;
    const auto channel = [&](int i) { return first_channel + i % kLoads * kLanes + lane; };
    const int64_t first_slot = (sequence.index * args.num_heads + block_x()) * partials.count;
    float max = kLowestFloat, sum = 0, values[kLoads] = {};
#pragma unroll 1
    for (uint32_t first = team; first < sequence.splits; first += kSplits * kTeams) {
      const auto present = [&](int i) { return first + i * kTeams < sequence.splits; };
      const int64_t slot = first_slot + first;
      float maxima[kSplits], sums[kSplits], loaded[kSplits * kLoads];
#pragma unroll
      for (int i = 0; i < kSplits; ++i) {
        maxima[i] =
            present(i) ? load<float>(partials.max_logits + slot + i * kTeams) : kLowestFloat;
        sums[i] = present(i) ? load<float>(partials.exp_sums + slot + i * kTeams) : 0;
      }
      load_floats(
          partials.values, partials.dtype, loaded,
          [&](int i) { return present(i / kLoads) && channel(i) < args.head_size; },
          [&](int i) {
            return (slot + i / kLoads * kTeams) * args.head_size + channel(0) + i % kLoads * kLanes;
          });
#pragma unroll
      for (int i = 0; i < kSplits; ++i) {
        const float new_max = maximum(max, maxima[i]), decay = fast_exp(max - new_max);
        const float weight = sums[i] * fast_exp(maxima[i] - new_max);
        max = new_max;
        sum = sum * decay + weight;
#pragma unroll
        for (int j = 0; j < kLoads; ++j) {
          values[j] = values[j] * decay + weight * loaded[i * kLoads + j];
        }
      }
    }
    if (lane == 0) {
      store_shared<float>(Parts::max(team, 0), max);
      store_shared<float>(Parts::sum(team, 0), sum);
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      store_shared<float>(Parts::value(team, 0, channel(j)), values[j]);
    }
  }
};

// block_x is the head, and block_y the sequence.
static GPU_KERNEL(Merge::kThreads,
                  Merge::kResidentBlocks) void merge_splits(const AttentionArgs args) {
  const Sequence sequence(args);
  if (sequence.splits == 1) return;
#pragma unroll 1
  for (int channel = 0; channel < args.head_size; channel += Merge::kLoads * kLanes) {
    Merge::join(args, sequence, channel);
  }
  sync_block();
  write_results<Merge::Parts, Merge::kThreads>(args, sequence, {0, block_x(), 1}, thread_index(),
                                               {0, false, true}, 1);
}

static Kernel merge_kernel() {
  return {kernel_function(merge_splits), Merge::kThreads, Merge::Parts::kEnd};
}

}  // namespace paged_attention::gpu
