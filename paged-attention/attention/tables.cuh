// From a key to its memory.
#pragma once

#include "attention/arguments.h"

namespace paged_attention::gpu {

// A key's table entry, whose value is looked at only after other work so that its load is not
// waited for. A block of the paged form, whose size is a power of two, is wanted whole or not at
// all.
struct KeyEntry {
  uint32_t block = 0;
  int32_t slot = -1;  // negative if the item does not want the key

  GPU_FUNCTION KeyEntry(const AttentionArgs& args, const Work& work, uint32_t key) {
    const Problem& p = args.problem;
    const uint32_t together = p.is_paged() ? p.indexing.block_size : 1, first = key & -together;
    if (first >= work.keys.end || first + together <= work.keys.begin) return;
    const Place place = place_of(p.indexing, work.seq, key);
    block = block_of(p.indexing, work.seq, place.column, args.read);
    slot = place.slot;
  }

  GPU_FUNCTION bool good(const Problem& p) const { return slot >= 0 && block < p.num_blocks; }
  GPU_FUNCTION bool bad(const Problem& p) const { return slot >= 0 && !good(p); }

  // In bytes, and negative if there is nothing to read.
  GPU_FUNCTION int64_t offset(const Problem& p, Addresses side, int32_t kv_head) const {
    return good(p) ? side.offset(block, slot) + kv_head * side.head : -1;
  }
};

}  // namespace paged_attention::gpu
