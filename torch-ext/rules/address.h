// Where a key of a sequence lies, in each form of K and V.
#pragma once

#include "rules/sequence.h"

namespace paged_attention {

struct Place {
  int32_t column;  // of the sequence's row of the block table
  int32_t slot;    // inside that block
};

RULE bool has_pages(KvForm form) { return form == KvForm::kPaged || form == KvForm::kFlash; }

// A dense or packed sequence lies in one block.
RULE Place place_of(Indexing p, Sequence seq, int32_t key) {
  if (!has_pages(p.form)) return {0, seq.first_slot + key};
  return {int32_t(uint32_t(key) / uint32_t(p.block_size)),
          int32_t(uint32_t(key) % uint32_t(p.block_size))};
}

// It comes from the caller's table, so it is unchecked. `read` is that of locate_sequence.
template <typename Read>
CALLING_RULE int64_t block_of(Indexing p, Sequence seq, int32_t column, Read read) {
  if (p.has(Index::kBlockTables)) {
    return read(Index::kBlockTables, seq.index * p.table_stride + column);
  }
  return p.form == KvForm::kDense ? seq.index : 0;
}

// One side of a cache in bytes. A head of one slot comes in pieces that are each contiguous: 16
// bytes of channels, but for the paged value cache, where a piece is one channel.
struct Addresses {
  int64_t block, slot, head, piece;

  RULE int64_t offset(int64_t block_number, int32_t slot_number) const {
    return block_number * block + slot_number * slot;
  }
};

}  // namespace paged_attention
