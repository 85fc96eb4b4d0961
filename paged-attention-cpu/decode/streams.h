// Fetches the blocks that the kernel needs next, a few lines with each step of its present work.
#pragma once

#include "vector/math.h"

namespace paged_attention::cpu {
namespace {

// With 512-bit vectors the arithmetic is so quick that prefetches come faster than memory answers.
// Zen 4 and 5 then drop some, and each that is dropped stalls a later load.
constexpr bool kOutrunsMemory = sizeof(Floats) >= 64;

// What an inner loop prefetches, with each `Size` bytes of work. It needs no load and no branch.
template <int Size>
class Streams {
 public:
  // `stride` is the bytes to advance in each step.
  INLINE Streams(const char* const* pieces, int64_t offset, unsigned stride) : stride_(stride) {
    UNROLL for (int i = 0; i < kStreams; ++i) next_[i] = pieces[i] + offset;
  }

  INLINE void step() {
    const char* address = next_[0];
    prefetch<Size, 2>(address);
    UNROLL for (int i = 1; i < kStreams; ++i) next_[i - 1] = next_[i];
    next_[kStreams - 1] = address + stride_;
  }

 private:
  const char* next_[kStreams];
  int64_t stride_;
};

class Prefetcher {
 public:
  // Aims at `size` bytes from `offset` past each of a tile's pieces.
  // `pace` is the bytes to fetch for 256 bytes of work. It leaves out `skipped` bytes of the first
  // kStreams pieces.
  INLINE Prefetcher(const char* const* pieces, int count, int64_t offset, int size, int pace,
                    int skipped = 0)
      : pieces_(pieces),
        end_(pieces + count),
        offset_(offset),
        size_(size),
        pace_(pace),
        done_(skipped * kStreams) {}

  // For a loop that works on `Size` bytes in each of its `steps`.
  template <int Size>
  INLINE Streams<Size> take(unsigned steps) {
    const int64_t stride = (Size * pace_ + 255) / 256;
    const Streams<Size> streams(pieces_, offset_ + done_ / kStreams, stride);
    done_ += steps * stride;
    if (done_ >= size_ * kStreams) {
      done_ = 0;
      if (end_ - pieces_ > kStreams) pieces_ += kStreams;
    }
    return streams;
  }

  // At once. Even with no work to hide behind, this is faster than the order in which K is used.
  INLINE void fetch_all() {
    const unsigned steps = (size_ + 63) / 64 * kStreams;
    for (auto left = end_ - pieces_; left > 0; left -= kStreams) {
      auto streams = take<64>(steps);
      for (unsigned i = 0; i < steps; ++i) streams.step();
    }
  }

 private:
  const char* const* pieces_;
  const char* const* end_;
  int64_t offset_;
  unsigned size_, pace_, done_;
};

}  // namespace
}  // namespace paged_attention::cpu
