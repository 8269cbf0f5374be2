// A block for each patch of each window: from coefficients to upright pixels, with nothing between them in global
// memory. First a thread takes an 8x8 block through the IDCT, then a column of pixels through upsampling and colour.
#include "../../colours.cuh"
#include "idct.cuh"
#include "plane.cuh"

struct Patch {
  alignas(8) Plane::Samples samples[3];
  Plane planes[3];
  int steps[3][64];  // of quantization
};

__device__ inline int quantization_step(const Image& image, int component, int zigzag) {
  const long long table = image.quantization[component];
  if (byte_of(image, table) >> 4 == 0) return byte_of(image, table + 1 + zigzag);
  return byte_of(image, table + 1 + 2 * zigzag) << 8 | byte_of(image, table + 2 + 2 * zigzag);
}

extern "C" __global__ void __launch_bounds__(PATCH_WIDTH)
    write_pixels(const Image* __restrict__ images, const int* __restrict__ owners, short* __restrict__ coefficients,
                 Out* __restrict__ batch, unsigned* verdicts) {
  __shared__ Patch patch;
  const int owner = owners[blockIdx.x];
  const Image& image = images[owner];
  const int components = image.components, number = blockIdx.x - image.first_patch;
  // Patches start at a block's corner, so that no two share a block of luma.
  const int window_top = image.corner[0], window_left = image.corner[1];
  const int patch_top = window_top / 8 * 8 + number / int(image.patches_a_row) * PATCH_HEIGHT;
  const int patch_left = window_left / 8 * 8 + number % int(image.patches_a_row) * PATCH_WIDTH;
  const int top = max(patch_top, window_top), left = max(patch_left, window_left);
  const int bottom = min(patch_top + PATCH_HEIGHT, window_top + int(image.extents[0]));
  const int right = min(patch_left + PATCH_WIDTH, window_left + int(image.extents[1]));

  if (threadIdx.x < components) patch.planes[threadIdx.x].cover(image, threadIdx.x, top, bottom, left, right);
  for (int i = threadIdx.x; i < components * 64; i += PATCH_WIDTH)
    patch.steps[i / 64][i % 64] = quantization_step(image, i / 64, i % 64);
  __syncthreads();

  for (int job = threadIdx.x;; job += PATCH_WIDTH) {
    int component = 0, block = job;
    for (; component < components && block >= patch.planes[component].blocks(); component++)
      block -= patch.planes[component].blocks();
    if (component == components) break;
    const Plane& plane = patch.planes[component];
    const int row = block / plane.x.blocks, column = block % plane.x.blocks;
    const short* stored = plane.stored_block(image, coefficients, row, column);
    if (!decode_block(stored, patch.steps[component], &patch.samples[component][8 * row][8 * column], PATCH_WIDTH))
      atomicOr(verdicts + owner, IRREGULAR);
  }
  __syncthreads();

  const int column = patch_left + threadIdx.x, channels = image.channels;
  if (column < left || column >= right) return;
  const Plane luma = patch.planes[0], blue = patch.planes[components / 2], red = patch.planes[components - 1];
  const long long row_stride = image.strides[0];
  Out* target = batch + image.target + (top - window_top) * row_stride + (column - window_left) * image.strides[1];
  for (int row = top; row < bottom; row++, target += row_stride) {
    const int gray = patch.samples[0][luma.y.nearest(row)][luma.x.nearest(column)];
    Rgb pixel{gray, gray, gray};
    if (components == 3)
      pixel = from_ycbcr(gray, blue.value(patch.samples[1], row, column), red.value(patch.samples[2], row, column));
    store_pixel(target, pixel, channels);
  }
}
