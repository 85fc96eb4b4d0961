#if defined(__x86_64__)

#include <immintrin.h>

#include "isa/target.h"

BEGIN_TARGET("avx2,fma,f16c")

#include "isa/avx2.h"
// The kernels are written in terms of the layer above.
#include "isa/kernels.h"

namespace paged_attention::cpu {

const Kernels kAvx2 = FloatKernels<>::kTable;

}  // namespace paged_attention::cpu

END_TARGET

#endif
