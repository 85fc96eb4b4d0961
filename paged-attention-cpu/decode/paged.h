// The decode kernel for the paged layout.
//
// For each tile of keys it visits the span's KV heads in turn, since they are neighbours in each
// block. While it multiplies a head's keys it prefetches that head's values, and while it
// multiplies the values it prefetches the next keys, so arithmetic and memory never take turns.
#pragma once

#include "decode/paged_products.h"
#include "decode/softmax.h"

namespace paged_attention::cpu {
namespace {

// Memory alone sets the speed for a KV head with one row. Its blocks arrive a tenth faster if they
// are read in the order in which they are prefetched, and only this many bytes behind in each.
constexpr int kLeadBytes = 2304;

template <typename Codec>
void decode_paged(const AttentionParams& p, const Span& span, Sums totals, char* memory) {
  constexpr int kBytes = sizeof(typename Codec::Element), kStep = kStepElements<Codec>;
  const int key_size = p.cache.key_size, value_size = p.cache.value_size;
  const int block_size = p.cache.block_size;
  const int64_t key_stride = key_addresses(p.cache, kBytes).head;
  const int64_t value_stride = value_addresses(p.cache, kBytes).head;
  const int64_t width = row_order(p, *span.seq).rows_per_kv_head();
  const DecodeScratch scratch(p, span.rows, width, memory);
  const RowState* const rows = scratch.states;
  const auto logits = reinterpret_cast<float (*)[kPagedTileKeys]>(scratch.logits);
  alignas(64) char mask[kPagedTileKeys * kBytes];
  float decays[kStageRows];

  describe_rows(p, span, scratch.states);
  load_queries<InOrder<Codec>>(p, rows, span.rows, scratch.queries);
  start_sums(totals, span.rows);

  TileWalker walker(p, span);
  const int key_piece = walker.piece_keys * key_size * kBytes;
  const int value_piece = walker.piece_keys * value_size * kBytes;
  // Each side is fetched during the work on the other, at up to this many bytes for 256.
  const int key_pace = divide_up(256 * key_size, value_size);
  const int value_pace = divide_up(256 * value_size, key_size);
  constexpr bool kCanFollowClosely = kRawLanes<Codec> == 4;
  const bool follows_closely = kCanFollowClosely && width == 1 && block_size == 16 &&
                               key_piece == value_piece && key_piece > kLeadBytes;
  Tile tiles[2];
  if (!walker.next(tiles[0])) return;
  const int64_t first_keys = rows[0].kv_head * key_stride;
  Prefetcher(tiles[0].key_pieces, tiles[0].pieces, first_keys, key_piece, 256).fetch_all();

  for (bool more = true, odd = false; more; odd = !odd) {
    const Tile& tile = tiles[odd];
    more = walker.next(tiles[!odd]);
    const int padded = round_up(tile.end, kStep);
    std::memset(mask, 0, padded * kBytes);
    std::memset(mask + tile.begin * kBytes, 0xFF, (tile.end - tile.begin) * kBytes);

    for (int first = 0, count; first < span.rows; first += count) {
      const int kv_head = rows[first].kv_head;
      const int64_t left_in_head = (kv_head + 1) * width - span.first_row - first;
      count = static_cast<int>(std::min<int64_t>({kStageRows, span.rows - first, left_in_head}));
      const auto pace = [&](const Tile& target, int full) ALWAYS {
        return std::min(full,
                        full * target.pieces * walker.piece_keys / (sweeps_for(count) * padded));
      };

      const Slice keys{tile, kv_head * key_stride, key_size, block_size};
      const Slice values{tile, kv_head * value_stride, value_size, block_size};
      const bool last = first + count == span.rows;
      const Tile& next = last && more ? tiles[!odd] : tile;
      const int64_t next_keys = last ? first_keys : rows[first + count].kv_head * key_stride;

      // 1. Dot products with the keys.
      const float scale = p.scale * value_of(p.cache.k_scale, kv_head);
      const float* const queries = scratch.queries + first * key_channels(p);
      Prefetcher prefetcher(tile.value_pieces, tile.pieces, values.offset, value_piece,
                            pace(tile, value_pace));
      const bool is_close = follows_closely && tile.pieces <= kStreams;
      const char* in_order[3 * kStreams];
      if (is_close) {
        for (int i = 0; i < kStreams; ++i) {
          in_order[i] = tile.key_pieces[i] + keys.offset;
          in_order[kStreams + i] = tile.value_pieces[i] + values.offset;
          in_order[2 * kStreams + i] = next.key_pieces[i] + next_keys;
        }
        prefetcher = {in_order, 3 * kStreams, 0, key_piece, 256, kLeadBytes};
        if constexpr (kCanFollowClosely) {
          multiply_blocks_side_by_side<Codec>(keys, queries, scale, logits[0], prefetcher);
        }
      } else {
        for_each_sweep(count, [&](int r, int size) ALWAYS {
          const auto multiply =
              with_rows(size, [](auto n) { return multiply_paged_keys<Codec, n>; });
          multiply(keys, queries + r * key_channels(p), scale, logits + r, prefetcher);
        });
      }

      // 2. Weights.
      for (int r = 0; r < count; ++r) {
        decays[r] = weigh_keys<Codec>(p, *span.seq, rows[first + r], tile, padded, logits[r],
                                      totals[first + r]);
      }

      // 3. Weighted sums of the values.
      if (!is_close) {
        prefetcher = {next.key_pieces, next.pieces, next_keys, key_piece,
                      last && !more ? 0 : pace(next, key_pace)};
      }
      for_each_sweep(count, [&](int r, int size) ALWAYS {
        const auto multiply =
            with_rows(size, [&](auto n) { return values_product<Codec, n>(block_size); });
        multiply(values, logits + r, mask, decays + r, totals[first + r], prefetcher);
      });
    }
  }
}

}  // namespace
}  // namespace paged_attention::cpu
