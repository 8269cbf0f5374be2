// Reads an image of In at a point, by the constants LINEAR and BORDER.
#include "../common/borders.cuh"

// The offsets of the pixels on both sides of a point, negative for the fill value, and the second's weight.
struct Neighbours { Offset first, second; float weight; };

__device__ inline Neighbours locate(float point, int length, Offset stride) {
  if (LINEAR) point -= 0.5f;
  point = fmaxf(fminf(point, FARTHEST), -FARTHEST);  // NaN becomes the limit
  const float whole = floorf(point);
  const int before = fold(BORDER, int(whole), length), after = fold(BORDER, int(whole) + 1, length);
  return {before < 0 ? -1 : before * stride, after < 0 ? -1 : after * stride, point - whole};
}

__device__ inline bool is_outside(Offset z, Offset y, Offset x) { return BORDER == CONSTANT && (z | y | x) < 0; }

__device__ inline float between(float one, float other, float weight) { return one + (other - one) * weight; }

__device__ inline float blend(const In* image, float fill, Offset z, Neighbours y, Neighbours x) {
  const auto pixel = [&](Offset row, Offset column) {
    return is_outside(z, row, column) ? fill : float(image[z + row + column]);
  };
  const auto line = [&](Offset row) { return between(pixel(row, x.first), pixel(row, x.second), x.weight); };
  return between(line(y.first), line(y.second), y.weight);
}
