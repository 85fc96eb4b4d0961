#include "attention/tensor_core/decode.cuh"

namespace paged_attention::gpu {

AttentionKernel tensor_core_kernel(DType dtype, CacheFormat format, int head_size) {
  if (format == CacheFormat::kE4M3) return kernel_for_head_size<TensorCore, E4M3>(head_size);
  if (format == CacheFormat::kE5M2) return kernel_for_head_size<TensorCore, E5M2>(head_size);
  if (dtype == DType::kFloat16) return kernel_for_head_size<TensorCore, Float16>(head_size);
  return kernel_for_head_size<TensorCore, BFloat16>(head_size);
}

}  // namespace paged_attention::gpu
