// Which element of mma.m16n8k16's matrices each lane holds, for 16-bit inputs and float32 sums.
// `index` counts a lane's elements through its registers, low half first.
#pragma once

namespace emulator {

struct Cell {
  int row, column;
};

// A is 16 x 16, with 8 elements in a lane.
constexpr Cell a_cell(int lane, int index) {
  return {lane / 4 + 8 * (index / 2 % 2), 2 * (lane % 4) + index % 2 + 8 * (index / 4)};
}

// B is 16 x 8, with 4.
constexpr Cell b_cell(int lane, int index) {
  return {2 * (lane % 4) + index % 2 + 8 * (index / 2), lane / 4};
}

// C is 16 x 8, with 4.
constexpr Cell c_cell(int lane, int index) {
  return {lane / 4 + 8 * (index / 2), 2 * (lane % 4) + index % 2};
}

// ldmatrix.x4.trans, whose 32 x 8 elements are a row from each lane, with 8 in a lane.
constexpr Cell transposed_cell(int lane, int index) {
  return {8 * (index / 2) + 2 * (lane % 4) + index % 2, lane / 4};
}

}  // namespace emulator
