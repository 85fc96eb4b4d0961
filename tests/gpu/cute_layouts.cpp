// Compares the emulator's fragment layouts with CuTe's, and prints how many cells agree.
#include <cstdio>
#include <cute/tensor.hpp>

#include "fragments.h"

// A CuTe layout maps (lane, index) to a cell's number, counted down the columns. Its B is N x K.
template <typename Layout, typename Number>
int agreeing(Layout layout, Number number) {
  int count = 0;
  for (int lane = 0; lane < cute::size<0>(layout); ++lane) {
    for (int i = 0; i < cute::size<1>(layout); ++i) count += layout(lane, i) == number(lane, i);
  }
  return count;
}

template <typename Instruction>
void compare() {
  using Traits = cute::MMA_Traits<Instruction>;
  using namespace emulator;
  const auto a = [](int lane, int i) { return a_cell(lane, i).row + 16 * a_cell(lane, i).column; };
  const auto b = [](int lane, int i) { return b_cell(lane, i).column + 8 * b_cell(lane, i).row; };
  const auto c = [](int lane, int i) { return c_cell(lane, i).row + 16 * c_cell(lane, i).column; };
  std::printf("%d %d %d\n", agreeing(typename Traits::ALayout{}, a),
              agreeing(typename Traits::BLayout{}, b), agreeing(typename Traits::CLayout{}, c));
}

// For a copy it maps (lane, bit) to a bit of the rows that the lanes name.
void compare_transposed_load() {
  const cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>::DstLayout layout;
  int count = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const emulator::Cell cell = emulator::transposed_cell(lane, i);
      count += layout(lane, 16 * i) == 16 * (8 * cell.row + cell.column);
    }
  }
  std::printf("%d\n", count);
}

int main() {
  compare_transposed_load();
  compare<cute::SM80_16x8x16_F32F16F16F32_TN>();
  compare<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
}
