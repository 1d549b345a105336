// Which element of a matrix is number `i` of a lane's fragment, from the tables of PTX's manual.
// tests/full/test_cuda.py holds these to CUTLASS's.
#pragma once

namespace kvrelay::emulation {

struct Element {
  int row;
  int col;
};

// The operands of mma.m16n8k16: sum[16, 8] += left[16, 16] * right[16, 8].
constexpr Element LeftElement(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}
constexpr Element RightElement(int lane, int i) {
  return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4};
}
constexpr Element SumElement(int lane, int i) {
  return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2};
}

// One 8 x 8 matrix of ldmatrix.
constexpr Element MatrixElement(int lane, int i, bool transposes) {
  return transposes ? RightElement(lane, i) : SumElement(lane, i);
}

// Where the 128-byte swizzle puts a byte of shared memory.
constexpr int Swizzled(int offset) { return offset ^ (offset >> 7 & 7) << 4; }

}  // namespace kvrelay::emulation
