// The portable attention kernel: float32 arithmetic, and nothing but loads, shuffles and barriers.
//
// A block walks its split 128 tokens at a time, for up to 8 heads, and reads each K and V byte
// once. A thread takes one token for the logits. A team of 32 lanes takes two heads for the
// softmax, and a quarter of the channels for the values.
#pragma once

#include "attention/results.cuh"

namespace paged_attention::gpu {

template <typename Element, int kHeadSize>
struct Portable {
  static constexpr int kTeams = 4, kThreads = kTeams * kLanes, kHeads = 8;
  static constexpr int kTeamHeads = kHeads / kTeams;
  static constexpr int kPack = kPackOf<Element>;
  // Loads that a thread has in flight.
  static constexpr int kBatch = Element::kBytes == 4 ? 8 : 4;
  // A step of values is kPack channels. A lane's chunk of it is one or two runs of tokens, which
  // belong to different channels if the block is shorter than the chunk.
  static constexpr int kTeamSteps = kHeadSize / kPack / kTeams;
  static constexpr int kRun = kPack < 8 ? kPack : 8, kRuns = kPack / kRun;
  static_assert(kHeadSize % (kPack * kBatch) == 0 && kBatch % kTeams == 0 && kLanes == kTileTokens);

  // Shared memory. The results take the query's place.
  static constexpr int kQueryAt = 0;
  static constexpr int kWeightsAt = kQueryAt + kHeads * kHeadSize * 4;
  static constexpr int kBlocksAt = kWeightsAt + kHeads * kThreads * 4;
  static constexpr int kSlopesAt = kBlocksAt + kThreads * 4;
  static constexpr int kPhasesAt = kSlopesAt + kHeads * 4;
  static constexpr int kDecaysAt = kPhasesAt + kHeads * 4;
  using Parts = Gathered<1, kHeads, kHeadSize, kQueryAt, kWeightsAt, kDecaysAt + kHeads * 4>;
  static constexpr uint32_t kUnread = UINT32_MAX;

  static AttentionKernel describe();

  const AttentionArgs& args;
  const Sequence& sequence;
  const int thread;
  const Heads heads = heads_of_block(args, kHeads);
  const int team = thread / kLanes, lane = thread % kLanes;
  const int steps = args.head_size / kPack;
  float max[kTeamHeads] = {}, sum[kTeamHeads] = {};
  float values[kHeads][kTeamSteps][kRuns] = {};

  static GPU_FUNCTION int weight_at(int head, int token) {
    return kWeightsAt + (head * kThreads + token) * 4;
  }

  // The dot product of `kCount` floats in shared memory with as many in registers.
  template <int kCount>
  static GPU_FUNCTION float dot(int offset, const float* factors) {
    float even = 0, odd = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const Chunk chunk = load_shared<Chunk>(offset + 4 * i);
      even += float_of(chunk.word[0]) * factors[i];
      odd += float_of(chunk.word[1]) * factors[i + 1];
      even += float_of(chunk.word[2]) * factors[i + 2];
      odd += float_of(chunk.word[3]) * factors[i + 3];
    }
    return even + odd;
  }

  GPU_FUNCTION void begin_split() {
    const QueryShare<kHeads, kHeadSize, kTeams> query(args, args.dtype, sequence, heads, thread);
#pragma unroll
    for (int i = 0; i < query.kRounds * query.kLoads; ++i) {
      store_shared<float>(kQueryAt + (query.head(i) * kHeadSize + query.channel(i)) * 4,
                          query.values[i]);
    }
    if (thread < kHeads) {
      store_shared<float>(kSlopesAt + 4 * thread, load_slope(args, heads, thread));
      store_shared<uint32_t>(kPhasesAt + 4 * thread, sparse_phase(args, heads, thread));
    }
#pragma unroll
    for (float& value : max) value = kLowestFloat;
  }

  template <typename Visit>
  GPU_FUNCTION void for_each_value(Visit visit) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head >= heads.count) continue;
#pragma unroll
      for (int i = 0; i < kTeamSteps * kRuns; ++i) visit(values[head][i / kRuns][i % kRuns], head);
    }
  }

  // One bit for each head that keeps the token's block.
  GPU_FUNCTION uint32_t keeping_heads(uint32_t token) const {
    if (!args.sparse.stride) return UINT32_MAX;
    const SparseBlock block(args, sequence, token);
    uint32_t keeping = 0;
#pragma unroll 1
    for (int head = 0; head < heads.count; ++head) {
      keeping |= uint32_t(block.kept_by(load_shared<uint32_t>(kPhasesAt + 4 * head))) << head;
    }
    return keeping;
  }

  GPU_FUNCTION void multiply_keys(uint32_t block, float (&dots)[kHeads]) const {
    const char* const source = first_chunk(args, args.keys, block, heads, lane);
#pragma unroll 1
    for (int step = 0; step < steps; step += kBatch) {
      Chunk chunks[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (step + i < steps) chunks[i] = load<Chunk>(source + (step + i) * step_bytes(args));
      }
      float keys[kBatch * kPack];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) unpack<Element>(chunks[i], keys + i * kPack);
      // Not `break`, in any such loop: clang would move all the arithmetic behind all the loads.
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        if (head >= heads.count) continue;
        dots[head] += dot<kBatch * kPack>(kQueryAt + (head * kHeadSize + step * kPack) * 4, keys);
      }
    }
  }

  // Leaves the token's logits, and the block that its values are in, in shared memory.
  GPU_FUNCTION void write_logits(uint32_t token, TableEntry entry, float scale) const {
    const uint32_t keeping = entry.good(args) ? keeping_heads(token) : 0;
    store_shared<uint32_t>(kBlocksAt + 4 * thread, keeping ? entry.block : kUnread);
    float dots[kHeads] = {};
    if (keeping) multiply_keys(entry.block, dots);
    const uint32_t attending = sequence.attends(token) ? keeping : 0;
    const float masked = entry.bad(args) ? not_a_number() : minus_infinity();
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head >= heads.count) continue;
      float logit = dots[head] * scale;
      if (args.softcap != 0) logit = cap_logit(args, logit);
      logit += load_shared<float>(kSlopesAt + 4 * head) * sequence.distance(token);
      store_shared<float>(weight_at(head, thread), attending >> head & 1 ? logit : masked);
    }
  }

  // Turns the logits into weights, and leaves each head's factor for the values so far.
  GPU_FUNCTION void update_softmax() {
#pragma unroll
    for (int i = 0; i < kTeamHeads; ++i) {
      // A team without a head shuffles too: it may share its wave with one that has.
      const int head = i * kTeams + team, offset = weight_at(head, 4 * lane);
      Chunk logits = {};
      if (head < heads.count) logits = load_shared<Chunk>(offset);
      float new_max = max[i];
#pragma unroll
      for (const uint32_t logit : logits.word) new_max = maximum(new_max, float_of(logit));
      new_max = max_of_lanes<kLanes>(new_max);
      const float decay = fast_exp(max[i] - new_max);
      max[i] = new_max;
      sum[i] *= decay;
#pragma unroll
      for (uint32_t& logit : logits.word) {
        const float weight = fast_exp(float_of(logit) - new_max);
        sum[i] += weight;
        logit = bits_of(weight);
      }
      store_shared<Chunk>(offset, logits);
      if (lane == 0) store_shared<float>(kDecaysAt + 4 * head, decay);
    }
  }

  // Where a run of the lane's chunk lies in its block's step, counted in elements.
  GPU_FUNCTION uint32_t element_of(int run) const {
    return (lane - start_of_block(args, lane)) * kPack + run * kRun;
  }

  // The run's first token, counted from the start of its tile.
  GPU_FUNCTION uint32_t token_of(int run) const {
    return start_of_block(args, lane) + element_of(run) - start_of_block(args, element_of(run));
  }

  // Adds the tile that begins `tile` tokens after `start`.
  GPU_FUNCTION void add_values(uint32_t start, int tile) {
    const uint32_t block = load_shared<uint32_t>(kBlocksAt + 4 * (tile + lane));
    if (block == kUnread) return;
    const char* const source = first_chunk(args, args.values, block, heads, lane);
    uint32_t attended = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      attended |= sequence.attended_bits<kRun>(start + tile + token_of(run)) << run * kRun;
    }

    constexpr int kLoads = kTeamSteps < kBatch ? kTeamSteps : kBatch;
#pragma unroll
    for (int first = 0; first < kTeamSteps; first += kLoads) {
      Chunk chunks[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int step = (first + i) * kTeams + team;
        if (step < steps) chunks[i] = load<Chunk>(source + step * step_bytes(args));
      }
      float loaded[kLoads][kPack];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          chunks[i].word[word] &= word_mask<Element::kBytes>(attended >> word * kPack / 4);
        }
        unpack<Element>(chunks[i], loaded[i]);
      }
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        if (head >= heads.count) continue;
#pragma unroll
        for (int token = 0; token < kPack; token += 4) {
          const int run = token / kRun;
          const Chunk weights =
              load_shared<Chunk>(weight_at(head, tile + token_of(run) + token % kRun));
#pragma unroll
          for (int i = 0; i < 4 * kLoads; ++i) {
            values[head][first + i % kLoads][run] +=
                float_of(weights.word[i / kLoads]) * loaded[i % kLoads][token + i / kLoads];
          }
        }
      }
    }
  }

  // Sums each channel over the runs and lanes that hold it, into Parts.
  GPU_FUNCTION void gather() {
    const int block_size = 1 << args.block_shift;
#pragma unroll 1
    for (int mask = 1; mask < kLanes; mask *= 2) {
      if (mask < block_size && mask * kPack >= block_size) continue;  // another channel's lane
      for_each_value([&](float& value, int) { value += shuffle_xor(value, mask); });
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (token_of(run) != 0) continue;
      const bool joined = kRuns == 2 && block_size > kRun;
      const int channel = team * kPack + (element_of(run) >> args.block_shift);
#pragma unroll
      for (int i = 0; i < kHeads * kTeamSteps; ++i) {
        const int head = i / kTeamSteps, step = i % kTeamSteps;
        const float* const runs = values[head][step];
        store_shared<float>(Parts::value(0, head, channel + step * kTeams * kPack),
                            joined ? runs[0] + runs[kRuns - 1] : runs[run]);
      }
    }
#pragma unroll
    for (int i = 0; i < kTeamHeads; ++i) {
      const float total = sum_of_lanes<kLanes>(sum[i]);
      if (lane != 0) continue;
      store_shared<float>(Parts::max(0, i * kTeams + team), max[i]);
      store_shared<float>(Parts::sum(0, i * kTeams + team), total);
    }
  }

  GPU_FUNCTION void attend(uint32_t number) {
    const Span split = sequence.split(args, number);
    TableEntry entry(args, sequence, split, split.begin + thread);
    const float scale = args.scale * load_scale(args.k_scale) * Element::unit();
    begin_split();
    sync_block();
#pragma unroll 1
    for (uint32_t start = split.begin; start < split.end; start += kThreads) {
      const TableEntry next(args, sequence, split, start + kThreads + thread);
      write_logits(start + thread, entry, scale);
      entry = next;
      sync_block();
      update_softmax();
      sync_block();
      for_each_value(
          [](float& value, int head) { value *= load_shared<float>(kDecaysAt + 4 * head); });
#pragma unroll 1
      for (int tile = 0; tile < kThreads; tile += kTileTokens) add_values(start, tile);
      sync_block();
    }
    gather();
    sync_block();
    write_results<Parts, kThreads>(args, sequence, heads, thread,
                                   destination_of(args, sequence, number),
                                   load_scale(args.v_scale) * Element::unit());
  }
};

template <typename Element, int kHeadSize>
GPU_KERNEL((Portable<Element, kHeadSize>::kThreads), 1)
void portable_attention(const AttentionArgs args) {
  attend_splits<Portable<Element, kHeadSize>>(args);
}

template <typename Element, int kHeadSize>
AttentionKernel Portable<Element, kHeadSize>::describe() {
  return {{kernel_function(portable_attention<Element, kHeadSize>), kThreads, Parts::kEnd}, kHeads};
}

}  // namespace paged_attention::gpu
