// Which keys a head keeps, and what changes their logits.
#pragma once

#include "attention/tables.cuh"

namespace paged_attention::gpu {

GPU_FUNCTION float load_slope(const AttentionArgs& args, Heads heads, int head) {
  if (!args.alibi_slopes || head >= heads.count) return 0;
  return load<float>(args.alibi_slopes + heads.first + head);
}

GPU_FUNCTION float cap_logit(const AttentionArgs& args, float logit) {
  return args.softcap * fast_tanh(logit * args.inverse_softcap);
}

// Slots that are not attended may hold NaN, which a weight of zero would not hide. This keeps the
// elements of a word whose bits in `attended` are set.
template <int kBytes>
GPU_FUNCTION uint32_t word_mask(uint32_t attended) {
  uint32_t mask = 0;
#pragma unroll
  for (int i = 0; i < 4 / kBytes; ++i) {
    if (attended >> i & 1) mask |= 0xFFFFFFFF >> (32 - 8 * kBytes) << (8 * kBytes * i);
  }
  return mask;
}

// Block-sparse attention: a head keeps the sparse blocks in its phase, and the newest few.
GPU_FUNCTION uint32_t sparse_phase(const AttentionArgs& args, Heads heads, int head) {
  const SparsePattern& sparse = args.sparse;
  if (!sparse.stride) return 0;
  const uint32_t number = sparse.by_kv_head ? heads.kv : heads.first + head;
  const uint64_t shift = (sparse.shift + number * sparse.shift_per_head) % sparse.stride;
  return shift ? uint32_t(lesser<uint64_t>(sparse.stride - shift, UINT32_MAX)) : 0;
}

struct SparseBlock {
  uint32_t phase;
  bool local;

  GPU_FUNCTION SparseBlock(const AttentionArgs& args, const Sequence& sequence, uint32_t token) {
    const SparsePattern& sparse = args.sparse;
    const uint32_t number = start_of_block(args, token) / sparse.block_size;
    phase = number % uint32_t(lesser<uint64_t>(sparse.stride, UINT32_MAX));
    local = (sequence.attended.end - 1) / sparse.block_size - number < sparse.local_blocks;
  }

  GPU_FUNCTION bool kept_by(uint32_t head_phase) const { return local || phase == head_phase; }
};

}  // namespace paged_attention::gpu
