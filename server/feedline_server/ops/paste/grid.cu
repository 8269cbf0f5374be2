// Clears the squares of a grid, in elements of the size of T. grid.py says what a phase is.
#include "../common/groups.cuh"

using Phase = unsigned long long;

__device__ inline bool is_in_square(const long long (&phase)[3], Count y, Count x, Phase limit) {
  return (Phase(phase[0]) + Phase(phase[1]) * Phase(x) + Phase(phase[2]) * Phase(y)) >> 32 < limit;
}

extern "C" __global__ void grid_mask(const Sample* __restrict__ samples) {
  const Sample sample = samples[blockIdx.x];
  fill_by_groups(at<T>(sample.target), Count(sample.count), [&](const Group& group) {
    Pack<T, WIDTH> result = group.load(at<const T>(sample.source));
    group.walk(sample.extents, [&](int i, const Count* coordinates) {
      const Count y = coordinates[1], x = coordinates[2];
      if (is_in_square(sample.phases[0], y, x, sample.limit) && is_in_square(sample.phases[1], y, x, sample.limit))
        result[i] = 0;
    });
    return result;
  });
}
