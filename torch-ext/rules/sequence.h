// What a call's index tensors say about one sequence, and whether that can be so.
#pragma once

#include "rules/mask.h"

namespace paged_attention {

// The last three are all [N, B, Hkv, D] in memory. They differ in how a sequence finds its keys.
enum class KvForm : int32_t {
  kPaged,   // blocks from a table
  kFlash,   // blocks from a table
  kDense,   // one block for each sequence
  kPacked,  // one block, which holds the sequences one after another
};

// A call's int32 tensors, whose values only a backend can check. AttentionParams has their shapes.
enum class Index : int32_t { kQueryOffsets, kSeqLens, kKeyOffsets, kLeftPads, kBlockTables };

// What it takes to read and check them. The members are AttentionParams's and KvCache's.
struct Indexing {
  int64_t num_tokens, table_stride, common_len;
  int32_t max_seq_len, max_query_len, appended_tokens, block_size;
  KvForm form;
  uint16_t present;  // a bit for each Index
  bool negative_len_pads;

  RULE bool has(Index index) const { return (present >> int32_t(index) & 1) != 0; }
};

enum class Fault : int32_t {
  kNone,
  kQueryStart,  // the first offset is not 0
  kQueryEnd,    // an offset is below the one before it, or past the tensor
  kQueryLength,
  kKeyStart,
  kKeyEnd,
  kKeyLength,
  kLeftPad,
};

// Without a fault, all that a sequence describes lies inside the call's tensors, but for the
// blocks that its table names.
struct Sequence {
  int64_t index = 0;
  int64_t origin = 0;      // its first token among packed queries, and else its index
  int32_t tokens = 0;      // of the query
  int32_t first_slot = 0;  // of key 0, inside a dense or packed cache
  int32_t length = 0;      // its keys, appended ones included
  bool padding = false;    // then its rows are zeros, whatever the sinks
  Fault fault = Fault::kNone;
  int64_t bad_value = 0;

  RULE Sequence with(Fault kind, int64_t value) const {
    Sequence bad = *this;
    bad.fault = kind;
    bad.bad_value = value;
    return bad;
  }

  RULE int32_t position(int32_t token) const { return position_of(token, tokens, length); }

  // The keys that any of the tokens from `first` to `last` keeps.
  RULE KeyRange keys_of(Window window, int32_t first, int32_t last) const {
    return {kept_keys(window, position(first), length).begin,
            kept_keys(window, position(last), length).end};
  }
};

// `read(index, i)` gives an int32. Each entry is read once, so that one which changes meanwhile is
// used as it was checked.
template <typename Read>
CALLING_RULE Sequence locate_sequence(Indexing p, int64_t index, Read read) {
  Sequence seq;
  seq.index = seq.origin = index;
  seq.tokens = p.max_query_len;
  if (p.has(Index::kQueryOffsets)) {
    const int64_t begin = read(Index::kQueryOffsets, index),
                  end = read(Index::kQueryOffsets, index + 1);
    if (begin < 0 || (index == 0 && begin != 0)) return seq.with(Fault::kQueryStart, begin);
    if (end < begin || end > p.num_tokens) return seq.with(Fault::kQueryEnd, end);
    seq.origin = begin;
    seq.tokens = int32_t(end - begin);
    if (seq.tokens > p.max_query_len) return seq.with(Fault::kQueryLength, seq.tokens);
  }

  int64_t stored = p.has(Index::kSeqLens) ? read(Index::kSeqLens, index) : p.common_len;
  int64_t first_slot = 0;
  if (p.has(Index::kKeyOffsets)) {
    const bool packed = p.form == KvForm::kPacked;
    const int64_t begin = read(Index::kKeyOffsets, index),
                  end = read(Index::kKeyOffsets, index + 1);
    if (begin < 0 || (index == 0 && begin != 0)) return seq.with(Fault::kKeyStart, begin);
    if (end < begin || (packed && end > p.block_size)) return seq.with(Fault::kKeyEnd, end);
    stored = end - begin;
    first_slot = packed ? begin : 0;
  }
  seq.padding = stored < 0 && p.negative_len_pads;
  if (seq.padding) return seq;
  if (stored < 0 || stored > p.max_seq_len - p.appended_tokens) {
    return seq.with(Fault::kKeyLength, stored);
  }
  const int64_t length = stored + p.appended_tokens;
  const int64_t skipped = p.has(Index::kLeftPads) ? read(Index::kLeftPads, index) : 0;
  if (skipped < 0 || skipped > length) return seq.with(Fault::kLeftPad, skipped);
  seq.first_slot = int32_t(first_slot + skipped);
  seq.length = int32_t(length - skipped);
  return seq;
}

}  // namespace paged_attention
