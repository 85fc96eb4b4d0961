#include "attention/portable/prefill.cuh"

namespace paged_attention::gpu {

AttentionKernel portable_prefill_kernel(int element_bytes, int head_size) {
  return kernel_for_width<PortablePrefill>(element_bytes, head_size);
}

}  // namespace paged_attention::gpu
