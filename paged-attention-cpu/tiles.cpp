#include "tiles.h"

#include <algorithm>

#include "rows.h"

namespace paged_attention::cpu {
namespace {

// A call that reads about this much may find it all in the processor's caches.
constexpr double kCachedBytes = 16 << 20;

// A long tile spreads the cost of folding its sums, and a short one reads memory faster. So the
// length follows the arithmetic that each byte gets, and doubles for small heads.
int tile_capacity(const AttentionParams& p, const Span& span) {
  const int bytes = element_bytes(p.dtype, p.cache.format);
  const double read = 1.0 * p.num_seqs * span.seq->length * p.cache.num_heads *
                      (p.cache.key_size + p.cache.value_size) * bytes;
  if (read <= kCachedBytes || span.keys.end - span.keys.begin <= kPagedTileKeys) {
    return kPagedTileKeys;
  }
  const int length = p.cache.key_size <= 64 ? 256 : 128;
  const int64_t keys = length * row_order(p, *span.seq).rows_per_kv_head() / bytes;
  const int least = std::max(64, kStreams * p.cache.block_size);
  return static_cast<int>(std::min<int64_t>(std::max<int64_t>(keys, least), kPagedTileKeys));
}

// Takes up to `count` keys from the front of `left`.
KeyRange take_keys(KeyRange& left, int count) {
  const int32_t begin = left.begin;
  left.begin += std::min(count, left.end - begin);
  return {begin, left.begin};
}

}  // namespace

TileWalker::TileWalker(const AttentionParams& p, const Span& span)
    : piece_keys(p.cache.block_size / (p.cache.block_size * kStreams > kPagedTileKeys ? 2 : 1)),
      p_(p),
      seq_(*span.seq),
      capacity_(tile_capacity(p, span)),
      key_(span.keys.begin),
      end_(span.keys.end) {
  if (p.mask.memory.data) mask_.emplace(p, seq_, span.first_row, span.rows);
  if (p.sparsity.vert_stride <= 1) return;
  const auto head = static_cast<int32_t>(span.first_row);
  sparse_phase_ = sparse_phase(p.sparsity, head, p.num_heads, p.cache.num_heads);
}

bool TileWalker::next(Tile& tile) {
  if (key_ >= end_) return false;
  const KvCache& cache = p_.cache;
  const int size = cache.block_size, run = run_keys(size);
  const int bytes = element_bytes(p_.dtype, cache.format);
  const Addresses key_at = key_addresses(cache, bytes), value_at = value_addresses(cache, bytes);
  int units = 0;
  tile.pieces = 0;
  for (int32_t column = place_of(p_.indexing(), seq_, static_cast<int32_t>(key_)).column;
       key_ < end_ && units * kUnitKeys + size <= capacity_; key_ = int64_t{++column} * size) {
    const int32_t start = column * size;
    if (p_.sparsity.vert_stride > 1 &&
        !sparse_block(p_.sparsity, start, seq_.length).kept_by(sparse_phase_)) {
      continue;
    }
    const int from = static_cast<int>(key_ - start);
    const int to = static_cast<int>(std::min<int64_t>(end_ - start, size));
    if (mask_ && !mask_->keeps_any({start + from, start + to})) {
      if (tile.pieces > 0) break;
      continue;
    }
    const int64_t block = checked_block(p_, seq_, column);
    const char* keys = static_cast<const char*>(cache.key.memory.data) + key_at.offset(block, 0);
    const char* values =
        static_cast<const char*>(cache.value.memory.data) + value_at.offset(block, 0);
    const int first = from & -run;
    if (tile.pieces == 0) tile.begin = from - first;
    tile.end = units * kUnitKeys + to - first;
    for (int piece = 0; piece < size; piece += piece_keys) {
      tile.key_pieces[tile.pieces] = keys + piece * cache.key_size * bytes;
      tile.value_pieces[tile.pieces++] = values + piece * cache.value_size * bytes;
    }
    for (int slot = first; slot < to; slot += kUnitKeys, ++units) {
      tile.keys[units] = keys + slot * key_at.slot;
      tile.values[units] = values + slot * value_at.slot;
      tile.units[units] = start + slot;
    }
  }
  if (tile.pieces == 0) return false;
  tile.biased = mask_ && mask_->changes_any({tile.units[0] + tile.begin, tile.units[0] + tile.end});
  // The kernel reads whole vectors, so the padding must be memory of the cache too.
  std::fill(tile.keys + units, tile.keys + kTileUnits + 1, tile.keys[0]);
  std::fill(tile.values + units, tile.values + kTileUnits, tile.values[0]);
  std::fill_n(tile.key_pieces + tile.pieces, kStreams, tile.key_pieces[tile.pieces - 1]);
  std::fill_n(tile.value_pieces + tile.pieces, kStreams, tile.value_pieces[tile.pieces - 1]);
  return true;
}

FlashWalker::FlashWalker(const AttentionParams& p, const Span& span, int ahead)
    : p_(p), seq_(*span.seq), left_(span.keys), ahead_(ahead) {
  if (p.mask.memory.data)
    left_ = mask_.emplace(p, seq_, span.first_row, span.rows).trim_front(left_);
}

bool FlashWalker::next() {
  if (left_.begin == left_.end) return false;
  KeyRange range = take_keys(left_, kFlashTileKeys);
  if (mask_) {
    // The first key stays, even if another thread has just changed the mask.
    range.end = mask_->trim_back({range.begin + 1, range.end}).end;
    left_ = mask_->trim_front(left_);
  }
  biased = mask_ && mask_->changes_any(range);
  begin = 0;
  end = range.end - range.begin;
  padded = round_up(end, 4);
  for (int t = 0; t < end; t += kUnitKeys) units[t / kUnitKeys] = range.begin + t;

  const char** const values = lines + padded;
  const char** const later = values + padded;
  locate_keys(p_, seq_, range, lines, values);
  std::fill(lines + end, values, lines[end - 1]);
  std::fill(values + end, later, values[end - 1]);

  KeyRange rest = left_;
  const KeyRange coming = take_keys(rest, ahead_);
  const char* unused[kFlashTileKeys];
  locate_keys(p_, seq_, coming, later, unused);
  std::fill(later + (coming.end - coming.begin), later + ahead_, lines[end - 1]);
  return true;
}

void FlashWalker::pad_values_with_zeros(int64_t offset) {
  static constexpr float kZeros[kMaxHeadSize] = {};
  const auto start = reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(kZeros) - offset);
  std::fill(lines + padded + end, lines + 2 * padded, start);
}

bool PrefillTile::next() {
  if (left_.begin == left_.end) return false;
  begin = left_.begin % kUnitKeys;
  first_key = left_.begin - begin;
  const KeyRange range = take_keys(left_, kPrefillTileKeys - begin);
  end = range.end - first_key;
  padded = round_up(end, kUnitKeys);
  locate_keys(p_, seq_, range, keys + begin, values + begin);
  for (const char** lines : {keys, values}) {
    std::fill(lines, lines + begin, lines[begin]);
    std::fill(lines + end, lines + padded, lines[end - 1]);
  }
  present = coming;
  look_ahead();
  return true;
}

void PrefillTile::look_ahead() {
  KeyRange rest = left_;
  const KeyRange range = take_keys(rest, kPrefillTileKeys);
  coming.count = range.end - range.begin;
  locate_lines(p_, seq_, range, coming.keys, coming.values);
}

}  // namespace paged_attention::cpu
