// Takes a share of each value away from the next. `before` is the place of the one before the first, or -1 for none.
#include "../common/groups.cuh"

extern "C" __global__ void subtract_previous(const Sample* __restrict__ samples, long long before) {
  const Sample& sample = samples[blockIdx.x];
  const T* source = at<const T>(sample.source);
  const T coefficient = T(sample.coefficient);
  fill_by_groups(at<T>(sample.target), Count(sample.count), [&](const Group& group) {
    const Pack<T, WIDTH> values = group.load(source);
    T previous = group.first > 0 ? source[group.first - 1] : T(0);
    Pack<T, WIDTH> results;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      if (group.first + i == 0) previous = before < 0 ? T(0) : source[min(before, sample.count - 1)];
      results[i] = values[i] - coefficient * previous;
      previous = values[i];
    }
    return results;
  });
}
