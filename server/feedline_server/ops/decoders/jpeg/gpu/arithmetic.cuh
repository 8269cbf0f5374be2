// libjpeg's accurate DCT and its conversion to RGB.
//
// The DCT is exact integer arithmetic between two roundings, so any order of the sums gives libjpeg's result.
#include "../../../common/rgb.cuh"

// What the 13-bit factors of its flow graph (Loeffler, Ligtenberg and Moschytz) add up to, by sample and frequency.
struct Weights {
  int even[4][4] = {
      {8192, 10703, 8192, 4433}, {8192, 4433, -8192, -10704}, {8192, -4433, -8192, 10704}, {8192, -10703, 8192, -4433}};
  int odd[4][4] = {
      {11363, 9633, 6437, 2260}, {9633, -2259, -11362, -6436}, {6437, -11362, 2261, 9633}, {2260, -6436, 9633, -11363}};
};

// Transforms the eight values that lie STRIDE apart, and divides them by 2^SHIFT.
template <int STRIDE, int SHIFT> __device__ inline void inverse_dct(int* values) {
  constexpr Weights W;
  // Unsigned, so that the sums of a damaged block wrap round and are not undefined.
  unsigned even[4], odd[4];
#pragma unroll
  for (int x = 0; x < 4; x++) {
    even[x] = 1 << (SHIFT - 1), odd[x] = 0;
#pragma unroll
    for (int u = 0; u < 4; u++) {
      even[x] += W.even[x][u] * unsigned(values[2 * u * STRIDE]);
      odd[x] += W.odd[x][u] * unsigned(values[(2 * u + 1) * STRIDE]);
    }
  }
#pragma unroll
  for (int x = 0; x < 4; x++) {
    values[x * STRIDE] = int(even[x] + odd[x]) >> SHIFT;
    values[(7 - x) * STRIDE] = int(even[x] - odd[x]) >> SHIFT;
  }
}

// The other way, for jpeg_compression_distortion.
template <int STRIDE, int SHIFT> __device__ inline void forward_dct(int* values) {
  constexpr Weights W;
  int sums[4], differences[4];
#pragma unroll
  for (int x = 0; x < 4; x++) {
    const int first = values[x * STRIDE], last = values[(7 - x) * STRIDE];
    sums[x] = first + last, differences[x] = first - last;
  }
#pragma unroll
  for (int u = 0; u < 4; u++) {
    int even = 1 << (SHIFT - 1), odd = even;
#pragma unroll
    for (int x = 0; x < 4; x++) even += W.even[x][u] * sums[x], odd += W.odd[x][u] * differences[x];
    values[2 * u * STRIDE] = even >> SHIFT, values[(2 * u + 1) * STRIDE] = odd >> SHIFT;
  }
}

// JFIF's equations, in 16-bit fixed point.
__device__ inline Rgb from_ycbcr(int luma, int blue, int red) {
  constexpr int HALF = 1 << 15;
  blue -= 128, red -= 128;
  return {clamp_to_byte(luma + ((91881 * red + HALF) >> 16)),
          clamp_to_byte(luma + ((HALF - 22554 * blue - 46802 * red) >> 16)),
          clamp_to_byte(luma + ((116130 * blue + HALF) >> 16))};
}
