#if defined(__aarch64__)

#include <arm_neon.h>

#include "isa/target.h"

// Every 64-bit Arm processor has NEON.
#include "isa/neon.h"
// The kernels are written in terms of the layer above.
#include "isa/kernels.h"

namespace paged_attention::cpu {

const Kernels kNeon = FloatKernels<>::kTable;

}  // namespace paged_attention::cpu

#endif
