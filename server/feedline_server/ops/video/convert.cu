// Turns Planes (see planes.py) into upright pixels: a block column for each clip, and a block for each tile of a frame.
// A tile is read along the decoded rows and written along the upright ones, through shared memory. So both are
// coalesced, however the video is turned.
//
// Declared ahead of this file by pixels.py:
//   Clip, Place       the row of the table, and what a clip's bytes have for each of its frames
//   Out, NORMALIZED   the type of the result, and whether it goes from 0 to 1
//   TILE, THREADS, GAIN_BITS
#include "../common/memory.cuh"

using Byte = unsigned char;

// A thread reads so many pixels at once, and writes so many elements.
constexpr int RUN = 4;

__device__ inline unsigned pixel_of(int red, int green, int blue) {
  return min(max(red, 0), 255) | min(max(green, 0), 255) << 8 | min(max(blue, 0), 255) << 16;
}

// Each product is rounded down by itself, as in FFmpeg.
__device__ inline int times(int value, int gain) { return value * gain >> GAIN_BITS; }

__device__ inline Pack<unsigned, RUN> read_run(const Clip& clip, const Place& place, int y, int x) {
  const Byte* box = at<const Byte>(clip.source) + clip.frames * sizeof(Place) + place.box * clip.box_bytes;
  const int height = clip.height, pitch = clip.pitch, shares_rows = clip.shares_rows;
  Pack<unsigned, RUN> pixels;
  if (clip.packed) {
    Pack<Byte, RUN> bytes[3];
#pragma unroll
    for (int i = 0; i < 3; i++) bytes[i] = load_aligned<RUN>(box + 3 * (y * pitch + x) + i * RUN);
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      pixels[i] = 0;
#pragma unroll
      for (int c = 0; c < 3; c++) pixels[i] |= bytes[(3 * i + c) / RUN][(3 * i + c) % RUN] << 8 * c;
    }
    return pixels;
  }
  const int chroma_row = place.fields ? (y >> 2 << 1 | (y & 1)) : y >> shares_rows;
  const Byte* chroma = box + height * pitch + (chroma_row * pitch + x) / 2;
  const auto luma = load_aligned<RUN>(box + y * pitch + x);
  const auto us = load_aligned<RUN / 2>(chroma), vs = load_aligned<RUN / 2>(chroma + (height >> shares_rows) * pitch / 2);
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    const int grey = times(luma[i] - place.black, place.y_gain), u = us[i / 2] - 128, v = vs[i / 2] - 128;
    pixels[i] = pixel_of(grey + times(v, place.v_red), grey + times(u, place.u_green) + times(v, place.v_green),
                         grey + times(u, place.u_blue));
  }
  return pixels;
}

extern "C" __global__ void __launch_bounds__(THREADS) convert_video(const Clip* __restrict__ clips, unsigned fill) {
  __shared__ unsigned tile[TILE][TILE + 1];  // upright. The odd length spreads a column over the banks
  const Clip clip = clips[blockIdx.x];
  const int height = clip.height, width = clip.width;
  const int tiles_across = (width + TILE - 1) / TILE, tiles = tiles_across * ((height + TILE - 1) / TILE);

  // 2^16 frames of 2^14 tiles fit.
  for (int job = blockIdx.y; job < int(clip.frames) * tiles; job += gridDim.y) {
    const int frame = job / tiles, top = job % tiles / tiles_across * TILE, left = job % tiles_across * TILE;
    const int rows = min(TILE, height - top), columns = min(TILE, width - left);
    const Place place = at<const Place>(clip.source)[frame];

    for (int run = threadIdx.x; run < rows * (TILE / RUN); run += THREADS) {
      const int y = run / (TILE / RUN), x = run % (TILE / RUN) * RUN;
      if (x >= columns) continue;
      const auto pixels = place.box < 0 ? Pack<unsigned, RUN>{} : read_run(clip, place, top + y, left + x);
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        if (x + i >= columns) break;
        const int row = clip.flips[0] ? rows - 1 - y : y, column = clip.flips[1] ? columns - 1 - x - i : x + i;
        (clip.transposed ? tile[column][row] : tile[row][column]) = place.box < 0 ? fill : pixels[i];
      }
    }
    __syncthreads();

    const int first_row = clip.flips[0] ? height - top - rows : top;
    const int first_column = clip.flips[1] ? width - left - columns : left;
    const int corner = clip.transposed ? first_column * height + first_row : first_row * width + first_column;
    const int lines = clip.transposed ? columns : rows, length = 3 * (clip.transposed ? rows : columns);
    const int stride = 3 * (clip.transposed ? height : width);
    Out* target = at<Out>(clip.target) + 3 * (frame * clip.height * width + corner);
    // Runs lie at aligned addresses, so a line may start and end within one.
    constexpr int RUNS = 3 * TILE / RUN + 1;
    for (int run = threadIdx.x; run < lines * RUNS; run += THREADS) {
      const int y = run / RUNS;
      Out* line = target + y * stride;
      const int first = run % RUNS * RUN - int(reinterpret_cast<unsigned long long>(line) / sizeof(Out) % RUN);
      const bool is_whole = first >= 0 && first + RUN <= length;
      Pack<Out, RUN> values;
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        if (first + i < 0 || first + i >= length) continue;
        const Byte value = tile[y][(first + i) / 3] >> 8 * ((first + i) % 3);
        values[i] = NORMALIZED ? Out(value / 255.0f) : Out(value);
        if (!is_whole) line[first + i] = values[i];
      }
      if (is_whole) store_aligned<RUN>(line + first, values);
    }
    __syncthreads();
  }
}
