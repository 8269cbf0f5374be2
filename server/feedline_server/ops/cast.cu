// Converts `count` elements from In to Out.
#include "convert.cuh"

extern "C" __global__ void cast(const In* __restrict__ source, Out* __restrict__ target, long long count) {
  const long long stride = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
    target[i] = convert<Out>(source[i]);
}
