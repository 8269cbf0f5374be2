// Stores an 8-bit RGB pixel in the colour space COLOURS and the type Out, by the rules of colours.py.
#include "../common/convert.cuh"
#include "../common/rgb.cuh"

template <class Value> __device__ inline Out scaled(Value value) {
  if constexpr (COLOURS == RAW || (same<Out, unsigned char> && same<Value, int>)) return Out(value);
  else if constexpr (is_real<Out>) return Out(value * (1 / 255.0));
  else return convert<Out>(value * (highest<Out> / 255.0));
}

__device__ inline Out weighted(Rgb pixel, double red, double green, double blue, int zero) {
  return scaled(pixel.red * (red / 255) + pixel.green * (green / 255) + pixel.blue * (blue / 255) + zero / 255.0 * 255);
}

// With one channel it stores gray, whatever the colour space.
__device__ inline void store_pixel(Out* target, Rgb pixel, int channels) {
  if (channels == 1) {
    target[0] = scaled((19595 * pixel.red + 38470 * pixel.green + 7471 * pixel.blue + 0x8000) >> 16);
  } else if (COLOURS == YCBCR) {
    target[0] = weighted(pixel, 65.481, 128.553, 24.966, 16);
    target[1] = weighted(pixel, -37.797, -74.203, 112, 128);
    target[2] = weighted(pixel, 112, -93.786, -18.214, 128);
  } else {
    target[0] = scaled(COLOURS == BGR ? pixel.blue : pixel.red);
    target[1] = scaled(pixel.green);
    target[2] = scaled(COLOURS == BGR ? pixel.red : pixel.blue);
  }
}
