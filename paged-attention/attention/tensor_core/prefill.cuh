// The tensor-core prefill kernel, for sm_80 and newer.
//
// A block takes up to 128 rows, 32 for each warp, or half of that above head size 128. The warps
// share each tile of K and V. Together they copy the next one into a second pair of buffers while
// they multiply, so a tile costs one barrier.
#pragma once

#include "attention/results.cuh"
#include "attention/tensor_core/warp_rows.cuh"
#include "attention/work.cuh"

namespace paged_attention::gpu {

template <typename Element, int kHeadSize>
struct TensorPrefill {
  using Tile = TensorTile<Element, kHeadSize>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes;
  static constexpr int kBands = kHeadSize > 128 ? 1 : 2, kWarpRows = 16 * kBands;
  static constexpr int kRows = kWarps * kWarpRows;
  static_assert(kThreads == 4 * kTileKeys, "four threads copy a key");

  // Shared memory. The results take the place of the query and the tiles.
  static constexpr int kQueryAt = 0;
  static constexpr int kTilesAt = kQueryAt + kRows * kHeadSize * 2, kStageBytes = 2 * Tile::kBytes;
  static constexpr int kVotesAt = greater(kTilesAt + 2 * kStageBytes, kRows* kHeadSize * 4);
  using Rows = RowTable<kRows, kVotesAt + sizeof(Chunk)>;
  using Parts = Gathered<1, kRows, kHeadSize, 0, kVotesAt, Rows::kEnd, Rows::kMasksAt>;
  static_assert(Parts::kEnd <= (99 << 10), "the most that sm_86, sm_89 and sm_120 give a block");

  static AttentionKernel describe();

#if GPU_TENSOR_CORES
  using Warp = WarpRows<Element, kHeadSize, kBands, Rows, kQueryAt>;

  const AttentionArgs& args;
  const Work& work;
  const int thread;
  const Problem& p = args.problem;
  const int warp = thread / kLanes, lane = thread % kLanes, key = thread / 4;
  bool bad_block = false;

  GPU_FUNCTION void copy(int at, KeyEntry entry) {
    bad_block |= entry.bad(p);
    Tile::template copy<true>(args, at, Tile::template offset_of<true>(p, entry, work.kv_head), key,
                              lane % 4);
    Tile::template copy<false>(args, at + Tile::kBytes,
                               Tile::template offset_of<false>(p, entry, work.kv_head), key,
                               lane % 4);
    commit_copies();
  }

  GPU_FUNCTION void attend() {
    const int first_row = warp * kWarpRows;
    const bool has_rows = first_row < work.rows;
    const KeyEntry first_entry(args, work, work.start + key);
    KeyEntry next_entry(args, work, work.start + kTileKeys + key);
    Rows::describe(args, work, thread);
    if (work.start < work.keys.end) copy(kTilesAt, first_entry);
    sync_block();
#pragma unroll 1
    for (int row = 0; has_rows && row < kWarpRows; row += 8) {
      Warp::template stage_query<8>(args, work, first_row + row, 1, lane);
    }

    Warp rows(args, work, first_row, lane);
#pragma unroll 1
    for (uint32_t start = work.start; start < work.keys.end; start += kTileKeys) {
      const int stage = (start - work.start) / kTileKeys % 2, at = kTilesAt + stage * kStageBytes;
      // This tile has arrived, and every warp has left the other buffers.
      wait_copies<0>();
      sync_block();
      if (start + kTileKeys < work.keys.end) copy(kTilesAt + (1 - stage) * kStageBytes, next_entry);
      next_entry = KeyEntry(args, work, start + 2 * kTileKeys + key);
      if (!has_rows) continue;

      typename Warp::Dots dots = {};
      rows.multiply_keys(at, dots);
      typename Warp::Weights weights;
#pragma unroll
      for (int n = 0; n < 2 * kBands; ++n) rows.update_softmax(n, dots, start, false, weights);
      rows.add_values(at + Tile::kBytes, start, weights);
    }

    // Each warp has seen only a quarter of the table's entries.
    const uint32_t votes = ballot(bad_block);
    if (lane == 0) store_shared<uint32_t>(kVotesAt + 4 * warp, votes);
    sync_block();
    const Chunk all = load_shared<Chunk>(kVotesAt);
    if (has_rows)
      rows.template gather<Parts>(0, all.word[0] | all.word[1] | all.word[2] | all.word[3]);
    sync_block();
    finish_item<Parts, Rows, kThreads>(args, thread, Warp::kValueUnit * Element::unit());
  }
#endif
};

template <typename Element, int kHeadSize>
GPU_KERNEL((TensorPrefill<Element, kHeadSize>::kThreads), 2)
void tensor_prefill(const AttentionArgs args) {
#if GPU_TENSOR_CORES
  attend_items<TensorPrefill<Element, kHeadSize>>(args);
#else
  trap();
#endif
}

template <typename Element, int kHeadSize>
AttentionKernel TensorPrefill<Element, kHeadSize>::describe() {
  return {{kernel_function(tensor_prefill<Element, kHeadSize>), kThreads, Parts::kEnd}, kRows};
}

}  // namespace paged_attention::gpu
