#include "results.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "formats.h"

namespace paged_attention::cpu {
namespace {

struct Math {
  static float max(float a, float b) { return std::max(a, b); }
  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
};

// Writes the normalised values from element `offset` of `tensor` on.
void write_values(const AttentionParams& p, Narrow narrow, Buffer tensor, int64_t offset, Sums sums,
                  float factor) {
  const int bytes = element_bytes(p.dtype);
  char* const to = static_cast<char*>(tensor.data) + offset * bytes;
  if (sums.denominator().sum == 0) {  // it kept no key, though its neighbours' values may be NaN
    std::memset(to, 0, p.cache.value_size * bytes);
  } else {
    narrow(p.dtype, to, sums.values(), p.cache.value_size, factor);
  }
}

float sink_of(const AttentionParams& p, int head) {
  return with_dtype(p.sinks_dtype, [&](auto element) {
    return to_float(static_cast<const decltype(element)*>(p.sinks.data)[head]);
  });
}

// Writes the row's `lse`, and gives the factor that turns its sums into its result.
inline float finish_row(const AttentionParams& p, const Sequence& seq, Row row, Denominator keys) {
  const Merged end = p.sinks.data && !seq.padding ? with_sink<Math>(keys, sink_of(p, row.head))
                                                  : Merged{keys, 1, 0};
  if (p.lse.data) {
    static_cast<float*>(p.lse.data)[p.lse_strides.offset(seq.origin, row)] =
        log_sum_exp<Math>(end.total);
  }
  return end.first / end.total.sum * value_of(p.cache.v_scale, row.kv_head);
}

}  // namespace

void start_sums(Sums sums, int rows) {
  std::fill(sums.memory, sums[rows].memory, 0.0f);
  for (int r = 0; r < rows; ++r) sums[r].set({kLowest, 0});
}

void merge(Sums total, Sums part) {
  const Merged both = merged<Math>(total.denominator(), part.denominator());
  float* values = total.values();
  for (int d = 0; d < total.channels; ++d) {
    values[d] = values[d] * both.first + part.values()[d] * both.second;
  }
  total.set(both.total);
}

void write_results(const AttentionParams& p, Narrow narrow, const Span& span, Sums sums) {
  const Sequence& seq = *span.seq;
  const RowOrder order = row_order(p, seq);
  Row row = order.at(span.first_row);
  for (int r = 0; r < span.rows; ++r, row = order.after(row)) {
    write_values(p, narrow, p.out, p.out_strides.offset(seq.origin, row), sums[r],
                 finish_row(p, seq, row, sums[r].denominator()));
  }
}

void finish_rows(const AttentionParams& p, const Span& span, const float* maxima,
                 const float* denominators, float* factors) {
  const RowOrder order = row_order(p, *span.seq);
  Row row = order.at(span.first_row);
  for (int r = 0; r < span.rows; ++r, row = order.after(row)) {
    factors[r] = finish_row(p, *span.seq, row, {maxima[r], denominators[r]});
  }
}

void write_partition(const AttentionParams& p, Narrow narrow, const Span& span, Sums sums) {
  const RowOrder order = row_order(p, *span.seq);
  Row row = order.at(span.first_row);
  for (int r = 0; r < span.rows; ++r, row = order.after(row)) {
    const int64_t at = (span.seq->index * p.num_heads + row.head) * p.partitions.count +
                       span.keys.begin / kPartitionSize;
    const Denominator total = sums[r].denominator();
    static_cast<float*>(p.partitions.max_logits.data)[at] = total.maximum;
    static_cast<float*>(p.partitions.exp_sums.data)[at] = total.sum;
    write_values(p, narrow, p.partitions.tmp_out, at * p.cache.value_size, sums[r],
                 1 / total.sum * value_of(p.cache.v_scale, row.kv_head));
  }
}

void write_padding(const AttentionParams& p, const std::vector<Sequence>& sequences) {
  if (!p.query_offsets.data) return;
  const int64_t first = sequences.empty() ? 0 : sequences.back().origin + sequences.back().tokens;
  const int64_t token_bytes = int64_t{p.num_heads} * p.cache.value_size * element_bytes(p.dtype);
  for (int64_t token = first; token < p.num_tokens; ++token) {
    std::memset(static_cast<char*>(p.out.data) + token * token_bytes, 0, token_bytes);
    for (int head = 0; p.lse.data && head < p.num_heads; ++head) {
      static_cast<float*>(p.lse.data)[p.lse_strides.offset(token, {0, 0, head})] = -INFINITY;
    }
  }
}

}  // namespace paged_attention::cpu
