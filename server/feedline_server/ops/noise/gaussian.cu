// noise.gaussian. gaussian.py explains the steps.
#include "../common/convert.cuh"
#include "../common/groups.cuh"
#include "hash.cuh"

constexpr int ROOT_OF_A_HALF = 0x3F3504F3;

__device__ inline float standard_normal(unsigned long long bits) {
  const float fraction = (float(int(bits >> 33)) + 0.5f) * 0x1p-31f;
  const int shifted = __float_as_int(fraction) - ROOT_OF_A_HALF;
  const float mantissa = __int_as_float((shifted & 0x7FFFFF) + ROOT_OF_A_HALF);
  const float s = (mantissa - 1) / (mantissa + 1);
  float q = s * s;
  const float atanh = s * (1 + q * (float(1. / 3) + q * (float(1. / 5) + q * (float(1. / 7) + q * float(1. / 9)))));
  const float radius = sqrtf(-4 * atanh - float(shifted >> 23) * 1.3862944f);
  const float angle = (float(int(bits & 0x7FFFFF)) - 4194303.5f) * float(3.141592653589793 / (1 << 23));
  q = angle * angle;
  const float series = float(-1. / 5040) + q * (float(1. / 362880) + q * float(-1. / 39916800));
  return radius * (angle * (1 + q * (float(-1. / 6) + q * (float(1. / 120) + q * series))));
}

extern "C" __global__ void __launch_bounds__(THREADS) gaussian_noise(const Sample* __restrict__ samples) {
  const Sample& sample = samples[blockIdx.x];
  const Real mean = sample.mean, stddev = sample.stddev;
  fill_by_groups(at<Element>(sample.target), Count(sample.count), [&](const Group& group) {
    Pack<Element, WIDTH> values = group.load(at<const Element>(sample.source));
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      const Real noise = mean + stddev * standard_normal(hash(sample.key, group.first + i));
      values[i] = convert<Element>(convert<Real>(values[i]) + noise);
    }
    return values;
  });
}
