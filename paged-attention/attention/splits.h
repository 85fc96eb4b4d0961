// How sequences are cut so that the whole GPU has work.
//
// The host cannot see the lengths, and its bound on them may be loose. So it launches enough
// blocks for the bound, and each block applies the same rule to its own sequence's true length.
#pragma once

#include "cuda_compat.h"
#include "kernel_api.h"

namespace paged_attention::gpu {

// Splits begin at multiples of this, and so with a whole cache block.
constexpr uint32_t kTileTokens = 32;

template <typename T>
GPU_HOST_FUNCTION T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

struct SplitRule {
  uint32_t filling = 1;     // splits of every sequence that the GPU can run at once
  uint32_t min_tokens = 1;  // a shorter split's partial result would cost too much traffic
  uint32_t max_tokens = 1;  // a longer one would leave the GPU idle while the last blocks end
  uint32_t launched = 1;    // blocks in the grid for each sequence and set of heads

  GPU_HOST_FUNCTION uint32_t count(uint32_t tokens) const {
    const uint32_t wanted =
        greater(lesser(filling, tokens / min_tokens), divide_up(tokens, max_tokens));
    return lesser(greater(wanted, 1u), launched);
  }
};

struct SplitProblem {
  int64_t resident_blocks;  // that the GPU runs at once
  int64_t unsplit_blocks;   // sequences times sets of heads
  int heads;                // in one set
  int head_size;
  int cache_bytes;  // of one element
  uint32_t max_tokens;
  bool partitioned;  // v2, whose splits are given; a block takes several in turn
};

inline SplitRule choose_splits(const SplitProblem& problem) {
  // Beyond this many rounds of blocks the last round's idle time no longer matters.
  constexpr int64_t kRounds = 4;
  // A full GPU still gets a few splits, since one sequence may be far longer than the others. The
  // limit on rounds bounds the workspace, however large the batch.
  constexpr int64_t kRaggedSplits = 4, kMaxRounds = 16;
  constexpr uint32_t kMaxSplitBytes = 512 << 10;
  // A split's query and result take 6 bytes a channel and head, its K and V 2 * cache_bytes a
  // channel and token. This many tokens keep the ratio near 3%.
  const uint32_t worthwhile = 96 * problem.heads / problem.cache_bytes;
  constexpr uint32_t kTokensOfAllWarps = 4 * kTileTokens;

  SplitRule rule;
  rule.filling = greater<int64_t>(problem.resident_blocks / problem.unsplit_blocks, 1);
  rule.min_tokens = divide_up(worthwhile, kTokensOfAllWarps) * kTokensOfAllWarps;
  rule.max_tokens =
      greater(kMaxSplitBytes / (2 * problem.head_size * problem.cache_bytes), 2 * rule.min_tokens);
  const int64_t even = divide_up(kRounds * problem.resident_blocks, problem.unsplit_blocks);
  const int64_t affordable = kMaxRounds * problem.resident_blocks / problem.unsplit_blocks;
  rule.launched = greater(even, lesser(kRaggedSplits, affordable));
  if (problem.partitioned) {
    const uint32_t partitions = divide_up<uint32_t>(problem.max_tokens, kPartitionSize);
    rule.launched = lesser(rule.launched, greater(partitions, 1u));
  } else {
    rule.launched = rule.count(problem.max_tokens);
  }
  return rule;
}

}  // namespace paged_attention::gpu
