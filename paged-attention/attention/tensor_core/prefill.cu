#include "attention/tensor_core/prefill.cuh"

namespace paged_attention::gpu {

AttentionKernel tensor_prefill_kernel(DType dtype, CacheFormat format, int head_size) {
  return kernel_for_element<TensorPrefill>(dtype, format, head_size);
}

}  // namespace paged_attention::gpu
