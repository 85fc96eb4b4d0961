// The launcher of v1, v2 and decode: picks a kernel and the splits, then merges those.
#include "attention/merge.cuh"
#include "backend.h"

namespace paged_attention::gpu {
namespace {

struct Plan {
  Kernel kernel;
  uint32_t sets_per_group;
  SplitRule splits;
  bool partitioned;
  bool merges;
  int64_t workspace_slots;  // partial results, of head_size + 2 floats each
};

uint32_t cap(int64_t value, int64_t limit) {
  return uint32_t(greater<int64_t>(lesser(value, limit), 0));
}

uint32_t window_of(const AttentionParams& params) {
  return cap(int64_t(params.window.left) + 1, INT32_MAX);
}

AttentionKernel choose_kernel(const AttentionParams& params, [[maybe_unused]] const Launch& where) {
  const KvCache& cache = params.cache;
  if (tensor_cores_allowed() && params.dtype != DType::kFloat32) {
#ifndef USE_ROCM
    const AttentionKernel fast = tensor_core_kernel(params.dtype, cache.format, cache.head_size);
    const Residency residency = prepare(fast.kernel, where.device);
    if (residency.blocks > 0 && residency.code_arch >= kTensorCoreArch) return fast;
#endif
  }
  return portable_kernel(params.dtype, cache.format, cache.head_size);
}

Plan make_plan(const AttentionParams& params, const Launch& where) {
  const AttentionKernel chosen = choose_kernel(params, where);
  const int group_size = params.num_heads / params.cache.num_heads;
  Plan plan;
  plan.kernel = chosen.kernel;
  plan.sets_per_group = divide_up(group_size, chosen.max_heads);
  plan.partitioned = params.partitions.count > 0;

  SplitProblem problem;
  problem.resident_blocks = prepare(chosen.kernel, where.device).blocks;
  problem.unsplit_blocks = params.num_seqs * params.cache.num_heads * plan.sets_per_group;
  problem.heads = lesser(group_size, chosen.max_heads);
  problem.head_size = params.cache.head_size;
  problem.cache_bytes = element_bytes(params.dtype, params.cache.format);
  problem.max_tokens = cap(params.max_seq_len, window_of(params));
  problem.partitioned = plan.partitioned;
  plan.splits = choose_splits(problem);
  plan.splits.launched = cap(plan.splits.launched, kMaxGridYZ);

  plan.merges = plan.partitioned ? problem.max_tokens > kPartitionSize : plan.splits.launched > 1;
  const bool in_workspace = plan.merges && !plan.partitioned;
  plan.workspace_slots =
      in_workspace ? params.num_seqs * params.num_heads * plan.splits.launched : 0;
  return plan;
}

SparsePattern reduce_sparsity(const AttentionParams& params) {
  const Sparsity& sparsity = params.sparsity;
  if (sparsity.vert_stride <= 1) return {};
  const auto reduce = [stride = sparsity.vert_stride](__int128 value) {
    return uint64_t((value % stride + stride) % stride);
  };
  SparsePattern pattern;
  pattern.stride = sparsity.vert_stride;
  pattern.by_kv_head = sparsity.head_sliding_step < 0;
  const __int128 step = sparsity.head_sliding_step;
  const __int128 heads = pattern.by_kv_head ? params.cache.num_heads : params.num_heads;
  pattern.shift_per_head = reduce(pattern.by_kv_head ? -step : step);
  pattern.shift = reduce(1 + __int128(reduce(heads * sparsity.tp_rank)) * pattern.shift_per_head);
  pattern.block_size = cap(sparsity.block_size, INT32_MAX);
  pattern.local_blocks = cap(sparsity.local_blocks, INT32_MAX);
  return pattern;
}

Partials place_partials(const AttentionParams& params, const Plan& plan, Buffer workspace) {
  if (plan.partitioned) {
    const Partitions& given = params.partitions;
    return {static_cast<float*>(given.max_logits.data),
            static_cast<float*>(given.exp_sums.data),
            given.tmp_out.data,
            given.count,
            params.dtype,
            true};
  }
  float* const values = static_cast<float*>(workspace.data);
  float* const max_logits = values + plan.workspace_slots * params.cache.head_size;
  return {max_logits,      max_logits + plan.workspace_slots,
          values,          plan.splits.launched,
          DType::kFloat32, false};
}

AttentionArgs make_args(const AttentionParams& params, const Plan& plan, Buffer workspace) {
  const KvCache& cache = params.cache;
  const auto in_bytes = [bytes = element_bytes(params.dtype, cache.format)](const Cache& side) {
    return CacheBytes{static_cast<const char*>(side.memory.data), side.block_stride * bytes,
                      side.head_stride * bytes};
  };
  AttentionArgs args{};
  args.out = params.out.data;
  args.query = params.query.data;
  args.query_stride = params.query_strides.origin;
  args.keys = in_bytes(cache.key);
  args.values = in_bytes(cache.value);
  args.block_tables = static_cast<const int32_t*>(params.block_tables.data);
  args.table_stride = params.table_stride;
  args.seq_lens = static_cast<const int32_t*>(params.seq_lens.data);
  args.alibi_slopes = static_cast<const float*>(params.alibi_slopes.data);
  args.sinks = static_cast<const float*>(params.sinks.data);
  args.lse = static_cast<float*>(params.lse.data);
  args.k_scale = cache.k_scale;
  args.v_scale = cache.v_scale;
  args.sparse = reduce_sparsity(params);
  args.partials = place_partials(params, plan, workspace);
  args.splits = plan.splits;
  args.dtype = params.dtype;
  args.num_blocks = cap(cache.num_blocks, int64_t(INT32_MAX) + 1);
  args.max_length = cap(params.max_seq_len, INT32_MAX);
  args.window = window_of(params);
  args.num_heads = params.num_heads;
  args.group_size = params.num_heads / cache.num_heads;
  args.sets_per_group = plan.sets_per_group;
  args.head_size = cache.head_size;
  while (1 << args.block_shift < cache.block_size) ++args.block_shift;
  args.scale = params.scale;
  args.softcap = params.softcap;
  args.inverse_softcap = params.softcap != 0 ? 1 / params.softcap : 0;
  return args;
}

}  // namespace

Limits GpuBackend::limits() const {
  return {[](int64_t size) { return size > 0 && size <= kMaxHeadSize && size % 8 == 0; },
          [](int64_t size) { return size == 8 || size == 16 || size == 32; },
          "a multiple of 8 up to 256",
          "8, 16 or 32",
          sizeof(Chunk),
          false,
          has_fnuz};
}

void GpuBackend::attention(const AttentionParams& params, Workspace& workspace,
                           const Launch& where) const {
  const Plan plan = make_plan(params, where);
  const int64_t bytes = plan.workspace_slots * (params.cache.head_size + 2) * sizeof(float);
  AttentionArgs args = make_args(params, plan, workspace.take(bytes));
  const int64_t head_sets = int64_t(params.cache.num_heads) * plan.sets_per_group;
  for (; args.first_sequence < params.num_seqs; args.first_sequence += kMaxGridYZ) {
    const int64_t sequences = lesser(params.num_seqs - args.first_sequence, kMaxGridYZ);
    launch(plan.kernel, {head_sets, sequences, plan.splits.launched}, &args, where);
    if (plan.merges) {
      launch(merge_kernel(), {params.num_heads, sequences}, &args, where);
    }
  }
}

}  // namespace paged_attention::gpu

const paged_attention::Backend& paged_attention::gpu_backend() {
  static const gpu::GpuBackend backend;
  return backend;
}
