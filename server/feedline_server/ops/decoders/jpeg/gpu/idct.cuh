// The inverse DCT of one block, in one thread's registers.
#include "arithmetic.cuh"
#include "image.cuh"

// Whether all lie from -LIMIT to LIMIT - 1, which is a power of two.
template <unsigned LIMIT> __device__ inline bool all_within(const int (&values)[64]) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < 64; i++) bits |= values[i] + LIMIT;
  return bits < 2 * LIMIT;
}

// `coefficients` and `steps` are in zigzag order. Returns false for values that no picture gives: libjpeg-turbo
// holds them in 16 bits, and what it makes of an overflow depends on the CPU.
__device__ inline bool decode_block(const short* coefficients, const int* steps, Byte* target, int pitch) {
  constexpr int PLACES[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
                              41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
                              30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
  const Pack<short, 64> stored = load_aligned<64>(coefficients);
  int values[64];
#pragma unroll
  for (int i = 0; i < 64; i++) values[PLACES[i]] = stored[i] * steps[i];
  bool plausible = all_within<1 << 13>(values);
#pragma unroll
  for (int x = 0; x < 8; x++) inverse_dct<8, 11>(values + x);
  plausible &= all_within<1 << 14>(values);
#pragma unroll
  for (int y = 0; y < 8; y++) {
    inverse_dct<1, 18>(values + 8 * y);
    Pack<Byte, 8> row;
#pragma unroll
    for (int x = 0; x < 8; x++) row[x] = clamp_to_byte(values[8 * y + x] + 128);
    store_aligned<8>(target + y * pitch, row);
  }
  return plausible;
}
