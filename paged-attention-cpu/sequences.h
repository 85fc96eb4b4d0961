// Reads a call's index tensors, and checks what the binding cannot see.
#pragma once

#include <vector>

#include "kernel_api.h"

namespace paged_attention::cpu {

// Throws for a bad offset, length or block. The rest of the call trusts the result, and not the
// tensors, which may change meanwhile.
std::vector<Sequence> checked_sequences(const AttentionParams& params);

}  // namespace paged_attention::cpu
