// The tensor-core attention kernel, for sm_80 and newer.
//
// Each warp streams its own tiles of 32 tokens through one K and one V buffer in shared memory,
// and refills either while it computes from the other, so the main loop has no block barrier.
// Up to 16 heads are the rows of both products, and each K and V byte is read once for all of them.
//
// A product's inner index may run in any order that both operands share. The orders here give a
// lane 16 adjacent bytes of a key, and 8 adjacent tokens of the logits and of a value channel.
// In the terms of multiply_add, lane (row, part) = (lane / 4, lane % 4) holds:
//   keys    chunks part, part + 4, ... of token 8 * (row / 2) + 2 * j + row % 2, for j = 0 to 3
//   logits  tokens 8 * part to 8 * part + 7, of heads row and row + 8
//   values  the same tokens, of channels row, row + 8, ...
#pragma once

#include <type_traits>

#include "attention/results.cuh"

namespace paged_attention::gpu {

template <typename Element, int kHeadSize>
struct TensorCore {
  static constexpr int kHeads = 16;
  static constexpr int kPack = kPackOf<Element>;
  // A step is one copy of 16 bytes by every lane: kPack channels of the tile.
  static constexpr int kSteps = kHeadSize / kPack, kStepBytes = kLanes * sizeof(Chunk);
  static constexpr int kTileBytes = kSteps * kStepBytes;
  static constexpr int kWarps = kTileBytes > (8 << 10) ? 2 : 4, kThreads = kWarps * kLanes;
  static constexpr int kResidentBlocks = kHeadSize > 128 ? 2 : 3;
  static_assert(kSteps % 4 == 0 && kLanes == kTileTokens);

  // Shared memory. A warp's results take the place of its buffers.
  static constexpr int kWarpBytes = 2 * kTileBytes;
  static constexpr int kQueryAt = kWarps * kWarpBytes;
  static constexpr int kScalesAt = kQueryAt + kHeads * kHeadSize * 2;
  using Parts = Gathered<kWarps, kHeads, kHeadSize, 0, kWarpBytes, kScalesAt + kHeads * 4>;
  static_assert(Parts::kEnd <= (99 << 10), "the most that sm_86, sm_89 and sm_120 give a block");

  static AttentionKernel describe();

#if GPU_TENSOR_CORES
  // An fp8 cache is multiplied as float16, whatever the query's dtype.
  static constexpr bool kFp8 = Element::kBytes == 1;
  static constexpr bool kBFloat16 = std::is_same_v<Element, BFloat16>;
  // Keeps small weights out of float16's subnormal range.
  static constexpr float kWeightScale = kBFloat16 ? 1 : 1 << 15;

  using Query = QueryShare<kHeads, kHeadSize, kWarps>;

  // What a lane knows of one tile.
  struct Tile {
    uint32_t block;  // that the lane copies from
    bool wanted;     // whether it does
    bool kept[2];    // whether the lane's heads keep the lane's 8 tokens
  };

  const AttentionArgs& args;
  const Sequence& sequence;
  const int thread;
  const Heads heads = heads_of_block(args, kHeads);
  const int warp = thread / kLanes, lane = thread % kLanes;
  const int row = lane / 4, part = lane % 4;
  const int keys_at = warp * kWarpBytes, values_at = keys_at + kTileBytes;
  float scales[2] = {}, slopes[2] = {}, max[2] = {kLowestFloat, kLowestFloat}, sum[2] = {};
  uint32_t phases[2] = {};
  float values[kHeadSize / 8][4] = {};
  bool bad_block = false;

  static GPU_FUNCTION uint32_t pack(float low, float high) {
    return kBFloat16 ? pack_bfloats(low, high) : pack_halves(low, high);
  }

  // Elements 2 * index and 2 * index + 1 of some words, as an operand.
  static GPU_FUNCTION uint32_t operand(const uint32_t* words, int index) {
    if constexpr (kFp8) {
      return Element::halves(words[index / 2], index % 2);
    } else {
      return words[index];
    }
  }

  // Both swizzles move a chunk within its 128 bytes, so that lanes that read together use
  // different banks: those read four steps of two keys, or the same channels of several blocks.
  GPU_FUNCTION int key_at(int step, int token) const {
    return keys_at + step * kStepBytes + (token ^ step % 4 * 2) * int(sizeof(Chunk));
  }

  // `byte` counts within the step of the block that holds `token`.
  GPU_FUNCTION int value_at(int step, int token, int byte) const {
    const int first = start_of_block(args, token);
    return values_at + step * kStepBytes + ((first * int(sizeof(Chunk)) + byte) ^ first * 4);
  }

  GPU_FUNCTION Tile resolve(uint32_t start, TableEntry entry) {
    Tile tile{0, entry.good(args), {true, true}};
    bad_block |= entry.bad(args);
    if (args.sparse.stride) {
      const SparseBlock block(args, sequence, start + 8 * part);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        tile.kept[i] = row + 8 * i < heads.count && block.kept_by(phases[i]);
      }
      tile.wanted &= (ballot(tile.kept[0] || tile.kept[1]) & 0x11111111u << lane / 8) != 0;
    }
    if (tile.wanted) tile.block = entry.block;
    return tile;
  }

  // Channels past the head size, and blocks that are not wanted, become zeros.
  template <bool kKeys>
  GPU_FUNCTION void copy(const Tile& tile) const {
    const char* source =
        first_chunk(args, kKeys ? args.keys : args.values, tile.block, heads, lane);
    const int steps = tile.wanted ? args.head_size / kPack : 0;
    const int byte = (lane - start_of_block(args, lane)) * sizeof(Chunk);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, source += step_bytes(args)) {
      copy_async(kKeys ? key_at(step, lane) : value_at(step, lane, byte), source, step < steps);
    }
  }

  GPU_FUNCTION Query load_query() const {
    const bool bfloat16 = kFp8 ? args.dtype == DType::kBFloat16 : kBFloat16;
    return Query(args, bfloat16 ? DType::kBFloat16 : DType::kFloat16, sequence, heads, thread);
  }

  // The power of two that brings a head's largest element to 2^14. Float16 then holds a bfloat16
  // query exactly, but for elements below 2^-31 of that one.
  static GPU_FUNCTION int float16_exponent(const float* elements) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < Query::kLoads; ++i) {
      largest = maximum(largest, maximum(elements[i], -elements[i]));
    }
    return 14 + 127 - greater<int>(bits_of(max_of_lanes<kLanes>(largest)) >> 23 & 255, 15);
  }

  static GPU_FUNCTION float power_of_two(int exponent) { return float_of((127 + exponent) << 23); }

  // Lays the query out as operands, one Chunk for each product and lane.
  GPU_FUNCTION void stage_query(const Query& query, float scale) const {
#pragma unroll
    for (int first = 0; first < Query::kRounds * Query::kLoads; first += Query::kLoads) {
      const int head = query.head(first);
      uint32_t pairs[Query::kLoads] = {};
      int exponent = 0;
      if (head < heads.count) {
        if constexpr (kFp8) exponent = float16_exponent(query.values + first);
#pragma unroll
        for (int i = 0; i < Query::kLoads; ++i) {
          const float element = query.values[first + i] * power_of_two(exponent);
          pairs[i] = pack(element, shuffle_xor(element, 1));
        }
      }
      if (lane == 0) store_shared<float>(kScalesAt + 4 * head, scale * power_of_two(-exponent));
      if (lane % 2) continue;
#pragma unroll
      for (int i = 0; i < Query::kLoads; ++i) {
        const int step = query.channel(i) / kPack, pair = query.channel(i) % kPack / 2;
        const int product = step / 4 * (kPack / 4) + pair / 2, holder = head % 8 * 4 + step % 4;
        store_shared<uint32_t>(query_at(product, holder) + 4 * (pair % 2 * 2 + head / 8), pairs[i]);
      }
    }
  }

  static GPU_FUNCTION int query_at(int product, int holder) {
    return kQueryAt + (product * kLanes + holder) * int(sizeof(Chunk));
  }

  // dots[j][2 * i + e] is for head row + 8 * i and token 8 * part + 2 * j + e.
  GPU_FUNCTION void multiply_keys(float (&dots)[4][4]) const {
#pragma unroll
    for (int step = 0; step < kSteps; step += 4) {
      Chunk keys[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        keys[j] =
            load_shared<Chunk>(key_at(part, row / 2 * 8 + 2 * j + row % 2) + step * kStepBytes);
      }
#pragma unroll
      for (int i = 0; i < kPack / 4; ++i) {
        const Chunk query = load_shared<Chunk>(query_at(step / 4 * (kPack / 4) + i, lane));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          multiply_add<kBFloat16>(dots[j], query, operand(keys[j].word, 2 * i),
                                  operand(keys[j].word, 2 * i + 1));
        }
      }
    }
  }

  // Turns head row + 8 * i's dots into its words of the weights, and rescales its sums.
  GPU_FUNCTION void update_softmax(int i, const float (&dots)[4][4], uint32_t first,
                                   uint32_t attended, Chunk (&weights)[2]) {
    float logits[8], new_max = max[i];
#pragma unroll
    for (int token = 0; token < 8; ++token) {
      logits[token] = dots[token / 2][2 * i + token % 2] * scales[i];
    }
    if (args.softcap != 0) {
#pragma unroll
      for (float& logit : logits) logit = cap_logit(args, logit);
    }
    const float distance = sequence.distance(first);
#pragma unroll
    for (int token = 0; token < 8; ++token) {
      const float logit = logits[token] + slopes[i] * (distance + token);
      logits[token] = attended >> token & 1 ? logit : minus_infinity();
      new_max = maximum(new_max, logits[token]);
    }
    new_max = max_of_lanes<4>(new_max);
    const float decay = fast_exp(max[i] - new_max);
    max[i] = new_max;
    sum[i] *= decay;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float low = fast_exp(logits[2 * j] - new_max),
                  high = fast_exp(logits[2 * j + 1] - new_max);
      sum[i] += low + high;
      weights[j / 2].word[j % 2 * 2 + i] = pack(low * kWeightScale, high * kWeightScale);
    }
#pragma unroll
    for (float (&channels)[4] : values) channels[2 * i] *= decay, channels[2 * i + 1] *= decay;
  }

  // values[n][2 * i + e] is for head row + 8 * i and channel 8 * n + 2 * part + e.
  GPU_FUNCTION void add_values(const Chunk (&weights)[2], uint32_t attended) {
    constexpr int kWords = 2 * Element::kBytes;
    const int token = 8 * part, within_block = token - start_of_block(args, token);
#pragma unroll
    for (int n = 0; n < kHeadSize / 8; ++n) {
      const int channel = 8 * n % kPack + row;
      const int byte = ((channel << args.block_shift) + within_block) * Element::kBytes;
      auto run = load_shared<Words<kWords>>(value_at(8 * n / kPack, token, byte));
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        run.word[i] &= word_mask<Element::kBytes>(attended >> i * 8 / kWords);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multiply_add<kBFloat16>(values[n], weights[i], operand(run.word, 2 * i),
                                operand(run.word, 2 * i + 1));
      }
    }
  }

  GPU_FUNCTION void gather() const {
    const float poison = ballot(bad_block) ? not_a_number() : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = row + 8 * i;
      const float total = sum_of_lanes<4>(sum[i]) + poison;
      if (head >= heads.count) continue;
      if (part == 0) {
        store_shared<float>(Parts::max(warp, head), max[i]);
        store_shared<float>(Parts::sum(warp, head), total);
      }
#pragma unroll
      for (int n = 0; n < kHeadSize / 8; ++n) {
        store_shared<Words<2>>(Parts::value(warp, head, 8 * n + 2 * part),
                               {bits_of(values[n][2 * i]), bits_of(values[n][2 * i + 1])});
      }
    }
  }

  GPU_FUNCTION void attend(uint32_t number) {
    constexpr uint32_t kStride = kWarps * kTileTokens;
    const Span split = sequence.split(args, number);
    uint32_t start = split.begin + warp * kTileTokens;
    const TableEntry first_entry(args, sequence, split, start + lane);
    TableEntry next_entry(args, sequence, split, start + kStride + lane);
    const float k_scale = load_scale(args.k_scale), v_scale = load_scale(args.v_scale);
    const Query query = load_query();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      phases[i] = sparse_phase(args, heads, row + 8 * i);
      slopes[i] = load_slope(args, heads, row + 8 * i);
    }

    // The first tile travels while the query is laid out.
    Tile tile = resolve(start, first_entry);
    if (start < split.end) {
      copy<true>(tile);
      commit_copies();
      copy<false>(tile);
      commit_copies();
    }
    stage_query(query, args.scale * k_scale * Element::unit());
    sync_block();
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = load_shared<float>(kScalesAt + 4 * (row + 8 * i));

    // Groups of copies alternate between K and V, so waiting for all but one gets the older.
#pragma unroll 1
    for (; start < split.end; start += kStride) {
      const bool more = start + kStride < split.end;
      const Tile next = resolve(start + kStride, next_entry);
      next_entry = TableEntry(args, sequence, split, start + 2 * kStride + lane);

      wait_copies<1>();
      sync_warp();
      float dots[4][4] = {};
      multiply_keys(dots);
      sync_warp();
      if (more) copy<true>(next);
      commit_copies();

      const uint32_t first = start + 8 * part, attended = sequence.attended_bits<8>(first);
      Chunk weights[2] = {};
      update_softmax(0, dots, first, tile.kept[0] ? attended : 0, weights);
      if (heads.count > 8) update_softmax(1, dots, first, tile.kept[1] ? attended : 0, weights);

      wait_copies<1>();
      sync_warp();
      add_values(weights, attended);
      sync_warp();
      if (more) copy<false>(next);
      commit_copies();
      tile = next;
    }
    gather();
    sync_block();
    write_results<Parts, kThreads>(args, sequence, heads, thread,
                                   destination_of(args, sequence, number),
                                   v_scale * (Element::unit() / kWeightScale));
  }
#endif
};

template <typename Element, int kHeadSize>
GPU_KERNEL((TensorCore<Element, kHeadSize>::kThreads),
           (TensorCore<Element, kHeadSize>::kResidentBlocks))
void tensor_core_attention(const AttentionArgs args) {
#if GPU_TENSOR_CORES
  attend_splits<TensorCore<Element, kHeadSize>>(args);
#else
  trap();
#endif
}

template <typename Element, int kHeadSize>
AttentionKernel TensorCore<Element, kHeadSize>::describe() {
  return {{kernel_function(tensor_core_attention<Element, kHeadSize>), kThreads, Parts::kEnd},
          kHeads};
}

}  // namespace paged_attention::gpu
