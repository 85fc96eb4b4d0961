// How a block finds its work.
#pragma once

#include "attention/arguments.h"
#include "attention/maths.cuh"
#include "elements.cuh"

namespace paged_attention::gpu {

// Tokens are counted without a sign, so that a tile may reach past the longest int32 length.
struct Span {
  uint32_t begin, end;
};

struct Sequence {
  int64_t index;
  Span attended;
  uint32_t splits;  // at least 1, so that an empty or bad sequence gets its row too
  bool bad;

  GPU_FUNCTION explicit Sequence(const AttentionArgs& args)
      : index(args.first_sequence + block_y()) {
    const uint32_t length = load<uint32_t>(args.seq_lens + index);
    bad = length > args.max_length;
    attended.end = bad ? 0 : length;
    attended.begin = attended.end - lesser(attended.end, args.window);
    splits = args.partials.partitioned
                 ? greater(divide_up(attended.end, uint32_t(kPartitionSize)), 1u)
                 : args.splits.count(attended.end - attended.begin);
  }

  // It begins on a tile, which may be before the window does.
  GPU_FUNCTION Span split(const AttentionArgs& args, uint32_t number) const {
    uint32_t begin = number * uint32_t(kPartitionSize), tokens = kPartitionSize;
    if (!args.partials.partitioned) {
      const uint32_t first = attended.begin / kTileTokens;
      const uint32_t tiles = divide_up(attended.end, kTileTokens) - first;
      const uint32_t each = tiles / splits, longer = tiles % splits;
      begin = (first + number * each + lesser(number, longer)) * kTileTokens;
      tokens = (each + (number < longer)) * kTileTokens;
    }
    return {begin, lesser(begin + tokens, attended.end)};
  }

  GPU_FUNCTION bool attends(uint32_t token) const {
    return token - attended.begin < attended.end - attended.begin;
  }

  // Bit i says whether token first + i is attended, for `kCount` tokens.
  template <uint32_t kCount>
  GPU_FUNCTION uint32_t attended_bits(uint32_t first) const {
    const uint32_t before = lesser(greater(attended.begin, first) - first, kCount);
    const uint32_t within = lesser(greater(attended.end, first) - first, kCount);
    return (1u << within) - (1u << before);
  }

  // What ALiBi's slope multiplies.
  GPU_FUNCTION float distance(uint32_t token) const { return int32_t(token + 1 - attended.end); }
};

// The query heads that a block serves.
struct Heads {
  uint32_t kv, first;
  int count;
};

GPU_FUNCTION Heads heads_of_block(const AttentionArgs& args, uint32_t max_heads) {
  const uint32_t kv = block_x() / args.sets_per_group;
  const uint32_t skipped = block_x() % args.sets_per_group * max_heads;
  return {kv, kv * args.group_size + skipped, int(lesser(args.group_size - skipped, max_heads))};
}

// Each team of lanes takes every kTeams-th head, and each lane every kLanes-th channel. Heads and
// channels that do not exist are zero.
template <int kHeads, int kHeadSize, int kTeams>
struct QueryShare {
  static constexpr int kRounds = kHeads / kTeams, kLoads = kHeadSize / kLanes;
  float values[kRounds * kLoads];
  int thread;

  GPU_FUNCTION int head(int i) const { return i / kLoads * kTeams + thread / kLanes; }
  GPU_FUNCTION int channel(int i) const { return i % kLoads * kLanes + thread % kLanes; }

  GPU_FUNCTION QueryShare(const AttentionArgs& args, DType dtype, const Sequence& sequence,
                          Heads heads, int thread)
      : thread(thread) {
    const int64_t first =
        sequence.index * args.query_stride + int64_t(heads.first) * args.head_size;
    load_floats(
        static_cast<const char*>(args.query) + first * (dtype == DType::kFloat32 ? 4 : 2), dtype,
        values, [&](int i) { return head(i) < heads.count && channel(i) < args.head_size; },
        [&](int i) { return head(i) * args.head_size + channel(i); });
  }
};

// Runs `Block` on each split that falls to this block: one, but for v2's partitions.
template <typename Block>
GPU_FUNCTION void attend_splits(const AttentionArgs& argument) {
#pragma unroll 1
  for (uint32_t split = block_z();;) {
    // Both are hidden from the compiler. It would compute all that the start and end of a split
    // need before this loop, and that would hold registers all through the main one.
    const AttentionArgs& args = reread(argument);
    const int thread = opaque(thread_index()) % Block::kThreads;
    const Sequence sequence(args);
    if (split >= sequence.splits) return;
    Block{args, sequence, thread}.attend(split);
    split += reread(argument).splits.launched;
    if (split >= sequence.splits) return;
    sync_block();
  }
}

}  // namespace paged_attention::gpu
