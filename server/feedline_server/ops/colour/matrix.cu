// Multiplies each pixel of BEFORE channels by a matrix, giving AFTER channels. matrix.py plans it.
#include "../common/convert.cuh"
#include "../common/memory.cuh"

struct Matrix {
  float rows[AFTER][BEFORE + 1];

  __device__ Out channel(int row, const float (&pixel)[BEFORE]) const {
    float total = pixel[0] * rows[row][0];
#pragma unroll
    for (int c = 1; c < BEFORE; c++) total += pixel[c] * rows[row][c];
    return convert<Out>(total + rows[row][BEFORE]);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) colour_matrix(const Piece* __restrict__ pieces) {
  const Piece& piece = pieces[blockIdx.x];
  const In* __restrict__ source = at<const In>(piece.source);
  Out* __restrict__ target = at<Out>(piece.target);
  const long long pixels = piece.pixels, own = blockIdx.y * THREADS + threadIdx.x, stride = gridDim.y * THREADS;
  Matrix matrix;
#pragma unroll
  for (int i = 0; i < AFTER * (BEFORE + 1); i++) matrix.rows[i / (BEFORE + 1)][i % (BEFORE + 1)] = piece.matrix[i];

  // A thread takes WIDTH pixels at once where wide loads and stores can move them, and otherwise one.
  const long long groups = is_aligned<WIDTH>(source) && is_aligned<WIDTH>(target) ? pixels / WIDTH : 0;
  float pixel[BEFORE];
  for (long long group = own; group < groups; group += stride) {
    Pack<In, WIDTH> values[BEFORE];
    Pack<Out, WIDTH> results[AFTER];
#pragma unroll
    for (int p = 0; p < BEFORE; p++) values[p] = load_aligned<WIDTH>(source + (group * BEFORE + p) * WIDTH);
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
#pragma unroll
      for (int c = 0; c < BEFORE; c++)
        pixel[c] = convert<float>(values[(i * BEFORE + c) / WIDTH][(i * BEFORE + c) % WIDTH]);
#pragma unroll
      for (int c = 0; c < AFTER; c++)
        results[(i * AFTER + c) / WIDTH][(i * AFTER + c) % WIDTH] = matrix.channel(c, pixel);
    }
#pragma unroll
    for (int p = 0; p < AFTER; p++) store_aligned<WIDTH>(target + (group * AFTER + p) * WIDTH, results[p]);
  }
  for (long long i = groups * WIDTH + own; i < pixels; i += stride) {
#pragma unroll
    for (int c = 0; c < BEFORE; c++) pixel[c] = convert<float>(source[i * BEFORE + c]);
#pragma unroll
    for (int c = 0; c < AFTER; c++) target[i * AFTER + c] = matrix.channel(c, pixel);
  }
}
