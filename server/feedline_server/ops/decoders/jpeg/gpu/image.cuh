// What every kernel of the decoder shares. launch.py declares Image, the verdicts and the sizes ahead of it.
//
// The table of Images is trusted: the host has checked its numbers. A file's bytes are not. No address and no
// loop's length follows from them without a bound.
#include "../../../common/memory.cuh"

using Byte = unsigned char;

__device__ inline int byte_of(const Image& image, long long offset) {
  return offset < image.size ? at<const Byte>(image.file)[offset] : 0;
}

// The coefficients of an MCU's first block, in zigzag order. Only MCUs that the window needs have any.
__device__ inline short* stored_mcu(const Image& image, short* coefficients, int row, int column) {
  const unsigned y = row - int(image.first_mcu[0]), x = column - int(image.first_mcu[1]);
  if (y >= unsigned(image.kept_mcus[0]) || x >= unsigned(image.kept_mcus[1])) return nullptr;
  return coefficients + (image.first_block + (y * unsigned(image.kept_mcus[1]) + x) * unsigned(image.mcu_blocks)) * 64;
}
