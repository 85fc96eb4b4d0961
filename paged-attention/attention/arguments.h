// The one argument of every attention kernel, and how the launcher finds those kernels.
#pragma once

#include "attention/splits.h"
#include "runtime.h"

namespace paged_attention::gpu {

constexpr int kMaxHeadSize = 256;

struct CacheBytes {
  const char* data;
  int64_t block_stride, head_stride;
};

// Sparsity with its numbers reduced, so that the test of one block takes 32 bits.
struct SparsePattern {
  uint64_t stride;  // 0: dense
  uint64_t shift, shift_per_head;
  uint32_t block_size, local_blocks;
  bool by_kv_head;
};

// Each split's normalised result, laid out as v2's buffers: either those, or the workspace.
struct Partials {
  float* max_logits;
  float* exp_sums;
  void* values;
  int64_t count;
  DType dtype;
  bool partitioned;
};

// A block takes one split of one sequence, for one set of the heads that share a KV head:
// block_x counts sets of heads, block_y sequences from first_sequence, and block_z splits.
struct AttentionArgs {
  void* out;
  const void* query;
  int64_t query_stride;
  CacheBytes keys, values;
  const int32_t* block_tables;
  int64_t table_stride;
  const int32_t* seq_lens;
  const float* alibi_slopes;
  const float* sinks;
  float* lse;
  Scale k_scale, v_scale;
  SparsePattern sparse;
  Partials partials;
  SplitRule splits;
  int64_t first_sequence;
  DType dtype;
  uint32_t num_blocks, max_length, window;  // each capped to what int32 can reach; window > 0
  uint32_t num_heads, group_size, sets_per_group;
  int head_size;
  int block_shift;  // log2 of the block size
  float scale;
  float softcap, inverse_softcap;
};

struct AttentionKernel {
  Kernel kernel;
  int max_heads;  // in one set
};

AttentionKernel portable_kernel(DType dtype, CacheFormat format, int head_size);

// CUDA only, and not for float32. The kernel traps if it was compiled for less than
// kTensorCoreArch.
AttentionKernel tensor_core_kernel(DType dtype, CacheFormat format, int head_size);
constexpr int kTensorCoreArch = 80;

// Kernels exist for three head sizes, and pad the others. `Family<Element, size>` describes one.
template <template <typename, int> typename Family, typename Element>
AttentionKernel kernel_for_head_size(int head_size) {
  if (head_size <= 64) return Family<Element, 64>::describe();
  if (head_size <= 128) return Family<Element, 128>::describe();
  return Family<Element, kMaxHeadSize>::describe();
}

}  // namespace paged_attention::gpu
