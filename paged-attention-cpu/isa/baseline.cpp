#include "isa/target.h"
// No target: this layer runs on any processor.
#include "isa/baseline.h"
// The kernels are written in terms of the layer above.
#include "isa/kernels.h"

namespace paged_attention::cpu {

const Kernels kBaseline = FloatKernels<>::kTable;

}  // namespace paged_attention::cpu
