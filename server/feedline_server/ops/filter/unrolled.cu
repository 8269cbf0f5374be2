// Small filters of one shape, which are limited by instructions and not by memory unless every loop is unrolled.
// The tile goes through shared memory in the source's type. A thread keeps the weights and its sums in registers, and
// converts each value once for all the taps over it.
#include "tiles.cuh"

constexpr int MARGIN = (TAPS_X - 1) * CHANNELS;
constexpr int SHARED_ROWS = TILE_ROWS + TAPS_Y - 1;
constexpr int A_MOVE = 16 / sizeof(In);
constexpr int MOVES_A_ROW = (TILE_COLUMNS + MARGIN + A_MOVE - 1) / A_MOVE, PITCH = MOVES_A_ROW * A_MOVE;
constexpr int MOVES = SHARED_ROWS * MOVES_A_ROW, MOVES_A_THREAD = (MOVES + THREADS - 1) / THREADS;

// Brings in the source's plane `z`, from `top` and `left` on.
__device__ inline void load_tile(Move<16>* shared, const Tile& tile, int z, int top, int left) {
  __shared__ const In* rows[SHARED_ROWS];
  if (threadIdx.x < SHARED_ROWS) rows[threadIdx.x] = tile.row(z, top + threadIdx.x);
  __syncthreads();
  // The moves from `first` to `end` of each row lie wholly inside the source.
  const int needed = min(TILE_COLUMNS, tile.result_columns - tile.column) + MARGIN;
  const int first = (max(-left, 0) + A_MOVE - 1) / A_MOVE;
  const int end = max(first, min((tile.width * CHANNELS - left) / A_MOVE, MOVES_A_ROW));
  // Every load is made, if only of a harmless address, so that they are all in flight at once.
  const void* harmless = at<const char>(reinterpret_cast<long long>(tile.source) & ~15ll);
  Move<16> loaded[MOVES_A_THREAD];
#pragma unroll
  for (int i = 0; i < MOVES_A_THREAD; i++) {
    const int move = min(int(threadIdx.x) + i * THREADS, MOVES - 1), place = move % MOVES_A_ROW;
    const In* row = rows[move / MOVES_A_ROW];
    const bool inside = row && place >= first && place < end;
    loaded[i] = load_anywhere(inside ? row + left + place * A_MOVE : harmless);
  }
  Pack<In, A_MOVE> fills;
#pragma unroll
  for (int i = 0; i < A_MOVE; i++) fills[i] = tile.fill;
#pragma unroll
  for (int i = 0; i < MOVES_A_THREAD; i++) {
    const int move = threadIdx.x + i * THREADS, place = move % MOVES_A_ROW;
    if (move >= MOVES || place < first || place >= end) continue;
    if (rows[move / MOVES_A_ROW]) shared[move] = loaded[i];
    else store_aligned<A_MOVE>(reinterpret_cast<In*>(shared + move), fills);
  }
  // What is left, at the ends of the rows, goes element by element.
  const int before = min(first * A_MOVE, needed), count = before + max(needed - end * A_MOVE, 0);
#pragma unroll 1
  for (int i = threadIdx.x; i < count * SHARED_ROWS; i += THREADS) {
    const int r = i % SHARED_ROWS, k = i / SHARED_ROWS, column = k < before ? k : k - before + end * A_MOVE;
    reinterpret_cast<In*>(shared)[r * PITCH + column] = tile.element(rows[r], left + column);
  }
  __syncthreads();
}

__device__ inline void store_row(const Tile& tile, int z, int y, int column, const float (&sums)[COLUMNS]) {
  if (y >= tile.result_height) return;
  Pack<Out, COLUMNS> results;
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) results[c] = rounded<Out>(sums[c]);
  Out* target = tile.result_row(z, y) + column;
  if (column + COLUMNS <= tile.result_columns && is_aligned<COLUMNS>(target))
    return store_aligned<COLUMNS>(target, results);
#pragma unroll
  for (int c = 0; c < COLUMNS; c++)
    if (column + c < tile.result_columns) target[c] = results[c];
}

// As many as the registers allow without spilling. One block loads while another computes.
constexpr int BLOCKS_AT_ONCE = TAPS_Z * TAPS_Y * TAPS_X <= 9 && TAPS_Z == 1 ? 3 : 2;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE)
    filter_unrolled(const Part* __restrict__ parts, long long border) {
  __shared__ Move<16> shared[MOVES];
  // Columns beyond the result's are not loaded, yet are summed with the others before they are dropped.
  for (int move = threadIdx.x; move < MOVES; move += THREADS) shared[move] = {};
  const Part& part = parts[blockIdx.x];
  const int own_row = threadIdx.x / 32 * ROWS, own_column = threadIdx.x % 32 * COLUMNS;
  float weights[TAPS_Z][TAPS_Y][TAPS_X];
#pragma unroll
  for (int i = 0; i < TAPS_Z * TAPS_Y * TAPS_X; i++)
    weights[i / (TAPS_Y * TAPS_X)][i / TAPS_X % TAPS_Y][i % TAPS_X] = at<const float>(part.weights)[i];
  Tile tile;
  for (long long job = blockIdx.y; tile.locate(part, job, border); job += gridDim.y) {
    // The source plane in hand is under tap dz of the result plane that sums[dz] belongs to.
    float sums[TAPS_Z][ROWS][COLUMNS] = {};
    const int planes = DEPTH == 1 ? 1 : min(DEPTH, tile.result_depth - tile.z) + TAPS_Z - 1;
    for (int plane = 0; plane < planes; plane++) {
      const int z = tile.z + plane;
      load_tile(shared, tile, z - part.anchor[0], tile.y - part.anchor[1], tile.column - part.anchor[2] * CHANNELS);
#pragma unroll
      for (int r = 0; r < ROWS + TAPS_Y - 1; r++) {
        constexpr int PACKS = (COLUMNS + MARGIN + COLUMNS - 1) / COLUMNS;
        float values[PACKS * COLUMNS];
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
          const In* source = reinterpret_cast<const In*>(shared) + (own_row + r) * PITCH + own_column + p * COLUMNS;
          const Pack<In, COLUMNS> pack = load_aligned<COLUMNS>(source);
#pragma unroll
          for (int c = 0; c < COLUMNS; c++) values[p * COLUMNS + c] = as_float(pack[c]);
        }
#pragma unroll
        for (int tap = 0; tap < TAPS_Z * TAPS_Y * TAPS_X; tap++) {
          const int dz = tap / (TAPS_Y * TAPS_X), dy = tap / TAPS_X % TAPS_Y, dx = tap % TAPS_X, y = r - dy;
          if (y < 0 || y >= ROWS) continue;
#pragma unroll
          for (int c = 0; c < COLUMNS; c++)
            sums[dz][y][c] = fmaf(weights[dz][dy][dx], values[c + dx * CHANNELS], sums[dz][y][c]);
        }
        constexpr int LAST = TAPS_Z - 1;
        const int done = r - (TAPS_Y - 1);
        if (done >= 0 && plane >= LAST)
          store_row(tile, z - LAST, tile.y + own_row + done, tile.column + own_column, sums[LAST][done]);
      }
#pragma unroll
      for (int i = TAPS_Z * ROWS * COLUMNS - 1; i >= 0; i--) {
        const int dz = i / (ROWS * COLUMNS), y = i / COLUMNS % ROWS, c = i % COLUMNS;
        sums[dz][y][c] = dz ? sums[dz - 1][y][c] : 0;
      }
    }
  }
}
