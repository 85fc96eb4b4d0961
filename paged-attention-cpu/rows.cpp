#include "rows.h"

#include <algorithm>

#include "masks.h"

namespace paged_attention::cpu {

void describe_rows(const AttentionParams& p, const Span& span, RowState* states) {
  const Sequence& seq = *span.seq;
  const RowOrder order = row_order(p, seq);
  const auto* slopes = static_cast<const float*>(p.alibi_slopes.data);
  Row row = order.at(span.first_row);
  for (int r = 0; r < span.rows; ++r, row = order.after(row)) {
    const KeyRange keys = seq.keys_of(p.window, row.token, row.token);
    const auto in = [&](Buffer tensor, RowStrides strides) {
      return static_cast<char*>(tensor.data) +
             strides.offset(seq.origin, row) * element_bytes(p.dtype);
    };
    states[r] = {in(p.query, p.query_strides),
                 in(p.out, p.out_strides),
                 p.mask.memory.data ? mask_line(p.mask, seq, row) : nullptr,
                 row.kv_head,
                 seq.position(row.token),
                 within(span.keys, keys),
                 slopes ? slopes[seq.index * p.slopes_stride + row.head] : 0};
  }
}

namespace {

void locate(const AttentionParams& p, const Sequence& seq, KeyRange range, bool as_lines,
            const char** keys, const char** values) {
  const KvCache& cache = p.cache;
  const int bytes = element_bytes(p.dtype, cache.format);
  Addresses key_at = key_addresses(cache, bytes), value_at = value_addresses(cache, bytes);
  if (as_lines && cache.form == KvForm::kPaged) {
    key_at.slot = cache.key_size * bytes;
    value_at.slot = cache.value_size * bytes;
  }
  Place place = place_of(p.indexing(), seq, range.begin);
  for (int left = range.end - range.begin; left > 0; place = {place.column + 1, 0}) {
    const int64_t block = checked_block(p, seq, place.column);
    const char* key =
        static_cast<const char*>(cache.key.memory.data) + key_at.offset(block, place.slot);
    const char* value =
        static_cast<const char*>(cache.value.memory.data) + value_at.offset(block, place.slot);
    const int count = std::min(left, cache.block_size - place.slot);
    for (int i = 0; i < count; ++i, key += key_at.slot, value += value_at.slot) {
      *keys++ = key;
      *values++ = value;
    }
    left -= count;
  }
}

}  // namespace

void locate_keys(const AttentionParams& p, const Sequence& seq, KeyRange range, const char** keys,
                 const char** values) {
  locate(p, seq, range, false, keys, values);
}

void locate_lines(const AttentionParams& p, const Sequence& seq, KeyRange range, const char** keys,
                  const char** values) {
  locate(p, seq, range, true, keys, values);
}

}  // namespace paged_attention::cpu
