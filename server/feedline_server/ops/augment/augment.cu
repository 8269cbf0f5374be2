// Carries out each piece's operation (operations.py). A block has a thread for each of the LEVELS, and a job is up to
// PIXELS pixels. All of a block's threads take the same branch.
#include "../common/convert.cuh"
#include "../common/memory.cuh"
#include "../warp/sampling.cuh"

using Tables = In[3][LEVELS];

// Calls visit(pixel, its three results) for this thread's share of the piece.
template <class Visit> __device__ inline void for_pixels(const Piece& piece, Visit visit) {
  for (long long first = blockIdx.y * (long long)PIXELS; first < piece.pixels; first += gridDim.y * (long long)PIXELS) {
    const Offset end = min(first + PIXELS, piece.pixels);
    for (Offset pixel = first + threadIdx.x; pixel < end; pixel += LEVELS) {
      In results[3];
      visit(pixel, results);
#pragma unroll
      for (int c = 0; c < 3; c++) at<In>(piece.target)[3 * pixel + c] = results[c];
    }
  }
}

// As warp.cu does.
__device__ inline void warp(const Piece& piece, const In* source, float fill) {
  const int height = piece.height, width = piece.width;
  const float* matrix = piece.matrix;
  for_pixels(piece, [&](Offset pixel, In* results) {
    const float x = int(pixel % width) + 0.5f, y = int(pixel / width) + 0.5f;
    const Neighbours xs = locate(matrix[0] * x + (matrix[1] * y + matrix[2]), width, 3);
    const Neighbours ys = locate(matrix[3] * x + (matrix[4] * y + matrix[5]), height, Offset(3) * width);
#pragma unroll
    for (int c = 0; c < 3; c++) {
      if constexpr (LINEAR) results[c] = convert<In>(blend(source + c, fill, 0, ys, xs));
      else results[c] = is_outside(0, ys.first, xs.first) ? convert<In>(fill) : source[ys.first + xs.first + c];
    }
  });
}

// As the filter kernels do.
__device__ inline void filter(const Piece& piece, const In* source) {
  const Offset height = piece.height, width = piece.width;
  for_pixels(piece, [&](Offset pixel, In* results) {
    const Offset x = pixel % width, y = pixel / width;
    const Offset rows[] = {fold<Offset>(REFLECT_101, y - 1, height), y, fold<Offset>(REFLECT_101, y + 1, height)};
    const Offset columns[] = {fold<Offset>(REFLECT_101, x - 1, width), x, fold<Offset>(REFLECT_101, x + 1, width)};
#pragma unroll
    for (int c = 0; c < 3; c++) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < 9; tap++)
        sum = fmaf(piece.matrix[tap], float(source[3 * (rows[tap / 3] * width + columns[tap % 3]) + c]), sum);
      results[c] = In(rintf(fminf(fmaxf(sum, 0), 255)));
    }
  });
}

// As matrix.cu does.
__device__ inline void recolour(const Piece& piece, const In* source) {
  for_pixels(piece, [&](Offset pixel, In* results) {
    const float red = source[3 * pixel], green = source[3 * pixel + 1], blue = source[3 * pixel + 2];
#pragma unroll
    for (int c = 0; c < 3; c++) {
      const float* row = piece.matrix + 4 * c;
      results[c] = convert<In>(red * row[0] + green * row[1] + blue * row[2] + row[3]);
    }
  });
}

__device__ inline void fill_plain_tables(Tables& tables, const Piece& piece) {
  const int level = threadIdx.x;
  const float* terms = piece.matrix;
  const In result = piece.operation == SCALE
                        ? convert<In>(level * terms[0] + terms[1])
                        : In(((level & int(terms[0])) ^ (level >= terms[1] ? 255 : 0)) + (level < 128) * int(terms[2]));
  for (int c = 0; c < 3; c++) tables[c][level] = result;
}

__device__ inline void fill_tables_by_histograms(Tables& tables, const Piece& piece, const int* histograms) {
  __shared__ int sums[3][LEVELS], least[3], most[3];  // `sums` become the pixels up to each level
  __shared__ float means[3];
  const int level = threadIdx.x;
  for (int c = 0; c < 3; c++) sums[c][level] = histograms[(piece.histogram + c) * LEVELS + level];
  __syncthreads();
  if (const int c = threadIdx.x; c < 3) {
    long long total = 0;
    for (int i = 0, sum = 0; i < LEVELS; i++) {
      const int count = sums[c][i];
      if (count && !sum) least[c] = i;
      if (count) most[c] = i;
      total += (long long)count * i;
      sums[c][i] = sum += count;
    }
    means[c] = double(total) / double(piece.pixels);
  }
  __syncthreads();
  const float* terms = piece.matrix;
  for (int c = 0; c < 3; c++) {
    if (piece.operation == CONTRAST) {
      const float grey = double(means[0] * terms[1]) + double(means[1] * terms[2]) + double(means[2] * terms[3]);
      tables[c][level] = convert<In>((level - grey) * terms[0] + grey);
    } else if (least[c] == most[c]) {
      tables[c][level] = level;
    } else if (piece.operation == STRETCH) {
      tables[c][level] = convert<In>((level - least[c]) * (255.0f / float(most[c] - least[c])));
    } else {
      const int darkest = sums[c][least[c]], brighter = max(sums[c][level] - darkest, 0);
      tables[c][level] = int(rintf(float(brighter) * (255.0f / float(piece.pixels - darkest))));
    }
  }
}

extern "C" __global__ void __launch_bounds__(LEVELS)
    augment(const Piece* __restrict__ pieces, const int* __restrict__ histograms, float fill) {
  __shared__ Tables tables;
  const Piece piece = pieces[blockIdx.x];
  if (blockIdx.y * (long long)PIXELS >= piece.pixels) return;
  const In* __restrict__ source = at<const In>(piece.source);
  if (piece.operation == WARP) return warp(piece, source, fill);
  if (piece.operation == FILTER) return filter(piece, source);
  if (piece.operation == COLOUR) return recolour(piece, source);
  if (piece.operation < CONTRAST) fill_plain_tables(tables, piece);
  else fill_tables_by_histograms(tables, piece, histograms);
  __syncthreads();
  for_pixels(piece, [&](Offset pixel, In* results) {
#pragma unroll
    for (int c = 0; c < 3; c++) results[c] = tables[c][source[3 * pixel + c]];
  });
}
