// Each kernel's walk over a span's keys, a tile at a time. Block tables, sparsity and tails end
// here: a kernel sees one run of keys with some padding at its ends. Addresses are those of KV
// head 0, and the padding's can be read too.
#pragma once

#include <cstdint>
#include <optional>

#include "masks.h"
#include "scratch.h"
#include "span.h"

namespace paged_attention::cpu {

constexpr int kUnitKeys = 8;  // divides every block size of the paged layout
constexpr int kTileUnits = kPagedTileKeys / kUnitKeys;
static_assert(kPagedTileKeys >= kMaxBlockSize && kPagedTileKeys >= kFlashTileKeys);

// Blocks lie anywhere in memory, so the processor cannot foresee them. It fetches fastest when
// it is led through four side by side: fewer leave it idle, and more get in each other's way.
constexpr int kStreams = 4;

// Keys that lie together in a row of paged V, in every block and at every multiple of this number.
constexpr int run_keys(int block_size) { return block_size % 16 == 0 ? 16 : kUnitKeys; }

// What the softmax of a decode kernel needs.
struct TileKeys {
  int begin, end;             // the keys that count. The others may hold anything
  int32_t units[kTileUnits];  // the place in the sequence of each unit's first key
  bool biased;  // whether the mask changes any logit. The keys then follow one another
};

struct Tile : TileKeys {
  // For each unit: its first key's first channel.
  const char* keys[kTileUnits + 1];  // one more, to look ahead
  const char* values[kTileUnits];

  // For prefetching. The last piece repeats, up to a multiple of kStreams.
  int pieces;
  const char* key_pieces[kTileUnits + kStreams];
  const char* value_pieces[kTileUnits + kStreams];
};

// For decode in the paged layout.
class TileWalker {
 public:
  TileWalker(const AttentionParams& params, const Span& span);

  // Fills the next tile, or returns false at the end of the span.
  bool next(Tile& tile);

  // Large blocks are prefetched as two pieces each, so that a tile has enough for every stream.
  const int piece_keys;

 private:
  const AttentionParams& p_;
  const Sequence& seq_;
  const int capacity_;  // of a tile, in keys
  int64_t key_;
  const int64_t end_;
  uint32_t sparse_phase_ = 0;
  std::optional<MaskedRows> mask_;
};

// For decode in the other forms. It is its own current tile.
class FlashWalker : public TileKeys {
 public:
  FlashWalker(const AttentionParams& params, const Span& span, int ahead);

  bool next();

  // For the head at `offset`. A weight of zero would turn a repeated infinity into NaN.
  void pad_values_with_zeros(int64_t offset);

  int padded;  // the keys, with the last repeated up to a multiple of four
  // In the order of their use: the keys, the values, and `ahead` keys of the next tile.
  const char* lines[3 * kFlashTileKeys];

 private:
  const AttentionParams& p_;
  const Sequence& seq_;
  KeyRange left_;
  const int ahead_;
  std::optional<MaskedRows> mask_;
};

// A tile's memory, for prefetching.
struct TileLines {
  int count;
  const char* keys[kPrefillTileKeys];
  const char* values[kPrefillTileKeys];
};

// For prefill, in every form. It is its own current tile, which starts and ends with a whole unit.
class PrefillTile {
 public:
  PrefillTile(const AttentionParams& params, const Span& span)
      : p_(params), seq_(*span.seq), left_(span.keys) {
    look_ahead();
  }

  bool next();
  KeyRange range() const { return {first_key + begin, first_key + end}; }

  int32_t first_key;
  int begin, end, padded;  // the padding repeats the nearest key that counts
  const char* keys[kPrefillTileKeys];
  const char* values[kPrefillTileKeys];
  TileLines present, coming;

 private:
  void look_ahead();

  const AttentionParams& p_;
  const Sequence& seq_;
  KeyRange left_;
};

}  // namespace paged_attention::cpu
