// From the sums that the kernels leave to the tensors that the caller gets.
#pragma once

#include <vector>

#include "span.h"

namespace paged_attention::cpu {

// Makes these the sums over no keys.
void start_sums(Sums sums, int rows);

// Adds the sums over other keys of the same row.
void merge(Sums total, Sums part);

// Writes `out` and `lse` for the span's rows, whose sums are over all their keys.
void write_results(const AttentionParams& params, Narrow narrow, const Span& span, Sums sums);

// The same for rows whose values the caller writes. It gives what to multiply each row's by.
void finish_rows(const AttentionParams& params, const Span& span, const float* maxima,
                 const float* denominators, float* factors);

// Writes v2's buffers for a span that is one partition.
void write_partition(const AttentionParams& params, Narrow narrow, const Span& span, Sums sums);

// Writes the tokens past the last sequence's.
void write_padding(const AttentionParams& params, const std::vector<Sequence>& sequences);

}  // namespace paged_attention::cpu
