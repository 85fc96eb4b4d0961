// From a key to its memory.
#pragma once

#include "attention/work.cuh"

namespace paged_attention::gpu {

GPU_FUNCTION uint32_t start_of_block(const AttentionArgs& args, uint32_t token) {
  return token >> args.block_shift << args.block_shift;
}

// A table entry, whose value is looked at a whole tile later so that its load is never waited for.
struct TableEntry {
  uint32_t block = 0;
  bool present = false;  // false if the block has no attended token of this split

  GPU_FUNCTION TableEntry(const AttentionArgs& args, const Sequence& sequence, Span split,
                          uint32_t token) {
    const uint32_t start = start_of_block(args, token);
    present = start < split.end && start + (1u << args.block_shift) > sequence.attended.begin;
    const int64_t row = sequence.index * args.table_stride;
    if (present) block = load<uint32_t>(args.block_tables + row + (token >> args.block_shift));
  }

  GPU_FUNCTION bool good(const AttentionArgs& args) const {
    return present && block < args.num_blocks;
  }

  GPU_FUNCTION bool bad(const AttentionArgs& args) const { return present && !good(args); }
};

// A block's 16-byte chunks come in steps of one chunk for each of its tokens. This is where the
// lane finds its chunk of step 0.
GPU_FUNCTION const char* first_chunk(const AttentionArgs& args, const CacheBytes& cache,
                                     uint32_t block, Heads heads, int lane) {
  return cache.data + block * cache.block_stride + heads.kv * cache.head_stride +
         (lane - start_of_block(args, lane)) * sizeof(Chunk);
}

GPU_FUNCTION int step_bytes(const AttentionArgs& args) {
  return int(sizeof(Chunk)) << args.block_shift;
}

}  // namespace paged_attention::gpu
