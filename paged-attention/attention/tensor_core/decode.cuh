// The tensor-core decode kernel, for sm_80 and newer.
//
// Each warp streams its own tiles through one K and one V buffer in shared memory, and refills
// either while it computes from the other, so the main loop has no block barrier. All warps have
// the same rows, up to 16, and each K and V byte is read once for all of them.
#pragma once

#include "attention/results.cuh"
#include "attention/tensor_core/warp_rows.cuh"
#include "attention/work.cuh"

namespace paged_attention::gpu {

template <typename Element, int kHeadSize>
struct TensorDecode {
  using Tile = TensorTile<Element, kHeadSize>;
  static constexpr int kRows = 16;
  static constexpr int kWarps = Tile::kBytes > (8 << 10) ? 2 : 4, kThreads = kWarps * kLanes;
  static constexpr int kResidentBlocks = kHeadSize > 128 ? 2 : 3;

  // Shared memory. A warp's results take the place of its buffers.
  static constexpr int kWarpBytes = 2 * Tile::kBytes;
  static constexpr int kQueryAt = kWarps * kWarpBytes;
  using Rows = RowTable<kRows, kQueryAt + kRows * kHeadSize * 2>;
  using Parts = Gathered<kWarps, kRows, kHeadSize, 0, kWarpBytes, Rows::kEnd, Rows::kMasksAt>;
  static_assert(Parts::kEnd <= (99 << 10), "the most that sm_86, sm_89 and sm_120 give a block");

  static AttentionKernel describe();

#if GPU_TENSOR_CORES
  using Warp = WarpRows<Element, kHeadSize, 1, Rows, kQueryAt>;

  const AttentionArgs& args;
  const Work& work;
  const int thread;
  const Problem& p = args.problem;
  const int warp = thread / kLanes, lane = thread % kLanes;
  const int keys_at = warp * kWarpBytes, values_at = keys_at + Tile::kBytes;
  bool bad_block = false;

  // Looks at the entry of the lane's key, and drops it if no row keeps its block.
  GPU_FUNCTION KeyEntry resolve(KeyEntry entry, uint32_t start) {
    bad_block |= entry.bad(p);
    if (entry.slot >= 0 && !Sparse<Rows>::keeps(p, work, start + lane, 0, kRows)) entry.slot = -1;
    return entry;
  }

  // Each lane knows where one key is, and tells the four that copy it.
  template <bool kKeys>
  GPU_FUNCTION void copy(KeyEntry entry) const {
    const int lane = fresh(this->lane, kLanes);
    const uint64_t own = Tile::template offset_of<kKeys>(p, entry, work.kv_head);
#pragma unroll
    for (int first = 0; first < int(kTileKeys); first += 8) {
      const int key = first + lane / 4;
      const uint64_t offset = shuffle(uint32_t(own), key) | uint64_t(shuffle(own >> 32, key)) << 32;
      Tile::template copy<kKeys>(args, kKeys ? keys_at : values_at, offset, key, lane % 4);
    }
  }

  GPU_FUNCTION void attend() {
    constexpr uint32_t kStride = kWarps * kTileKeys;
    uint32_t start = work.start + warp * kTileKeys;
    const KeyEntry first_entry(args, work, start + lane);
    Rows::describe(args, work, thread);
    Sparse<Rows>::describe(p, work, thread);
    sync_block();

    // The first tile travels while the query is laid out.
    if (start < work.keys.end) {
      const KeyEntry entry = resolve(first_entry, start);
      copy<true>(entry);
      commit_copies();
      copy<false>(entry);
      commit_copies();
    }
    Warp::template stage_query<kRows / kWarps>(args, work, warp, kWarps, lane);
    sync_block();

    // Groups of copies alternate between K and V, so waiting for all but one gets the older.
    Warp rows(args, work, 0, lane);
#pragma unroll 1
    for (; start < work.keys.end; start += kStride) {
      const bool more = start + kStride < work.keys.end;
      KeyEntry next(args, work, start + kStride + fresh(lane, kLanes));

      wait_copies<1>();
      sync_warp();
      typename Warp::Dots dots = {};
      rows.multiply_keys(keys_at, dots);
      sync_warp();
      next = resolve(next, start + kStride);
      if (more) copy<true>(next);
      commit_copies();

      typename Warp::Weights weights = {};
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if (8 * n >= work.rows) continue;
        const int row = 8 * n + lane / 4;
        rows.update_softmax(n, dots, start,
                            !Sparse<Rows>::keeps(p, work, start + lane % 4 * 8, row, row + 1),
                            weights);
      }

      wait_copies<1>();
      sync_warp();
      rows.add_values(values_at, start, weights);
      sync_warp();
      if (more) copy<false>(next);
      commit_copies();
    }
    rows.template gather<Parts>(warp, ballot(bad_block));
    sync_block();
    finish_item<Parts, Rows, kThreads>(args, thread, Warp::kValueUnit * Element::unit());
  }
#endif
};

template <typename Element, int kHeadSize>
GPU_KERNEL((TensorDecode<Element, kHeadSize>::kThreads),
           (TensorDecode<Element, kHeadSize>::kResidentBlocks))
void tensor_decode(const AttentionArgs args) {
#if GPU_TENSOR_CORES
  attend_items<TensorDecode<Element, kHeadSize>>(args);
#else
  trap();
#endif
}

template <typename Element, int kHeadSize>
AttentionKernel TensorDecode<Element, kHeadSize>::describe() {
  return {{kernel_function(tensor_decode<Element, kHeadSize>), kThreads, Parts::kEnd}, kRows};
}

}  // namespace paged_attention::gpu
