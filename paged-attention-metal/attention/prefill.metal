// The prefill kernel: a threadgroup takes one item of up to 64 rows, and each SIMD-group 8 of them,
// as one side of 8 x 8 matrices of float32.
//
// Each tile of K and then of V passes by in slabs of 64 channels, through two buffers, while the
// next slab is on its way. Which lane holds which element of a matrix is not specified, so the
// logits go through threadgroup memory. There lane (row, part) = (lane / 4, lane % 4) has 8 of
// them.
#include "attention/results.metal"

constant constexpr uint kHeadSize = CONFIG_HEAD_SIZE;
constant constexpr bool kPaged = CONFIG_BLOCK_SIZE != 0;
constant constexpr uint kMatrices = (kHeadSize + 7) / 8;  // along the channels
constant constexpr uint kSlabs = (kHeadSize + 63) / 64;
constant constexpr uint kSlabStride = 68;  // floats for each key, padded against bank conflicts
constant constexpr uint kRowStride = 40;   // a row's 32 logits, and its line of a diagonal matrix
constant constexpr uint kRunWords = 8 * sizeof(Stored) / 4;

typedef metal::simdgroup_float8x8 Matrix;

struct Shared {
  float slabs[2][kTileKeys * kSlabStride];
  float rows[kPrefillRows * kRowStride];
};

// A thread moves a run of 8 elements of each slab: one key's channels, or in the paged value cache
// one channel's keys.
struct Source {
  device const uchar* start;
  long piece;
  bool by_channel, present, bad;
  uint key, channel;  // of the run's first element, within the tile and the slab
  uint wanted;        // a bit for each of the 8 keys from `key` on
};

ALWAYS_INLINE Source
locate(thread const Context& c, thread const Work& work, bool values, uint tile, uint member) {
  const Addresses side = values ? c.p.values : c.p.keys;
  const bool by_channel = values && kPaged;
  const uint key = by_channel ? member % 4 * 8 : member / 8;
  Source source = {values ? c.tensors.values : c.tensors.keys,
                   side.piece,
                   by_channel,
                   false,
                   false,
                   key,
                   by_channel ? member / 4 : member % 8 * 8,
                   work.keys.bits(tile + key, by_channel ? 8 : 1)};
  if (source.wanted == 0) return source;
  const Place place = place_of(c.p.indexing, work.seq, int(tile + key));
  const long block = block_of(c.p.indexing, work.seq, place.column, c.read);
  source.present = uint(block) < c.p.num_blocks;
  source.bad = !source.present;
  if (source.present) source.start += side.offset(block, place.slot) + work.kv_head * side.head;
  return source;
}

// What is not there to be read is zero.
ALWAYS_INLINE void fetch(thread const Source& source, uint slab, thread uint* words) {
  constexpr uint kAtOnce = kRunWords < 4 ? kRunWords : 4;
  UNROLLED for (uint i = 0; i < kRunWords; i += kAtOnce) {
    const uint channel = 64 * slab + source.channel + (source.by_channel ? 0 : i);
    const uint byte = channel * uint(sizeof(Stored));
    const long at =
        source.by_channel ? channel * source.piece + 4 * i : byte / 16 * source.piece + byte % 16;
    UNROLLED for (uint j = 0; j < kAtOnce; ++j) words[i + j] = 0;
    if (source.present && channel < kHeadSize) load_words<kAtOnce>(source.start + at, words + i);
  }
}

// A key in a bad block becomes NaN, and with it the rows that keep it. Values in the other slots of
// a block may be NaN, which a weight of zero would not hide.
ALWAYS_INLINE void stage(thread const Source& source,
                         thread const uint* words,
                         bool keys,
                         threadgroup float* slab) {
  threadgroup float* to = slab + source.key * kSlabStride + source.channel;
  UNROLLED for (uint i = 0; i < 8; ++i) {
    const bool wanted = !source.by_channel || ((source.wanted >> i) & 1u) != 0;
    const float value = keys && source.bad ? not_a_number() : stored_value(words, i);
    to[source.by_channel ? i * kSlabStride : i] = wanted ? value : 0.0f;
  }
}

ALWAYS_INLINE float from_neighbour(float value, uint lane, uint mask) {
  return metal::simd_shuffle(value, ushort(lane ^ mask));
}

// What a lane knows of its row.
struct Softmax {
  KeySpan keys;
  int position;
  float slope, scale;
  Denominator own;  // over this lane's keys
};

// Turns the lane's 8 logits into weights, and returns the factor for the row's values so far. NaN
// stays in the sum alone: in a matrix, the zeros of the diagonal one would spread it to other rows.
ALWAYS_INLINE float weigh(
    thread Softmax& row, float softcap, uint first, uint lane, threadgroup float* logits) {
  const uint kept = row.keys.bits(first, 8);
  float own[8];
  float raised = row.own.maximum;
  UNROLLED for (uint i = 0; i < 8; ++i) {
    own[i] = logits[i] * row.scale;
    if (softcap != 0.0f) own[i] = capped(own[i], softcap);
    own[i] = ((kept >> i) & 1u) != 0 ? biased(own[i], row.slope, first + i, row.position)
                                     : minus_infinity();
    raised = metal::fmax(raised, own[i]);
  }
  raised = metal::fmax(raised, from_neighbour(raised, lane, 1));
  raised = metal::fmax(raised, from_neighbour(raised, lane, 2));
  const float fade = metal::exp(row.own.maximum - raised);
  row.own = Denominator{raised, row.own.sum * fade};
  UNROLLED for (uint i = 0; i < 8; ++i) {
    const float weight = metal::exp(own[i] - raised);
    row.own.sum += weight;
    logits[i] = metal::fmax(weight, 0.0f);
  }
  return metal::fmax(fade, 0.0f);
}

ALWAYS_INLINE void sync_lanes() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }

ALWAYS_INLINE void attend(thread const Context& c,
                          thread const Work& work,
                          uint simd_index,
                          uint lane,
                          threadgroup Shared& shared) {
  const uint member = simd_index * kLanes + lane, part = lane % 4;
  const int number = int(member / 4);
  const bool has_rows = int(8 * simd_index) < work.rows, has_row = number < work.rows;
  threadgroup float* rows = &shared.rows[8 * simd_index * kRowStride];
  threadgroup float* line = rows + lane / 4 * kRowStride;

  const Row row = work.row(c.p.group, metal::min(number, work.rows - 1));
  Softmax softmax = {work.keys_of(c.p.window, row),
                     work.seq.position(row.token),
                     slope_of(c, work, row),
                     logit_scale(c, work.kv_head),
                     {kLowest, 0.0f}};
  uint words[kRunWords];
  Source keys = locate(c, work, false, work.start, member);
  fetch(keys, 0, words);

  // 1. The query becomes matrices, 32 channels at a time.
  Matrix queries[kMatrices], results[kMatrices];
  device const Element* query = c.tensors.query + c.p.query.offset(work.seq.origin, row);
  UNROLLED for (uint m = 0; m < kMatrices; ++m) {
    results[m] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    if (m % 4 == 0) {
      sync_lanes();
      for (uint i = part; i < 32; i += 4) {
        line[i] = 8 * m + i < kHeadSize ? to_float(query[8 * m + i]) : 0.0f;
      }
      sync_lanes();
    }
    metal::simdgroup_load(queries[m], rows + m % 4 * 8, kRowStride);
  }

  // A buffer is written one barrier after its last reader has passed.
  for (uint tile = work.start; tile < work.keys.end; tile += kTileKeys) {
    // 2. Logits.
    const Source values = locate(c, work, true, tile, member);
    Matrix logits[4];
    UNROLLED for (uint j = 0; j < 4; ++j) logits[j] =
        metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    UNROLLED for (uint s = 0; s < kSlabs; ++s) {
      threadgroup float* slab = &shared.slabs[s % 2][0];
      stage(keys, words, true, slab);
      fetch(s + 1 < kSlabs ? keys : values, (s + 1) % kSlabs, words);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      if (!has_rows) continue;
      UNROLLED for (uint i = 0; i < 32; ++i) {
        if (8 * s + i / 4 >= kMatrices) continue;
        Matrix key;
        metal::simdgroup_load(key, slab + i % 4 * 8 * kSlabStride + i / 4 * 8, kSlabStride,
                              ulong2(0), true);
        metal::simdgroup_multiply_accumulate(logits[i % 4], queries[8 * s + i / 4], key,
                                             logits[i % 4]);
      }
    }

    // 3. Weights. A diagonal matrix rescales the results, which is rare after the first tiles.
    Matrix weights[4];
    if (has_rows) {
      UNROLLED for (uint j = 0; j < 4; ++j)
          metal::simdgroup_store(logits[j], rows + 8 * j, kRowStride);
      sync_lanes();
      const float fade = weigh(softmax, c.p.softcap, tile + 8 * part, lane, line + 8 * part);
      UNROLLED for (uint i = 0; i < 2; ++i) line[32 + 2 * part + i] =
          2 * part + i == lane / 4 ? fade : 0.0f;
      sync_lanes();
      UNROLLED for (uint j = 0; j < 4; ++j)
          metal::simdgroup_load(weights[j], rows + 8 * j, kRowStride);
      if (!metal::simd_all(fade == 1.0f)) {
        Matrix fades;
        metal::simdgroup_load(fades, rows + 32, kRowStride);
        UNROLLED for (uint m = 0; m < kMatrices; ++m)
            metal::simdgroup_multiply(results[m], fades, results[m]);
      }
    }

    // 4. Weighted values.
    keys = locate(c, work, false, tile + kTileKeys, member);
    UNROLLED for (uint s = 0; s < kSlabs; ++s) {
      threadgroup float* slab = &shared.slabs[(kSlabs + s) % 2][0];
      stage(values, words, false, slab);
      fetch(s + 1 < kSlabs ? values : keys, (s + 1) % kSlabs, words);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      if (!has_rows) continue;
      UNROLLED for (uint i = 0; i < 32; ++i) {
        const uint m = 8 * s + i % 8;
        if (m >= kMatrices) continue;
        Matrix value;
        metal::simdgroup_load(value, slab + i / 8 * 8 * kSlabStride + i % 8 * 8, kSlabStride);
        metal::simdgroup_multiply_accumulate(results[m], weights[i / 8], value, results[m]);
      }
    }
  }
  if (!has_rows) return;

  // 5. Results, 32 channels at a time. A row that keeps no key may have met another row's NaN.
  Denominator own = softmax.own;
  own.sum += from_neighbour(own.sum, lane, 1);
  own.sum += from_neighbour(own.sum, lane, 2);
  const Target target = target_of(c, work, metal::min(number, work.rows - 1));
  const Denominator total = completed(c, work, target, own);
  if (has_row && part == 0) write_denominator(c, target, total);
  const float fade = metal::exp(own.maximum - total.maximum), scale = result_scale(c, work.kv_head);
  UNROLLED for (uint first = 0; first < kMatrices; first += 4) {
    sync_lanes();
    UNROLLED for (uint j = 0; j < 4; ++j) {
      if (first + j < kMatrices)
        metal::simdgroup_store(results[first + j], rows + 8 * j, kRowStride);
    }
    sync_lanes();
    for (uint i = part; has_row && i < 32 && 8 * first + i < kHeadSize; i += 4) {
      const float value = own.sum == 0.0f ? 0.0f : line[i] * fade;
      write_value(c, target, 8 * first + i, share_of(value, total.sum) * scale);
    }
  }
}

kernel void prefill(ATTENTION_BUFFERS,
                    uint3 group [[threadgroup_position_in_grid]],
                    uint simd_index [[simdgroup_index_in_threadgroup]],
                    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Shared shared;
  const Context c = ATTENTION_CONTEXT;
  const uint count = count_items(c);
  for (uint number = group.x; number < count; number += c.schedule.launched) {
    const Work work = find_work(c, number);
    if (work.rows > 0) attend(c, work, simd_index, lane, shared);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }
}
