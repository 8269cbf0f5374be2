// experimental.median_blur. median.py explains the keys and the two methods.
#include "../common/images.cuh"

// From the bits of a value to its key, or back. Only float32 has four bytes.
__device__ inline Bits swapped(Bits bits) {
  if constexpr (sizeof(Bits) == 4) return bits ^ (bits >> 31 & 0x7FFFFFFF);
  else return bits ^ Bits(1u << (8 * sizeof(Bits) - 1));
}

__device__ inline int middle(int a, int b, int c) { return max(min(a, b), min(max(a, b), c)); }

extern "C" __global__ void __launch_bounds__(THREADS) median(const Piece* __restrict__ pieces) {
  const Piece& piece = pieces[blockIdx.x];
  const int height = piece.height, width = piece.width, channels = piece.channels, count = width * channels;
  const int left = piece.before[0], up = piece.before[1], half = (2 * left + 1) * (2 * up + 1) / 2;
  for_each_place(piece, count, [&](long long plane, int y, int i) {
    const int x = i / channels;
    const Bits* __restrict__ image = at<const Bits>(piece.source) + plane * height * count + i % channels;
    const auto key = [&](int down, int across) -> int {
      const long long row = min(max(y + down, 0), height - 1);
      return swapped(image[row * count + min(max(x + across, 0), width - 1) * channels]);
    };
    int found;
    if (left == 1 && up == 1) {
      int lows[3], middles[3], highs[3];
#pragma unroll
      for (int column = 0; column < 3; column++) {
        const int a = key(-1, column - 1), b = key(0, column - 1), c = key(1, column - 1);
        lows[column] = min(min(a, b), c), middles[column] = middle(a, b, c), highs[column] = max(max(a, b), c);
      }
      const int low = max(max(lows[0], lows[1]), lows[2]), high = min(min(highs[0], highs[1]), highs[2]);
      found = middle(low, middle(middles[0], middles[1], middles[2]), high);
    } else {
      constexpr unsigned TOP = 1u << (8 * sizeof(Bits) - 1);
      found = 0u - TOP;
#pragma unroll 1
      for (unsigned bit = TOP; bit; bit >>= 1) {
        const int guess = found + bit;
        int below = 0;
        for (int down = -up; down <= up; down++)
          for (int across = -left; across <= left; across++) below += key(down, across) < guess;
        if (below <= half) found = guess;
      }
    }
    at<Bits>(piece.target)[(plane * height + y) * count + i] = swapped(found);
  });
}
