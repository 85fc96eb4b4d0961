// What a kernel needs to know of each row, and where it finds each key.
#pragma once

#include <algorithm>
#include <cstdint>

#include "span.h"

namespace paged_attention::cpu {

struct RowState {
  const char* query;
  char* out;
  const char* mask;  // its entry in column 0
  int32_t kv_head;
  int32_t position;
  KeyRange keys;  // those of the span that it keeps
  float slope;
};

void describe_rows(const AttentionParams& params, const Span& span, RowState* states);

// An entry of an index tensor, which another thread may be writing.
inline int32_t read_index(Buffer buffer, int64_t i) {
  return __atomic_load_n(static_cast<const int32_t*>(buffer.data) + i, __ATOMIC_RELAXED);
}

// As the shared rules want it.
inline auto index_reader(const AttentionParams& p) {
  return [&p](Index index, int64_t i) { return read_index(p.indices(index), i); };
}

// A block that was checked before. If its entry has changed since, it is still one of the cache.
inline int64_t checked_block(const AttentionParams& p, const Sequence& seq, int32_t column) {
  return std::min<uint64_t>(block_of(p.indexing(), seq, column, index_reader(p)),
                            p.cache.num_blocks - 1);
}

// The address of each key and value in `range`, for KV head 0.
void locate_keys(const AttentionParams& params, const Sequence& seq, KeyRange range,
                 const char** keys, const char** values);

// The same for prefetching, as if each one's bytes lay together. Over whole blocks of the paged
// layout, that covers the same memory.
void locate_lines(const AttentionParams& params, const Sequence& seq, KeyRange range,
                  const char** keys, const char** values);

}  // namespace paged_attention::cpu
