// How the decode kernels use their registers.
//
// They keep Rows x Vectors sums, so that each vector of the cache is loaded and decoded once for
// up to four rows.
#pragma once

#include "vector/codec.h"

namespace paged_attention::cpu {
namespace {

constexpr int kRegisterRows = 4;

// The sums of each row: as many as leave registers for the operands.
constexpr int vectors_for(int rows) { return rows <= kRowsForFourVectors ? 4 : 2; }

constexpr int sweeps_for(int rows) { return divide_up(rows, kRegisterRows); }

// Calls body(first, count) over even shares of `rows` that fit in registers.
template <typename Body>
INLINE void for_each_sweep(int rows, Body body) {
  for (int first = 0, left = sweeps_for(rows); left > 0; --left) {
    const int count = left == 1 ? rows - first : divide_up(rows - first, left);
    body(first, count);
    first += count;
  }
}

// Calls body(count) with the rows of a sweep as a type.
template <typename Body>
INLINE auto with_rows(int count, Body body) {
  if (count == 1) return body(std::integral_constant<int, 1>{});
  if (count == 2) return body(std::integral_constant<int, 2>{});
  if (count == 3) return body(std::integral_constant<int, 3>{});
  return body(std::integral_constant<int, 4>{});
}

// Hides a counter's value, so that the compiler makes no copies of the large loop around it.
template <typename Integer>
INLINE void hide(Integer& counter) {
  asm("" : "+r"(counter));
}

// sums[r][v] += cache(v) * factors(r, part), over the parts of each cache vector.
template <typename Codec, int Rows, int Vectors, typename Cache, typename Factors>
INLINE void accumulate(Floats (&sums)[Rows][Vectors], Cache cache, Factors factors) {
  // Whichever side is smaller stays in registers while the other passes by.
  constexpr int kHeld = Rows < Vectors ? 1 : Vectors;
  UNROLL for (int first = 0; first < Vectors; first += kHeld) {
    typename Codec::Operand parts[kHeld][Codec::kParts];
    UNROLL for (int v = 0; v < kHeld; ++v) Codec::decode(cache(first + v), parts[v]);
    UNROLL for (int part = 0; part < Codec::kParts; ++part) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Bytes factor = factors(r, part);
        UNROLL for (int v = 0; v < kHeld; ++v) {
          sums[r][first + v] = Codec::accumulate(parts[v][part], factor, sums[r][first + v]);
        }
      }
    }
  }
}

// Dot products whose terms lie side by side in a vector, four at a time: `count` is a multiple of
// four. `multiply(sums, i)` adds up the terms of products i and on, and `finish(r, i, folded)` gets
// one row's four products from i on, folded within each lane.
template <int Rows, typename Multiply, typename Finish>
INLINE void dot_products(unsigned count, Multiply multiply, Finish finish) {
  constexpr int kVectors = vectors_for(Rows);
  // The products of this turn and the one before, folded halfway. The changing index keeps them
  // out of the registers, which the operands need.
  Floats halfway[2][2][Rows];
  const auto end_folding = [&](unsigned first) ALWAYS {
    const auto& pairs = halfway[first / 4 % 2];
    UNROLL for (int r = 0; r < Rows; ++r) finish(r, first, fold_pairs(pairs[0][r], pairs[1][r]));
  };
  // Each fold ends one turn late. At once, its chain of latencies would hold up the next products.
  for (unsigned first = 0; first < count; hide(first += 4)) {
    for (unsigned i = 0; i < 4; i += kVectors) {
      if (kVectors < 4) hide(i);
      Floats sums[Rows][kVectors] = {};
      multiply(sums, first + i);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kVectors; v += 2) {
          halfway[first / 4 % 2][(i + v) / 2][r] = fold_pair(sums[r][v], sums[r][v + 1]);
        }
      }
    }
    if (first > 0) end_folding(first - 4);
  }
  end_folding(count - 4);
}

}  // namespace
}  // namespace paged_attention::cpu
