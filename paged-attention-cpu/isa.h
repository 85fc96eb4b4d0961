// Which instruction set runs a call.
#pragma once

#include "span.h"

namespace paged_attention::cpu {

// Those of the best instruction set, or of the one that the user forces.
const Kernels& current_kernels();

// Each is defined in isa/, on its own architecture only.
extern const Kernels kBaseline, kAvx2, kAvx512, kAvx512Bf16, kNeon, kNeonBf16;

}  // namespace paged_attention::cpu
