// Evaluates one expression, which on_gpu.py writes from the formulas of functions.py. It declares their types too.
#include "../common/convert.cuh"
#include "../common/groups.cuh"

// What formulas call, beyond the C library. scalars.py defines the same names for the CPU.
template <class T> __device__ inline T select(bool condition, T chosen, T other) { return condition ? chosen : other; }
__device__ inline uint64 quotient(uint64 a, uint64 b) { return b ? a / b : 0; }
__device__ inline uint64 rest(uint64 a, uint64 b) { return b ? a % b : 0; }
__device__ inline uint64 with_sign(uint64 magnitude, bool negative) { return negative ? 0 - magnitude : magnitude; }

__device__ inline uint64 signed_quotient(int64 a, int64 b) {
  return with_sign(quotient(with_sign(a, a < 0), with_sign(b, b < 0)), (a < 0) != (b < 0));
}

__device__ inline uint64 signed_rest(int64 a, int64 b) {
  return with_sign(rest(with_sign(a, a < 0), with_sign(b, b < 0)), a < 0);
}

__device__ inline uint64 power(uint64 base, uint64 exponent) {
  uint64 result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}

__device__ inline uint64 signed_power(int64 base, int64 exponent) {
  return exponent < 0 && base != 1 && base != -1 ? 0 : power(base, exponent);
}

template <class T> __device__ inline T real_power(T base, T exponent) {
  return exponent == 2 ? base * base : pow(base, exponent);
}

// The three ways to an operand's values for a group.
template <class T> __device__ inline Pack<T, WIDTH> alike(const Sample& sample, int operand, const Group& group) {
  return group.load(at<const T>(sample.sources[operand]));
}

template <class T> __device__ inline Pack<T, WIDTH> single(const Sample& sample, int operand, const Group&) {
  const T value = *at<const T>(sample.sources[operand]);
  Pack<T, WIDTH> pack;
#pragma unroll
  for (int i = 0; i < WIDTH; i++) pack[i] = value;
  return pack;
}

template <class T> __device__ inline Pack<T, WIDTH> strided(const Sample& sample, int operand, const Group& group) {
  constexpr int RANK = sizeof(sample.extents) / sizeof(sample.extents[0]);
  Pack<T, WIDTH> pack{};
  group.walk(sample.extents, [&](int i, const Count* coordinates) {
    Count offset = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; axis++) offset += coordinates[axis] * Count(sample.strides[operand][axis]);
    pack[i] = at<const T>(sample.sources[operand])[offset];
  });
  return pack;
}

extern "C" __global__ void evaluate(const Sample* __restrict__ samples) {
  const Sample& sample = samples[blockIdx.x];
  fill_by_groups(at<Out>(sample.target), Count(sample.count), [&](const Group& group) {
    Pack<Out, WIDTH> result;
#include <generated>
    return result;
  });
}
