#include "attention/portable/decode.cuh"

namespace paged_attention::gpu {

AttentionKernel portable_kernel(DType dtype, CacheFormat format, int head_size) {
  if (format == CacheFormat::kE4M3) return kernel_for_head_size<Portable, E4M3>(head_size);
  if (format == CacheFormat::kE5M2) return kernel_for_head_size<Portable, E5M2>(head_size);
  if (dtype == DType::kFloat16) return kernel_for_head_size<Portable, Float16>(head_size);
  if (dtype == DType::kBFloat16) return kernel_for_head_size<Portable, BFloat16>(head_size);
  return kernel_for_head_size<Portable, Float32>(head_size);
}

}  // namespace paged_attention::gpu
