// The engines that multiply in float32, or in pairs of bfloat16 with float32 sums.
#pragma once

#include "prefill/softmax.h"

namespace paged_attention::cpu {
namespace {

// results[c] = results[c] * decays + sums[c] or, without decays, sums[c] * scale.
struct AddOrScale {
  PanelLine* results;
  const Floats* decays;
  float scale;
  Floats* largest;  // without decays, it keeps each row's largest result

  template <int Columns, int Vectors>
  INLINE void operator()(int first, const Floats (&sums)[Columns][Vectors]) const {
    PanelLine* const to = results + first;
    if (const Floats* const kept = decays) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats decay = kept[v];
        UNROLL for (int c = 0; c < Columns; ++c) {
          to[c][v] = multiply_add(to[c][v], decay, sums[c][v]);
        }
      }
    } else {
      const Floats factor = splat(scale);
      Floats* const most = largest;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats so_far = most[v];
        UNROLL for (int c = 0; c < Columns; ++c) {
          so_far = maximum(to[c][v] = sums[c][v] * factor, so_far);
        }
        most[v] = so_far;
      }
    }
  }
};

template <typename Codec, typename Multiplier = VectorMultiplier>
class ExactEngine final : public Engine {
  static constexpr int kDepth = Codec::kDepth;

 public:
  struct Arrays {
    Arrays(const EngineTask& task, Arena& arena)
        : key_words(key_channels(task.params) / kDepth),
          queries(arena.take<PanelLine>(task.panels * key_words)),
          keys(arena.take<float>(std::max(key_room(), value_room(task.params)))),
          values(arena.take<float>(value_room(task.params))),
          spare(arena.take<float>(
              Multiplier::kRearranges ? std::max(key_room(), value_room(task.params)) : 0)) {}

    int key_room() const { return Multiplier::words_for(key_words, kPrefillTileKeys); }
    static int value_room(const AttentionParams& p) {
      return Multiplier::words_for(kPrefillTileKeys / kDepth, value_channels(p));
    }

    const int key_words;
    PanelLine* const queries;
    float* const keys;  // or a slab of either side
    float* const values;
    float* const spare;  // for words that are yet to be rearranged
  };

  ExactEngine(const EngineTask& task, const Arrays& arrays)
      : p_(task.params),
        seq_(task.seq),
        logits_(lines_at(task.logits)),
        arrays_(arrays),
        packers_(packers_for<Codec>(p_)) {}

  void load_queries(const Panel& panel) override {
    transpose_queries<Codec>(p_, panel.rows, panel.count, queries_of(panel), logits_);
  }

  void select_tile(const PrefillTile& tile, int kv_head, bool is_shared) override {
    tile_ = &tile;
    kv_head_ = kv_head;
    is_shared_ = is_shared;
    keys_ = values_ = {};
  }

  void add(const Panel& panel, KeyRun run, bool is_first, Lookahead& lookahead) override {
    const PrefillTile& tile = *tile_;
    const int begin = std::max(run.keys.begin - tile.first_key, 0) & -kUnitKeys;
    const int end =
        round_up(std::clamp(run.keys.end - tile.first_key, begin + 1, tile.end), kUnitKeys);
    const int key_size = p_.cache.key_size, value_size = p_.cache.value_size;
    const int vectors = divide_up(panel.count, kWidth), slab = slab_keys();
    if (is_shared_ && !keys_.words) {
      keys_ = pack_keys(0, tile.padded, arrays_.keys);
      values_ = pack_values(0, tile.padded, arrays_.values);
    }
    lookahead.spread_over(
        divide_up((end - begin) * (key_size + value_size), kDepth * Multiplier::kStepWords));

    // 1. Dot products with the keys.
    const float scale = p_.scale * value_of(p_.cache.k_scale, kv_head_);
    PanelLine largest;
    std::fill_n(largest, kPanelVectors, splat(kLowest));
    for (int t = begin; t < end; t += slab) {
      const int count = std::min(slab, end - t);
      multiply({queries_of(panel), keys_from(t, count), key_size / kDepth, count},
               {logits_ + (t - begin), nullptr, scale, largest}, vectors, lookahead);
    }

    // 2. Weights.
    PanelLine* const sums = lines_at(panel.sums);
    PanelLine &maxima = sums[value_channels(p_)], &denominators = sums[value_channels(p_) + 1];
    PanelLine decays, ones;
    for (int v = 0; v < vectors; ++v) {
      const Logits column{logits_, v, tile.first_key + begin, end - begin};
      largest[v] = finish_logits(p_, seq_, panel.rows + v * kWidth, column, run.biased, largest[v]);
      decays[v] = weigh_logits<Codec>(column, largest[v], maxima[v], denominators[v]);
      ones[v] = splat(1);
    }
    std::memset(logits_ + (end - begin) / kDepth, 0, Multiplier::kExtraLines * sizeof(PanelLine));

    // 3. Weighted sums of the values.
    const Floats* kept = is_first ? nullptr : decays;
    for (int t = begin; t < end; t += slab, kept = ones) {
      const int count = std::min(slab, end - t);
      multiply({logits_ + (t - begin) / kDepth, values_from(t, count), count / kDepth, value_size},
               {sums, kept, 1, largest}, vectors, lookahead);
    }
  }

 private:
  template <int Vectors = kPanelVectors>
  static INLINE void multiply(const Operands& operands, const AddOrScale& finish, int vectors,
                              Lookahead& lookahead) {
    if constexpr (Vectors > 1) {
      if (vectors < Vectors) return multiply<Vectors - 1>(operands, finish, vectors, lookahead);
    }
    Multiplier::template multiply<Codec, Vectors>(operands, finish, lookahead);
  }

  PanelLine* queries_of(const Panel& panel) const {
    return arrays_.queries + panel.number * arrays_.key_words;
  }

  // A tile that several panels share is packed whole, once. For one panel it is packed as it is
  // used, in slabs that stay in the L1 cache.
  int slab_keys() const {
    constexpr int kSlabWords = 4096;
    const int channels = std::max(key_channels(p_), value_channels(p_));
    if (is_shared_) return kPrefillTileKeys;
    // So few keys of a wide head would fit, that loading and saving the sums would cost more.
    if (channels > kWideHead) return kPrefillTileKeys / 2;
    return round_up(kSlabWords * kDepth / channels, kUnitKeys);
  }

  // Each gives `count` keys from `t` on. A slab lasts until the next call of either.
  Packed keys_from(int t, int count) const {
    if (!is_shared_) return pack_keys(t, t + count, arrays_.keys);
    return {keys_.words + t / kGroupColumns * keys_.group_words, keys_.group_words, keys_.run};
  }

  Packed values_from(int t, int count) const {
    if (!is_shared_) return pack_values(t, t + count, arrays_.keys);
    return {values_.words + t / kDepth * Multiplier::kWordsPerDepth, values_.group_words,
            values_.run};
  }

  Packed pack_keys(int begin, int end, float* to) const {
    return pack(packers_.keys, begin, end, p_.cache.key_size / kDepth, end - begin, to);
  }

  Packed pack_values(int begin, int end, float* to) const {
    return pack(packers_.values, begin, end, (end - begin) / kDepth, p_.cache.value_size, to);
  }

  Packed pack(Packers::Pack packer, int begin, int end, int depth, int columns, float* to) const {
    const Slab slab{*tile_, begin, end, kv_head_};
    if constexpr (Multiplier::kRearranges) {
      return Multiplier::rearrange(packer(p_.cache, slab, arrays_.spare), depth, columns, to);
    } else {
      return packer(p_.cache, slab, to);
    }
  }

  const typename Multiplier::Registers registers_{};
  const AttentionParams& p_;
  const Sequence& seq_;
  PanelLine* const logits_;
  const Arrays arrays_;
  const Packers packers_;
  const PrefillTile* tile_ = nullptr;
  int kv_head_ = 0;
  bool is_shared_ = false;
  Packed keys_{}, values_{};  // of a shared tile, once it is packed
};

}  // namespace
}  // namespace paged_attention::cpu
