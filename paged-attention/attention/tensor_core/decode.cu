#include "attention/tensor_core/decode.cuh"

namespace paged_attention::gpu {

AttentionKernel tensor_decode_kernel(DType dtype, CacheFormat format, int head_size) {
  return kernel_for_element<TensorDecode>(dtype, format, head_size);
}

}  // namespace paged_attention::gpu
