// What the attention kernels of each instruction set take and give.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernel_api.h"
#include "rules/softmax.h"

namespace paged_attention::cpu {

constexpr int kMaxHeadSize = 576;
constexpr int kWideHead = 256;  // larger ones are latent attention's
constexpr int kMaxBlockSize = 128;

// A row's channels in scratch memory. The padding lets every kernel work in whole vectors.
constexpr int padded_channels(int head_size) { return round_up(head_size, 32); }

inline int key_channels(const AttentionParams& p) { return padded_channels(p.cache.key_size); }
inline int value_channels(const AttentionParams& p) { return padded_channels(p.cache.value_size); }

// The part of `keys` that lies in `bounds`.
inline KeyRange within(KeyRange bounds, KeyRange keys) {
  return {std::clamp(keys.begin, bounds.begin, bounds.end),
          std::clamp(keys.end, bounds.begin, bounds.end)};
}

// Neighbouring rows of one sequence, over some of its keys. See rules/rows.h for their numbers.
struct Span {
  const Sequence* seq;
  int64_t first_row;
  int32_t rows;
  KeyRange keys;
};

inline RowOrder row_order(const AttentionParams& p, const Sequence& seq) {
  return {seq.tokens, p.num_heads / p.cache.num_heads};
}

// One row's softmax over some keys, before its division.
struct Sums {
  static constexpr int floats(int channels) { return channels + 16; }

  float* memory;
  int channels;  // padded

  // Of exp(logit - maximum) * V, without v_scale.
  float* values() const { return memory; }
  Denominator denominator() const { return {memory[channels], memory[channels + 1]}; }
  void set(Denominator total) const {
    memory[channels] = total.maximum;
    memory[channels + 1] = total.sum;
  }

  // The sums of a later row, which follow these.
  Sums operator[](int64_t row) const { return {memory + row * floats(channels), channels}; }
};

// to[i] = from[i] * factor, in `dtype`. `from` can be read up to its padded length.
using Narrow = void (*)(DType dtype, void* to, const float* from, int count, float factor);

struct EngineKind;
struct Panel;

// The kernel for a few rows of each KV head. It overwrites the sums of the span's rows, and works
// in the memory that scratch.h describes.
using Decode = void (*)(const AttentionParams&, const Span&, Sums, char* scratch);

// For a bfloat16 cache, in place of the kernels that widen it to float32. Either may be null.
struct Bf16Kernels {
  Decode decode;
  const EngineKind* engine;
};

// All that is compiled once for each instruction set.
struct Kernels {
  Decode decode;
  const EngineKind* float_engine;
  // to[j][i] = from[i][j], with both counts rounded up to whole vectors. Strides count floats.
  void (*transpose)(float* to, int to_stride, const float* from, int from_stride, int rows,
                    int columns);
  Narrow narrow;
  // Writes `size` values of each of the panel's rows, times that row's factor.
  void (*write_panel)(DType dtype, const Panel& panel, int size, const float* factors);
  // to[i] = from[i] / scale, from `dtype` to `format`.
  void (*encode)(DType dtype, CacheFormat format, void* to, const void* from, int64_t count,
                 float scale);

  // These need further instructions.
  Bf16Kernels bf16{};
  const EngineKind* int8_engine = nullptr;
};

inline bool has_bf16_cache(const AttentionParams& p) {
  return p.dtype == DType::kBFloat16 && p.cache.format == CacheFormat::kNative;
}

}  // namespace paged_attention::cpu
