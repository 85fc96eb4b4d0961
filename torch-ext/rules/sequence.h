// What a call's index tensors say about one sequence, and whether that can be so.
#pragma once

#include "kernel_api.h"

namespace paged_attention {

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

// `read(buffer, i)` gives an int32. Each entry is read once, so that one which changes meanwhile is
// used as it was checked.
template <typename Read>
RULE Sequence locate_sequence(const AttentionParams& p, int64_t index, Read read) {
  Sequence seq;
  seq.index = seq.origin = index;
  seq.tokens = p.max_query_len;
  if (p.query_offsets.data) {
    const int64_t begin = read(p.query_offsets, index), end = read(p.query_offsets, index + 1);
    if (begin < 0 || (index == 0 && begin != 0)) return seq.with(Fault::kQueryStart, begin);
    if (end < begin || end > p.num_tokens) return seq.with(Fault::kQueryEnd, end);
    seq.origin = begin;
    seq.tokens = int32_t(end - begin);
    if (seq.tokens > p.max_query_len) return seq.with(Fault::kQueryLength, seq.tokens);
  }

  int64_t stored = p.seq_lens.data ? read(p.seq_lens, index) : p.common_len;
  int64_t first_slot = 0;
  if (p.key_offsets.data) {
    const bool packed = p.cache.form == KvForm::kPacked;
    const int64_t begin = read(p.key_offsets, index), end = read(p.key_offsets, index + 1);
    if (begin < 0 || (index == 0 && begin != 0)) return seq.with(Fault::kKeyStart, begin);
    if (end < begin || (packed && end > p.cache.block_size)) return seq.with(Fault::kKeyEnd, end);
    stored = end - begin;
    first_slot = packed ? begin : 0;
  }
  seq.padding = stored < 0 && p.negative_len_pads;
  if (seq.padding) return seq;
  if (stored < 0 || stored > p.max_seq_len - p.appended.tokens) {
    return seq.with(Fault::kKeyLength, stored);
  }
  const int64_t length = stored + p.appended.tokens;
  const int64_t skipped = p.left_pads.data ? read(p.left_pads, index) : 0;
  if (skipped < 0 || skipped > length) return seq.with(Fault::kLeftPad, skipped);
  seq.first_slot = int32_t(first_slot + skipped);
  seq.length = int32_t(length - skipped);
  return seq;
}

}  // namespace paged_attention
