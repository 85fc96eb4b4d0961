// Launches attention: one kernel over the splits of every sequence, and one that merges them.
#include <algorithm>
#include <cstdlib>

#include "backend.h"
#include "metal_sources.h"
#include "shader.h"

namespace paged_attention::metal {
namespace {

using namespace arguments;

static_assert(kPartitionTokens == kPartitionSize);

constexpr int64_t kMaxHeads = 8;      // in one threadgroup
constexpr int64_t kMaxResults = 32;   // floats that a thread accumulates in registers
constexpr int64_t kFullGpu = 512;     // threadgroups: 6 on each core of an 80-core GPU
constexpr int64_t kMaxGroups = 8192;  // past this, splits only cost memory
constexpr int64_t kMaxSplits = 128;

struct Plan {
  int32_t heads;      // query heads in one threadgroup
  int64_t head_sets;  // threadgroups that cover one split of one sequence
  int64_t launched;   // splits in the grid; a short sequence leaves the later ones idle
  Splits splits;
  unsigned destination;  // kToPartitions, kToWorkspace or 0
};

unsigned as_index(int64_t value) { return unsigned(std::min<int64_t>(value, INT32_MAX)); }

Plan make_plan(const AttentionParams& p) {
  Plan plan;
  const int64_t sharing = p.num_heads / p.cache.num_heads;
  const int64_t most = std::min(kMaxHeads, kMaxResults / divide_up(p.cache.head_size, kLanes));
  plan.heads = int32_t(divide_up(sharing, divide_up(sharing, most)));
  plan.head_sets = divide_up(sharing, plan.heads) * p.cache.num_heads;

  const int64_t max_length = as_index(p.max_seq_len);
  if (p.partitions.count > 0) {
    plan.launched = std::max<int64_t>(divide_up(max_length, kPartitionTokens), 1);
    plan.splits = {as_index(p.partitions.count), 1};
    plan.destination = kToPartitions;
    return plan;
  }

  // Split to fill the GPU, and also so that one long sequence does not outlast a full batch.
  const int64_t reach = std::min(int64_t{p.window.left} + 1, max_length);
  const int64_t groups = plan.head_sets * p.num_seqs;
  const int64_t to_fill = divide_up(kFullGpu, groups);
  const int64_t to_balance = std::min(divide_up(reach, kLongSplit), kMaxGroups / groups);
  const int64_t useful = std::clamp<int64_t>(divide_up(reach, kShortSplit), 1, kMaxSplits);
  plan.launched = std::min(std::max(to_fill, to_balance), useful);
  plan.splits = {unsigned(plan.launched), unsigned(to_fill)};
  plan.destination = flag_if(plan.launched > 1, kToWorkspace);
  return plan;
}

SparseShift sparse_shift(const AttentionParams& p) {
  const Sparsity& sparsity = p.sparsity;
  if (sparsity.vert_stride <= 1) return {};
  const int64_t heads = sparsity.head_sliding_step < 0 ? p.cache.num_heads : p.num_heads;
  const int64_t step = std::abs(sparsity.head_sliding_step);
  return {unsigned((1 + sparsity.tp_rank * heads * step) % sparsity.vert_stride),
          unsigned(step % sparsity.vert_stride)};
}

}  // namespace

// A shader is compiled for the sizes at hand, so there is no fixed list of them.
Limits MetalBackend::limits() const {
  return {[](int64_t size) { return size > 0 && size <= 512; },
          [](int64_t size) { return size > 0 && size <= 128 && size % 8 == 0; }, "from 1 to 512",
          "a multiple of 8 up to 128", 16};
}

void MetalBackend::attention(const AttentionParams& p, Workspace& scratch, const Launch&) const {
  const KvCache& cache = p.cache;
  const Plan plan = make_plan(p);
  const int64_t slots =
      plan.destination == kToWorkspace ? p.num_seqs * p.num_heads * plan.launched : 0;
  const Buffer workspace = scratch.take(slots * (cache.head_size + 2) * int64_t(sizeof(float)));
  const Heads heads = {unsigned(p.num_heads), unsigned(cache.head_size)};
  const Bounds bounds = {as_index(p.max_seq_len),
                         unsigned(std::min(cache.num_blocks, int64_t{INT32_MAX} + 1))};
  const Options options = {plan.destination | scale_flags(cache) |
                               flag_if(p.alibi_slopes.data, kHasSlopes) |
                               flag_if(p.sinks.data, kHasSinks) | flag_if(p.lse.data, kHasLse) |
                               flag_if(p.sparsity.head_sliding_step < 0, kSlideByKvHead),
                           as_index(int64_t{p.window.left} + 1)};
  const SparseGrid sparse = {p.sparsity.vert_stride > 1 ? unsigned(p.sparsity.vert_stride) : 0,
                             unsigned(p.sparsity.block_size)};

  // Metal wants a buffer behind every writable pointer, even one that the kernel leaves alone.
  const Buffer untouched = p.seq_lens;
  const Buffer lse = p.lse.data ? p.lse : untouched;
  Buffer results = p.out, maxima = untouched, sums = lse;
  if (plan.destination == kToWorkspace) results = maxima = sums = workspace;
  if (plan.destination == kToPartitions) {
    results = p.partitions.tmp_out;
    maxima = p.partitions.max_logits;
    sums = p.partitions.exp_sums;
  }

  const int64_t bytes = element_bytes(p.dtype, cache.format);
  Kernel(metal_sources::paged_attention, "paged_attention",
         {p.dtype, cache.format, cache.head_size, cache.block_size, plan.heads})
      .dispatch(
          {{plan.head_sets * kGroupThreads, plan.launched, p.num_seqs}, {kGroupThreads, 1, 1}},
          {results,
           maxima,
           sums,
           p.query,
           cache.key.memory,
           cache.value.memory,
           p.block_tables,
           p.seq_lens,
           p.alibi_slopes,
           p.sinks,
           cache.k_scale.memory,
           cache.v_scale.memory,
           p.query_strides.origin,
           p.table_stride,
           cache.key.block_stride * bytes,
           cache.key.head_stride * bytes,
           cache.value.block_stride * bytes,
           cache.value.head_stride * bytes,
           p.num_heads / cache.num_heads,
           heads,
           bounds,
           options,
           plan.splits,
           Logits{p.scale, p.softcap},
           Scales{cache.k_scale.value, cache.v_scale.value},
           sparse,
           sparse_shift(p),
           int64_t{p.sparsity.local_blocks}});
  if (plan.destination == 0) return;

  const int64_t channels = divide_up(cache.head_size, kLanes) * kLanes;
  Kernel(metal_sources::merge_splits, "merge_splits", {p.dtype})
      .dispatch({{channels, p.num_heads, p.num_seqs}, {kLanes, 1, 1}},
                {p.out, lse, results, maxima, sums, p.seq_lens, p.sinks, heads, bounds, options,
                 plan.splits});
}

}  // namespace paged_attention::metal
