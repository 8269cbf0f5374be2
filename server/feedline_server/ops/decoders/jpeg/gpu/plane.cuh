// One component of a patch, in shared memory: which blocks it needs, and its value at each pixel.
#include "image.cuh"

// Along one axis of the stored picture.
struct PlaneAxis {
  int shift;        // from a pixel to its sample
  int first_block;  // in the component
  int blocks;
  int last_pixel;  // of the picture

  // For the pixels from `begin` to before `end`.
  __device__ void cover(int begin, int end, bool smooth) {
    first_block = max(begin - smooth, 0) >> shift >> 3;
    blocks = (min(end - 1 + smooth, last_pixel) >> shift >> 3) - first_block + 1;
  }
  __device__ int nearest(int pixel) const { return (pixel >> shift) - 8 * first_block; }
  __device__ int second_nearest(int pixel) const {
    return nearest(pixel & 1 ? min(pixel + 1, last_pixel) : max(pixel - 1, 0));
  }
};

struct Plane {
  using Samples = Byte[PATCH_HEIGHT][PATCH_WIDTH];

  PlaneAxis y, x;
  bool smooth_y, smooth_x;
  int down, across, first_slot;  // its blocks in an MCU

  __device__ void cover(const Image& image, int component, int top, int bottom, int left, int right) {
    down = image.down[component], across = image.across[component], first_slot = 0;
    for (int c = 0; c < component; c++) first_slot += image.down[c] * image.across[c];
    // Half of a ratio of 1, 2 or 4 is its logarithm.
    y.shift = int(image.down[0]) / down / 2, y.last_pixel = image.height - 1;
    x.shift = int(image.across[0]) / across / 2, x.last_pixel = image.width - 1;
    // libjpeg repeats samples, and does not blend them, at other ratios and in a row of only one or two.
    const bool blends = y.shift < 2 && x.shift < 2 && !(x.shift == 1 && image.width <= 4);
    smooth_y = blends && y.shift, smooth_x = blends && x.shift;
    y.cover(top, bottom, smooth_y);
    x.cover(left, right, smooth_x);
  }

  __device__ int blocks() const { return y.blocks * x.blocks; }

  // `row` and `column` count from the plane's first block.
  __device__ const short* stored_block(const Image& image, short* coefficients, int row, int column) const {
    row += y.first_block, column += x.first_block;
    const int slot = first_slot + row % down * across + column % across;
    return stored_mcu(image, coefficients, row / down, column / across) + slot * 64;
  }

  // The nearer sample counts three times along each smooth axis. Ties round up and down by turns, as in libjpeg.
  __device__ int value(const Samples& samples, int row, int column) const {
    const Byte* near = samples[y.nearest(row)];
    const int here = x.nearest(column);
    if (!smooth_y) {
      return smooth_x ? (3 * near[here] + near[x.second_nearest(column)] + 1 + (column & 1)) >> 2 : near[here];
    }
    const Byte* far = samples[y.second_nearest(row)];
    const int blended = 3 * near[here] + far[here];
    if (!smooth_x) return (blended + 1 + (row & 1)) >> 2;
    const int beside = x.second_nearest(column);
    return (3 * blended + 3 * near[beside] + far[beside] + 8 - (column & 1)) >> 4;
  }
};
