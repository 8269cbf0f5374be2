// noise.shot. shot.py explains the steps and the constants.
#include "../common/convert.cuh"
#include "../common/groups.cuh"
#include "hash.cuh"

constexpr int LARGE_RATE = 10, MOST_TURNS = 100;
constexpr double NOISELESS_RATE = 1e24;

__device__ inline double fraction(unsigned long long bits) { return double(bits >> 11) * 0x1p-53; }

__device__ inline double log_chance(double count, double rate) {
  if (count < LARGE_RATE) return count * log(rate) - rate - lgamma(count + 1);
  const double excess = count - rate, square = count * count;
  const double rest = (1. / 12 - (1. / 360 - 1. / 1260 / square) / square) / count;
  return excess - count * log1p(excess / rate) - 0.5 * log(2 * 3.141592653589793 * count) - rest;
}

__device__ inline double poisson(unsigned long long bits, double rate) {
  if (!(rate > 0)) return 0;
  if (rate >= NOISELESS_RATE) return rate;
  if (rate < LARGE_RATE) {
    double count = 0, chance = exp(-rate), rest = fraction(bits);
    while (rest >= chance && count < MOST_TURNS) {
      count += 1, rest -= chance;
      chance *= rate / count;
    }
    return count;
  }
  const double b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b, squeeze = 0.9277 - 3.6224 / (b - 2);
#pragma unroll 1
  for (int turn = 0; turn < MOST_TURNS; turn++) {
    const double u = fraction(hash(bits, 2 * turn)) - 0.5, v = fraction(hash(bits, 2 * turn + 1));
    const double us = 0.5 - fabs(u), count = floor((2 * a / us + b) * u + rate + 0.43);
    if (us >= 0.07 && v <= squeeze) return count;
    if (count < 0 || (us < 0.013 && v > us)) continue;
    if (log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (us * us) + b)) <= log_chance(count, rate)) return count;
  }
  return floor(rate);
}

extern "C" __global__ void __launch_bounds__(THREADS) shot_noise(const Sample* __restrict__ samples) {
  const Sample& sample = samples[blockIdx.x];
  const double factor = sample.factor;
  fill_by_groups(at<Element>(sample.target), Count(sample.count), [&](const Group& group) {
    Pack<Element, WIDTH> values = group.load(at<const Element>(sample.source));
    if (factor == 0) return values;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      const double photons = poisson(hash(sample.key, group.first + i), convert<Real>(values[i]) / factor);
      values[i] = convert<Element>(Real(photons * factor));
    }
    return values;
  });
}
