// Multiplies the middle one of a sample's three axes by a matrix. A thread works out one result at a time.
#include "../common/memory.cuh"

struct Row { long long first, count, weights; };

extern "C" __global__ void project(const Sample* __restrict__ samples, const Row* __restrict__ rows,
                                   const float* __restrict__ weights) {
  const Sample sample = samples[blockIdx.x];
  const Count before = Count(sample.before), after = Count(sample.after), inner = Count(sample.inner);
  for (Count place = blockIdx.y * blockDim.x + threadIdx.x; place < sample.count; place += gridDim.y * blockDim.x) {
    const Count line = place / inner;
    const Row row = rows[sample.first_row + line % after];
    const float* source = at<const float>(sample.source) + (line / after * before + row.first) * inner + place % inner;
    float total = 0;
    for (Count term = 0; term < Count(row.count); term++) total += weights[row.weights + term] * source[term * inner];
    at<float>(sample.target)[place] = total;
  }
}
