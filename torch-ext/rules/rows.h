// A row is one (token, query head) pair. The rows of a sequence that share a KV head read the same
// K and V, so they are numbered together: by KV head, then by token, then by place in the group.
// With one token, a row's number is its head's.
#pragma once

#include "rules/rule.h"

namespace paged_attention {

struct Row {
  int32_t kv_head, token, head;
};

struct RowOrder {
  int32_t tokens;  // of the sequence
  int32_t group;   // query heads for each KV head

  RULE int64_t rows_per_kv_head() const { return int64_t(tokens) * group; }

  RULE Row at(int64_t number) const {
    if (number == 0) return {0, 0, 0};  // the usual case, and 64-bit division is slow
    const int32_t kv_head = int32_t(number / rows_per_kv_head());
    const int64_t within = number % rows_per_kv_head();
    return {kv_head, int32_t(within / group), kv_head * group + int32_t(within % group)};
  }

  // Counting from the first row of a KV head, which takes only 32 bits.
  RULE Row of_kv_head(int32_t kv_head, uint32_t within) const {
    const uint32_t token = within / uint32_t(group);
    return {kv_head, int32_t(token), kv_head * group + int32_t(within - token * uint32_t(group))};
  }

  // The same as `at` of the next number, without its divisions.
  RULE Row after(Row row) const {
    if (row.head + 1 < (row.kv_head + 1) * group) return {row.kv_head, row.token, row.head + 1};
    if (row.token + 1 < tokens) return {row.kv_head, row.token + 1, row.kv_head * group};
    return {row.kv_head + 1, 0, row.head + 1};
  }
};

// Of a tensor with an entry for each row. Where sequences are packed, `origin` is a token's stride.
struct RowStrides {
  int64_t origin = 0, token = 0, head = 0;

  // `first` is a Sequence's origin.
  RULE int64_t offset(int64_t first, Row row) const {
    return first * origin + row.token * token + row.head * head;
  }
};

}  // namespace paged_attention
