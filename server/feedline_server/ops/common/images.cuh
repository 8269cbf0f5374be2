// For kernels that work out each place of an image by itself. images.py lays out their launches.
#include "memory.cuh"

// Calls visit(plane, y, x) for this thread's share of a piece, for x below `columns`. A block takes a square at a time,
// so that the neighbours that it reads stay in the cache.
template <class Visit> __device__ inline void for_each_place(const Piece& piece, int columns, Visit visit) {
  const int height = piece.height, across = (columns + SIDE - 1) / SIDE, down = (height + SIDE - 1) / SIDE;
  for (long long job = blockIdx.y; job < piece.planes * down * across; job += gridDim.y) {
    const long long band = job / across, plane = band / down;
    const int x = (job - band * across) * SIDE + threadIdx.x % SIDE, top = (band - plane * down) * SIDE;
    if (x >= columns) continue;
#pragma unroll 1
    for (int y = top + threadIdx.x / SIDE; y < min(top + SIDE, height); y += THREADS / SIDE) visit(plane, y, x);
  }
}
