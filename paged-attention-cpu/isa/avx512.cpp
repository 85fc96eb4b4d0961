#if defined(__x86_64__)

#include <immintrin.h>

#include "isa/target.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

#include "isa/avx512.h"
// The kernels are written in terms of the layer above.
#include "isa/kernels.h"

namespace paged_attention::cpu {

const Kernels kAvx512 = FloatKernels<>::kTable;

}  // namespace paged_attention::cpu

END_TARGET

#endif
