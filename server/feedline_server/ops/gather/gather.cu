// Carries out a Window (window.py) on elements of the size of T.
#include "../common/borders.cuh"
#include "../common/groups.cuh"

constexpr int RANK = sizeof(Sample::extents) / sizeof(long long);

struct Hole { long long start[RANK], end[RANK]; };

__device__ inline bool is_in(const Hole& hole, const Count* coordinates) {
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < RANK; axis++)
    inside &= coordinates[axis] >= Count(hole.start[axis]) && coordinates[axis] < Count(hole.end[axis]);
  return inside;
}

extern "C" __global__ void gather(const Sample* __restrict__ samples, const T* __restrict__ fills,
                                  const Hole* __restrict__ holes, long long fill_count, long long hole_count) {
  const Sample& sample = samples[blockIdx.x];
  fill_by_groups(at<T>(sample.target), Count(sample.count), [&](const Group& group) {
    Pack<T, WIDTH> result{};
    group.walk(sample.extents, [&](int i, const Count* coordinates) {
      Count offset = 0;
      bool filled = false;
#pragma unroll
      for (int axis = 0; axis < RANK; axis++) {
        Count position = Count(sample.starts[axis]) + coordinates[axis];
        if (BORDER != INSIDE) position = fold(BORDER, position, Count(sample.lengths[axis]));
        filled |= BORDER == CONSTANT && position < 0;
        offset += position * Count(sample.strides[axis]);
      }
      for (int hole = 0; HOLES && hole < hole_count; hole++)
        filled |= is_in(holes[blockIdx.x * hole_count + hole], coordinates);
      if (filled) result[i] = fills[blockIdx.x * fill_count + (fill_count > 1 ? coordinates[FILL_AXIS] : 0)];
      else result[i] = at<const T>(sample.source)[offset];
    });
    return result;
  });
}
