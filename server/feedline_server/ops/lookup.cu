// Replaces each key by its value in a table. A key beyond the table, or a negative one, takes the last value.
#include "common/groups.cuh"

extern "C" __global__ void look_up(const Sample* __restrict__ samples, const Value* __restrict__ table,
                                   unsigned long long last) {
  const Sample& sample = samples[blockIdx.x];
  fill_by_groups(at<Value>(sample.target), Count(sample.count), [&](const Group& group) {
    const Pack<Key, WIDTH> keys = group.load(at<const Key>(sample.source));
    Pack<Value, WIDTH> values;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) values[i] = table[min((unsigned long long)keys[i], last)];
    return values;
  });
}
