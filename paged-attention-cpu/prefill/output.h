// Turns a panel's sums back into rows of the result. It narrows them first, so that a 16-bit result
// has half as many words to transpose.
#pragma once

#include "prefill/product.h"

namespace paged_attention::cpu {
namespace {

template <typename T>
void write_lines(const Panel& panel, int size, const float* factors) {
  constexpr int kInWord = 4 / sizeof(T);
  const PanelLine* const lines = lines_at(panel.sums);
  for (int v = 0; v * kWidth < panel.count; ++v) {
    const Floats factor = load<Floats>(factors + v * kWidth);
    // A row that kept no key gets zeros, though its neighbours' values may be NaN.
    const Bits kept = (Bits)(lines[padded_channels(size) + 1][v] != 0);
    const int rows = std::min(kWidth, panel.count - v * kWidth);
    for (int first = 0; first < size; first += kInWord * kWidth) {
      Floats square[kWidth];
      UNROLL for (int k = 0; k < kWidth; ++k) {
        const PanelLine* const from = lines + first + k * kInWord;
        if constexpr (kInWord == 1) {
          square[k] = (Floats)((Bits)(from[0][v] * factor) & kept);
        } else {
          square[k] = (Floats)(to_pair(T{}, from[0][v] * factor, from[1][v] * factor) & kept);
        }
      }
      transpose(square);
      for (int r = 0; r < rows; ++r) {
        char* const to = panel.rows[v * kWidth + r].out + first * sizeof(T);
        save_first(reinterpret_cast<T*>(to), square[r], size - first);
      }
    }
  }
}

// Kernels::write_panel.
template <typename = void>
void write_panel(DType dtype, const Panel& panel, int size, const float* factors) {
  with_dtype(dtype, [](auto element) { return write_lines<decltype(element)>; })(panel, size,
                                                                                 factors);
}

}  // namespace
}  // namespace paged_attention::cpu
