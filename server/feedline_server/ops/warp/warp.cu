// Reads each pixel of the result from a point of the source, with the arithmetic of on_cpu.py. CHANNELS is 0 where
// only the table knows them.
#include "../common/convert.cuh"
#include "../common/memory.cuh"
#include "../noise/hash.cuh"
#include "sampling.cuh"

__device__ inline void bend(float* point, const Part& part, long long pixel) {
  const float x = point[0], y = point[1], *terms = part.terms;
  if (part.bend == PERSPECTIVE) {
    point[0] = x / point[2], point[1] = y / point[2];
  } else if (part.bend == SPHERE) {
    const float scale = sqrtf(x * x + y * y) / terms[2];
    point[0] = terms[0] + x * scale, point[1] = terms[1] + y * scale;
  } else if (part.bend == WATER) {
    point[0] = x + terms[0] * sinf(terms[1] * y + terms[2]), point[1] = y + terms[3] * cosf(terms[4] * x + terms[5]);
  } else if (part.bend == JITTER) {
    const unsigned long long bits = hash(part.key, pixel), span = terms[0];
    point[0] = x + (float(int((bits >> 32) * span >> 32)) + terms[1]);
    point[1] = y + (float(int((bits & 0xFFFFFFFF) * span >> 32)) + terms[1]);
  } else if (part.bend == MAPPED) {
    point[0] = at<const float>(part.maps[0])[pixel] + terms[0];
    point[1] = at<const float>(part.maps[1])[pixel] + terms[0];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    warp(const In* __restrict__ source, Out* __restrict__ target, const Part* __restrict__ parts,
         const float* __restrict__ fills, long long fill_count) {
  const Part part = parts[blockIdx.x];
  const Offset channels = CHANNELS ? CHANNELS : part.channels;
  const long long row_stride = part.lengths[2] * channels, depth_stride = part.lengths[1] * row_stride;
  const int depth = part.extents[0], height = part.extents[1], width = part.extents[2];
  const int across = (width + SIDE - 1) / SIDE, down = (height + SIDE - 1) / SIDE;
  for (long long job = blockIdx.y; job < part.planes * depth * down * across; job += gridDim.y) {
    const long long band = job / across, slice = band / down, plane = HAS_DEPTH ? slice / depth : slice;
    const int x = (job - band * across) * SIDE + threadIdx.x % SIDE;
    const int top = (band - slice * down) * SIDE, z = slice - plane * depth;
    if (x >= width) continue;
    const In* image = source + part.source + plane * part.lengths[0] * depth_stride;
    const float* own_fills = fills + (fill_count > 1 ? plane * channels % fill_count : 0);
    for (int y = top + threadIdx.x / SIDE; y < min(top + SIDE, height); y += THREADS / SIDE) {
      float point[3];
#pragma unroll
      for (int axis = 0; axis < 3; axis++) {
        const float* row = part.matrix[axis];
        point[axis] = row[0] * (x + 0.5f) + (row[1] * (y + 0.5f) + row[2] * (z + 0.5f) + row[3]);
      }
      if (BENDS) bend(point, part, (long long)y * width + x);
      const Neighbours xs = locate(point[0], part.lengths[2], channels);
      const Neighbours ys = locate(point[1], part.lengths[1], row_stride);
      const Neighbours zs = HAS_DEPTH ? locate(point[2], part.lengths[0], depth_stride) : Neighbours{0, 0, 0};
      Out* out = target + part.target + ((slice * height + y) * width + x) * channels;
      for (Offset c = 0; c < channels; c++) {
        const float fill = BORDER == CONSTANT ? own_fills[fill_count > 1 ? c : 0] : 0;
        if constexpr (LINEAR) {
          float value = blend(image + c, fill, zs.first, ys, xs);
          if (HAS_DEPTH) value = between(value, blend(image + c, fill, zs.second, ys, xs), zs.weight);
          out[c] = convert<Out>(value);
        } else if (is_outside(zs.first, ys.first, xs.first)) {
          out[c] = convert<Out>(fill);
        } else {
          out[c] = convert<Out>(image[zs.first + ys.first + xs.first + c]);
        }
      }
    }
  }
}
