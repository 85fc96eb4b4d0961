// The prefill kernel, for many rows of each KV head.
#pragma once

#include "engine.h"

namespace paged_attention::cpu {

Engines engines_for(const AttentionParams& params, const Kernels& kernels);

int64_t prefill_scratch_bytes(const AttentionParams& params, Engines engines, const Span& span);

// The span has some rows of one KV head, or all rows of several. This overwrites their sums in
// `part`. If `part` has no memory, it writes the results instead.
void prefill(const AttentionParams& params, const Kernels& kernels, Engines engines,
             const Span& span, const Verdicts& verdicts, Sums part, char* scratch);

}  // namespace paged_attention::cpu
