// Filters of any shape. Each plane under the filter goes through shared memory if its tile and margin fit there, and
// is otherwise read from global memory tap by tap.
#include "tiles.cuh"

// 40 KiB, which holds the margin of a 31x31 filter over three channels.
constexpr int SHARED_FLOATS = 10240;

extern "C" __global__ void __launch_bounds__(THREADS)
    filter_any_size(const Part* __restrict__ parts, long long border) {
  __shared__ float shared[SHARED_FLOATS];
  const Part& part = parts[blockIdx.x];
  const int taps_z = part.taps[0], taps_y = part.taps[1], taps_x = part.taps[2];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Tile tile;
  for (long long job = blockIdx.y; tile.locate(part, job, border); job += gridDim.y) {
    const int top = tile.y - part.anchor[1], left = tile.column - part.anchor[2] * tile.channels;
    const int rows = TILE_ROWS + taps_y - 1, pitch = TILE_COLUMNS + (taps_x - 1) * tile.channels;
    const bool fits = (long long)rows * pitch <= SHARED_FLOATS;
    const float* weight = at<const float>(part.weights);
    // A thread's columns are 32 apart, so that a warp reads neighbours.
    float sums[ROWS][COLUMNS] = {};
    for (int dz = 0; dz < taps_z; dz++) {
      const int source_z = tile.z + dz - part.anchor[0];
      if (fits) {
        __syncthreads();
#pragma unroll 1
        for (int r = warp; r < rows; r += THREADS / 32) {
          const In* row = tile.row(source_z, top + r);
#pragma unroll 2
          for (int c = lane; c < pitch; c += 32) shared[r * pitch + c] = as_float(tile.element(row, left + c));
        }
        __syncthreads();
      }
#pragma unroll 1
      for (int dy = 0; dy < taps_y; dy++, weight += taps_x) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
          const int y = warp * ROWS + r;
          if (tile.y + y >= tile.result_height) break;
          if (fits) {
            const float* values = shared + (y + dy) * pitch + lane;
#pragma unroll 2
            for (int dx = 0; dx < taps_x; dx++, values += tile.channels) {
#pragma unroll
              for (int c = 0; c < COLUMNS; c++) sums[r][c] = fmaf(weight[dx], values[32 * c], sums[r][c]);
            }
            continue;
          }
          const In* row = tile.row(source_z, top + y + dy);
#pragma unroll
          for (int c = 0; c < COLUMNS; c++) {
            if (tile.column + lane + 32 * c >= tile.result_columns) break;
#pragma unroll 1
            for (int dx = 0, column = left + lane + 32 * c; dx < taps_x; dx++, column += tile.channels)
              sums[r][c] = fmaf(weight[dx], as_float(tile.element(row, column)), sums[r][c]);
          }
        }
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) {
        const int y = tile.y + warp * ROWS + r, column = tile.column + lane + 32 * c;
        if (y < tile.result_height && column < tile.result_columns)
          tile.result_row(tile.z, y)[column] = rounded<Out>(sums[r][c]);
      }
    }
  }
}
