// Attention as a whole call: checks, threads and results.
#pragma once

#include "kernel_api.h"

namespace paged_attention::cpu {

void attention(const AttentionParams& params, Workspace& workspace, const Launch& launch);

}  // namespace paged_attention::cpu
