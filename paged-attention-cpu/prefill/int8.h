// The engines that compute both products in 8-bit integers, by SageAttention's method.
//
// Each query and key has its own scale, and so has each channel of a tile's values. The tile's mean
// key and mean value are taken out first, and their products are added back in float32. Weights are
// relative to the tile's largest logit, so a large logit elsewhere does not round them to zero.
#pragma once

#include "prefill/quantise.h"
#include "prefill/softmax.h"

namespace paged_attention::cpu {
namespace {

// `Dots` has two dot products, `Keys` and `Values`. The queries are signed and the weights
// unsigned, and `kIsUnsigned` says what the instruction needs the tile's side to be.
template <typename Dots, typename Multiplier = VectorMultiplier>
class Int8Engine final : public Engine {
  using KeyDot = typename Dots::Keys;
  using ValueDot = typename Dots::Values;

 public:
  struct Arrays {
    Arrays(const EngineTask& task, Arena& arena)
        : channels(key_channels(task.params)),
          widest(std::max(channels, value_channels(task.params))),
          query_lines(channels + 2 + channels / 4 + Multiplier::kExtraLines),
          queries(arena.take<PanelLine>(task.panels * query_lines)),
          floats(arena.take<float>(kPrefillTileKeys * widest)),
          group(arena.take<float>(kGroupColumns * channels)),
          spare(arena.take<float>(Multiplier::kRearranges ? kPrefillTileKeys * widest / 4 : 0)),
          keys{arena.take<float>(Multiplier::words_for(channels / 4, kPrefillTileKeys)),
               arena.take<float>(kPrefillTileKeys), arena.take<float>(channels),
               KeyDot::kIsUnsigned},
          values{arena.take<float>(Multiplier::words_for(kPrefillTileKeys / 4, widest)),
                 arena.take<float>(widest), arena.take<float>(widest), ValueDot::kIsUnsigned} {}

    const int channels, widest, query_lines;
    PanelLine* const queries;
    float* const floats;  // one side of the tile, before it is quantised
    float* const group;
    float* const spare;  // for words that are yet to be rearranged
    const Quantised keys, values;
  };

  Int8Engine(const EngineTask& task, const Arrays& arrays)
      : p_(task.params),
        seq_(task.seq),
        logits_(lines_at(task.logits)),
        arrays_(arrays),
        packers_(packers_for<FloatCodec<float>>(p_)),
        key_order_(element_bytes(p_.dtype, p_.cache.format) == 4 ? 4 : 8) {}

  void load_queries(const Panel& panel) override {
    const Queries q = queries_of(panel);
    transpose_queries<FloatCodec<float>>(p_, panel.rows, kPanelRows, q.floats, logits_);
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats largest = splat(0x1p-100f), excess = {};
      for (int d = 0; d < p_.cache.key_size; ++d) {
        largest = maximum(VectorMath::abs(q.floats[d][v]), largest);
      }
      const Floats inverse = kLargestByte / largest;
      for (int w = 0; w < key_order_.words(p_.cache.key_size); ++w) {
        Floats bytes[4];
        UNROLL for (int b = 0; b < 4; ++b) {
          const Floats x = q.floats[key_order_.first_of(w) + b * key_order_.stride][v];
          bytes[b] = multiply_add(x, inverse, splat(kByteRounder + 128));
        }
        q.words[w][v] = join_bytes(bytes, 0x80);
        excess = add_excess<KeyDot>(q.words[w][v], excess);
      }
      q.scales[v] = largest * (1 / kLargestByte);
      q.excess[v] = excess;
    }
  }

  void select_tile(const PrefillTile& tile, int kv_head, bool) override {
    tile_ = &tile;
    kv_head_ = kv_head;
    keys_ = {};
  }

  void add(const Panel& panel, KeyRun, bool is_first, Lookahead& lookahead) override {
    if (!keys_.words) quantise_tile();
    const int key_size = p_.cache.key_size, value_size = p_.cache.value_size, keys = tile_->padded;
    lookahead.spread_over(divide_up(keys * (key_size + value_size), 4 * Multiplier::kStepWords));

    // 1. Dot products with the keys.
    const Queries q = queries_of(panel);
    const float scale = p_.scale * value_of(p_.cache.k_scale, kv_head_);
    PanelLine largest;
    ToLogits to_logits{{logits_, arrays_.keys.scales}, largest};
    multiply_mean_key(q.floats, to_logits.offsets);
    for (int v = 0; v < kPanelVectors; ++v) {
      to_logits.excess[v] = q.excess[v];
      to_logits.row_scales[v] = q.scales[v] * scale;
      to_logits.offsets[v] *= scale;
      largest[v] = splat(kLowest);
    }
    Multiplier::template multiply<KeyDot, kPanelVectors>(
        {q.words, keys_, key_order_.words(key_size), keys}, to_logits, lookahead);

    // 2. Weights.
    PanelLine* const sums = lines_at(panel.sums);
    const int channels = value_channels(p_), words = ByteOrder(values_run_).words(keys);
    if (is_first) std::memset(sums, 0, channels * sizeof(PanelLine));
    AddValues add_values{{sums, arrays_.values.scales}, arrays_.values.means};
    for (int v = 0; v < kPanelVectors; ++v) {
      const Logits column{logits_, v, tile_->first_key, keys};
      largest[v] = finish_logits(p_, seq_, panel.rows + v * kWidth, column, {}, largest[v]);
      for (int t = keys; t < 4 * words; ++t) column[t] = splat(-INFINITY);
      weigh(column, largest[v], words, sums[channels][v], sums[channels + 1][v], add_values);
    }

    // 3. Weighted sums of the values.
    Multiplier::template multiply<ValueDot, kPanelVectors>({logits_, values_, words, value_size},
                                                           add_values, lookahead);
  }

 private:
  struct Queries {
    PanelLine* floats;
    Floats *scales, *excess;
    PanelLine* words;
  };

  // results[c] = (sums[c] - excess) * column_scales[c] * row_scales + offsets.
  struct Dequantise {
    PanelLine* results;
    const float* column_scales;
    PanelLine excess, row_scales, offsets;

    template <typename Dot>
    INLINE Floats product(Ints sum, int v) const {
      return __builtin_convertvector(Dot::kIsUnsigned ? sum - (Ints)excess[v] : sum, Floats);
    }
  };

  struct ToLogits : Dequantise {
    Floats* largest;  // it keeps each row's largest result

    template <int Columns, int Vectors>
    INLINE void operator()(int first, const Ints (&sums)[Columns][Vectors]) const {
      PanelLine* __restrict const to = this->results + first;
      const float* const scales = this->column_scales + first;
      Floats* const most = largest;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats row_scale = this->row_scales[v], offset = this->offsets[v];
        Floats so_far = most[v];
        UNROLL for (int c = 0; c < Columns; ++c) {
          const Floats scaled = this->template product<KeyDot>(sums[c][v], v) * scales[c];
          so_far = maximum(to[c][v] = multiply_add(scaled, row_scale, offset), so_far);
        }
        most[v] = so_far;
      }
    }
  };

  // Here the offsets are the sums of the weights, which multiply the mean value.
  struct AddValues : Dequantise {
    const float* means;
    PanelLine decays;

    template <int Columns, int Vectors>
    INLINE void operator()(int first, const Ints (&sums)[Columns][Vectors]) const {
      PanelLine* __restrict const to = this->results + first;
      const float *const scales = this->column_scales + first, *const mean = means + first;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats row_scale = this->row_scales[v], weight = this->offsets[v], decay = decays[v];
        UNROLL for (int c = 0; c < Columns; ++c) {
          const Floats scaled = this->template product<ValueDot>(sums[c][v], v) * scales[c];
          to[c][v] =
              multiply_add(scaled, row_scale, multiply_add(to[c][v], decay, weight * mean[c]));
        }
      }
    }
  };

  // What a line adds to every product only because 128 was added to the tile's bytes.
  template <typename Dot>
  static INLINE Floats add_excess(Floats line, Floats excess) {
    if constexpr (Dot::kIsUnsigned) {
      return (Floats)Dot::accumulate((Bytes)line, Bytes{} + 128, (Ints)excess);
    }
    return excess;
  }

  Queries queries_of(const Panel& panel) const {
    PanelLine* const floats = arrays_.queries + panel.number * arrays_.query_lines;
    PanelLine* const rest = floats + arrays_.channels;
    return {floats, rest[0], rest[1], rest + 2};
  }

  NOINLINE void quantise_tile() {
    const int key_size = p_.cache.key_size, value_size = p_.cache.value_size, keys = tile_->padded;
    const Slab slab{*tile_, 0, keys, kv_head_};
    const Packed k = packers_.keys(p_.cache, slab, arrays_.floats);
    keys_ = arranged(arrays_.keys, key_order_.words(key_size), keys, [&](const Quantised& to) {
      return (k.run == 4 ? quantise_keys<4> : quantise_keys<8>)(k, key_size, keys, to,
                                                                arrays_.group);
    });
    const Packed v = packers_.values(p_.cache, slab, arrays_.floats);
    values_run_ = v.run;
    const auto quantise = v.run == 1   ? quantise_values<1>
                          : v.run == 4 ? quantise_values<4>
                                       : quantise_values<8>;
    values_ = arranged(arrays_.values, ByteOrder(v.run).words(keys), value_size,
                       [&](const Quantised& to) { return quantise(v, keys, value_size, to); });
  }

  template <typename Quantise>
  Packed arranged(Quantised to, int depth, int columns, Quantise quantise) const {
    if constexpr (Multiplier::kRearranges) {
      float* const words = std::exchange(to.words, arrays_.spare);
      return Multiplier::rearrange(quantise(to), depth, columns, words);
    } else {
      return quantise(to);
    }
  }

  NOINLINE void multiply_mean_key(const PanelLine* queries, PanelLine& products) const {
    Floats sums[4][kPanelVectors] = {};
    for (int d = 0; d < p_.cache.key_size; d += 4) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const Floats mean = splat(arrays_.keys.means[d + i]);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[i][v] = multiply_add(queries[d + i][v], mean, sums[i][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      products[v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
    }
  }

  // Turns one vector's logits into words of weights from 0 to 255, in place.
  NOINLINE void weigh(Logits logits, Floats tile_max, int words, Floats& max, Floats& denominator,
                      AddValues& add_values) const {
    const ByteOrder order(values_run_);
    Floats sums[4] = {}, excess = {};
    for (int w = 0; w < words; ++w) {
      const int first = order.first_of(w);
      Floats bytes[4];
      UNROLL for (int b = 0; b < 4; ++b) {
        const RoughExponential e = rough_exp(logits[first + b * order.stride] - tile_max, 255);
        bytes[b] = multiply_add(e.power, e.rest, splat(kByteRounder));
        sums[b] = multiply_add(e.power, e.rest, sums[b]);
      }
      logits[w] = join_bytes(bytes, 0);
      excess = add_excess<ValueDot>(logits[w], excess);
    }
    const int v = logits.vector;
    const Floats new_max = maximum(tile_max, max);
    add_values.excess[v] = excess;
    add_values.decays[v] = exp_of_negative(max - new_max);
    add_values.row_scales[v] = exp_of_negative(tile_max - new_max) * (1.0f / 255);
    add_values.offsets[v] = ((sums[0] + sums[1]) + (sums[2] + sums[3])) * add_values.row_scales[v];
    denominator = denominator * add_values.decays[v] + add_values.offsets[v];
    max = new_max;
  }

  const typename Multiplier::Registers registers_{};
  const AttentionParams& p_;
  const Sequence& seq_;
  PanelLine* const logits_;
  const Arrays arrays_;
  const Packers packers_;
  const ByteOrder key_order_;  // for the run in which the packers give K
  const PrefillTile* tile_ = nullptr;
  int kv_head_ = 0, values_run_ = 1;
  Packed keys_{}, values_{};
};

// What each of `Dots` has in common.
template <bool IsUnsigned>
struct ByteDot {
  using Operand = Bytes;
  using Sum = Ints;  // in any other type, gcc copies and spills the sums
  static constexpr int kDepth = 4;
  static constexpr bool kIsUnsigned = IsUnsigned;
};

template <typename Dots, typename Multiplier = VectorMultiplier>
constexpr EngineKind kInt8Engine =
    kind_of<Int8Engine<Dots, Multiplier>>(kPanelRows, kNeverBeatsDecode);

}  // namespace
}  // namespace paged_attention::cpu
