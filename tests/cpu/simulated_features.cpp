// Stands in for cpu_features.cpp in a driver whose AVX-512 is SIMDe.
#include "cpu_features.h"
#include "isa.h"

namespace paged_attention::cpu {

Features detect_features() { return {true, true, true}; }

// The real library tests this one.
const Kernels kAvx2{};

}  // namespace paged_attention::cpu
