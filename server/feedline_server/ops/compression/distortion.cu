// The artefacts of JPEG in two launches, with the arithmetic of on_cpu.py. Between them lie the planes of Y, Cb and Cr.
#include "../common/images.cuh"
#include "../decoders/jpeg/gpu/arithmetic.cuh"

struct Planes {
  unsigned char *luma, *chroma;
  long long stride, chroma_size;

  __device__ Planes(const Piece& piece, unsigned char* scratch, long long frame) {
    stride = (piece.width + STRIP_WIDTH - 1) / STRIP_WIDTH * STRIP_WIDTH, chroma_size = piece.room / 6;
    luma = scratch + piece.scratch + frame * piece.room, chroma = luma + 4 * chroma_size;
  }

  __device__ unsigned char* row(int component, int y) const {
    return component ? chroma + (component - 1) * chroma_size + y * (stride / 2) : luma + y * stride;
  }
};

// Beyond the picture, its last pixels and its last row of chroma repeat.
__device__ inline int sample(const unsigned char* image, int height, int width, int component, int y, int x) {
  const auto converted = [&](int row, int column) {
    const unsigned char* pixel = image + (min(row, height - 1) * (long long)width + min(column, width - 1)) * 3;
    const int r = pixel[0], g = pixel[1], b = pixel[2];
    if (component == 0) return (19595 * r + 38470 * g + 7471 * b + (1 << 15)) >> 16;
    const int difference = component == 1 ? 32768 * b - 11059 * r - 21709 * g : 32768 * r - 27439 * g - 5329 * b;
    return (difference + (257 << 15) - 1) >> 16;
  };
  if (component == 0) return converted(y, x);
  int sum = 1 + x % 2;
#pragma unroll 1
  for (int i = 0; i < 4; i++) sum += converted(2 * min(y, (height - 1) / 2) + i / 2, 2 * x + i % 2);
  return sum >> 2;
}

// A thread takes a row of an 8x8 block, then a column there and back, and then its row again.
extern "C" __global__ void __launch_bounds__(3 * STRIP_WIDTH)
    quantize_blocks(const Piece* __restrict__ pieces, unsigned char* scratch, const int* __restrict__ tables) {
  constexpr int ACROSS = STRIP_WIDTH / 8;
  __shared__ int blocks[3 * ACROSS][8][9];  // with a ninth column, the threads of a warp use different banks
  const Piece& piece = pieces[blockIdx.x];
  const int height = piece.height, width = piece.width, percent = piece.percent;
  const int across = (width + STRIP_WIDTH - 1) / STRIP_WIDTH, down = (height + 15) / 16;
  const int number = threadIdx.x / 8, line = threadIdx.x % 8, component = max(number / (ACROSS / 2) - 3, 0);
  int(&block)[8][9] = blocks[number];
  for (long long job = blockIdx.y; job < piece.planes * down * across; job += gridDim.y) {
    const long long band = job / across, frame = band / down;
    const int top = (band - frame * down) * 16, left = (job - band * across) * STRIP_WIDTH;
    const int y = line + (component ? top / 2 : top + number / ACROSS * 8);
    const int x = component ? left / 2 + number % (ACROSS / 2) * 8 : left + number % ACROSS * 8;
    const unsigned char* image = at<const unsigned char>(piece.source) + frame * height * width * 3;
    for (int i = 0; i < 8; i++) block[line][i] = sample(image, height, width, component, y, x + i) - 128;
    forward_dct<1, 11>(block[line]);
    __syncthreads();
    forward_dct<9, 15>(&block[0][0] + line);
    for (int i = 0; i < 8; i++) {
      const int step = min(max((tables[64 * (component > 0) + 8 * i + line] * percent + 50) / 100, 1), 255);
      const int value = block[i][line];
      block[i][line] = (value + (value < 0 ? -4 : 4) * step) / (8 * step) * step;
    }
    inverse_dct<9, 11>(&block[0][0] + line);
    __syncthreads();
    inverse_dct<1, 18>(block[line]);
    Pack<unsigned char, 8> samples;
#pragma unroll
    for (int i = 0; i < 8; i++) samples[i] = clamp_to_byte(block[line][i] + 128);
    store_aligned<8>(Planes(piece, scratch, frame).row(component, y) + x, samples);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    restore_pixels(const Piece* __restrict__ pieces, unsigned char* __restrict__ scratch) {
  const Piece piece = pieces[blockIdx.x];
  const int height = piece.height, width = piece.width;
  for_each_place(piece, width, [&](long long frame, int y, int x) {
    const Planes planes(piece, scratch, frame);
    // The second nearest sample of chroma. libjpeg does not smooth a picture that is only a few of them wide.
    const auto other = [&](int i, int length) { return min(max(i / 2 + 2 * (i % 2) - 1, 0), (length - 1) / 2); };
    const int far = width > 4 ? other(y, height) : y / 2, beside = width > 4 ? other(x, width) : x / 2;
    const auto smoothed = [&](int component) {
      const unsigned char *own = planes.row(component, y / 2), *next = planes.row(component, far);
      return (9 * own[x / 2] + 3 * (next[x / 2] + own[beside]) + next[beside] + 8 - x % 2) >> 4;
    };
    const Rgb pixel = from_ycbcr(planes.row(0, y)[x], smoothed(1), smoothed(2));
    unsigned char* target = at<unsigned char>(piece.target) + ((frame * height + y) * width + x) * 3;
    target[0] = pixel.red, target[1] = pixel.green, target[2] = pixel.blue;
  });
}
