#include "attention/portable/decode.cuh"

namespace paged_attention::gpu {

AttentionKernel portable_decode_kernel(int element_bytes, int head_size) {
  return kernel_for_width<PortableDecode>(element_bytes, head_size);
}

}  // namespace paged_attention::gpu
