// Gives each RGB image its own operation, with the arithmetic of colours.py, levels.py and warps.py. A block has a
// whole image, so that its mean or its histogram needs no launch of its own. Storing a byte drops the fraction.
#include "../../common/memory.cuh"

constexpr bool BYTES = sizeof(T) == 1;
constexpr float WHITE = BYTES ? 255 : 1;

struct Image {
  const T* __restrict__ source;
  T* __restrict__ target;
  int height, width, pixels;
  bool as_pillow;

  __device__ float gray(int i) const {
    const float red = source[3 * i], green = source[3 * i + 1], blue = source[3 * i + 2];
    const float value = as_pillow ? (red * 19595 + green * 38470 + blue * 7471 + 32768) * (1.0f / 65536)
                                  : red * 0.2989f + green * 0.587f + blue * 0.114f;
    return BYTES ? floorf(value) : value;
  }
};

__device__ inline float clipped(float value, float most) { return fminf(fmaxf(value, 0), most); }

__device__ inline float linear(float before, float after, float share) { return before + (after - before) * share; }

__device__ inline float stretched(float value, float base, float factor) {
  return clipped(linear(base, value, factor), WHITE);
}

__device__ inline float mean_gray(const Image& image) {
  __shared__ long long totals[THREADS];
  long long total = 0;
  for (int i = threadIdx.x; i < image.pixels; i += THREADS) total += (long long)(image.gray(i) * GRAY_UNITS);
  totals[threadIdx.x] = total;
  __syncthreads();
  for (int reach = THREADS / 2; reach; reach /= 2) {
    if (threadIdx.x < reach) totals[threadIdx.x] += totals[threadIdx.x + reach];
    __syncthreads();
  }
  const double mean = double(totals[0]) / image.pixels / GRAY_UNITS;
  return image.as_pillow ? floor(mean + 0.5) : mean;
}

__device__ inline float wrapped(float value, float period) {
  return value < 0 ? value + period : value >= period ? value - period : value;
}

__device__ inline void turn_hue(const Image& image, double turns) {
  const float shift = image.as_pillow ? trunc(turns * 255) : turns * 6, half = image.as_pillow ? 0.5f : 0;
  const float gain = BYTES && !image.as_pillow ? float(255.999 / 255) : 1;
  for (int i = threadIdx.x; i < image.pixels; i += THREADS) {
    const float red = image.source[3 * i], green = image.source[3 * i + 1], blue = image.source[3 * i + 2];
    const float high = fmaxf(red, fmaxf(green, blue));
    float span = high - fminf(red, fminf(green, blue));
    const float unit = span > 0 ? span : 1, sector = red == high ? 0 : green == high ? 2 : 4;
    const float ahead = red == high ? green - blue : green == high ? blue - red : red - green;
    float hue = wrapped(sector * unit + ahead, 6 * unit);
    if (image.as_pillow) {
      hue = wrapped(floorf(hue * 255 / (6 * unit)) + shift, 256) * float(6.0 / 255);
      span = high * floorf(span * 255 / fmaxf(high, 1)) * float(1.0 / 255);
    } else {
      hue = wrapped(hue / unit + shift, 6);
    }
    for (int c = 0; c < 3; c++) {
      const float sixths = wrapped(hue + (5 - 2 * c), 6);
      image.target[3 * i + c] = (high - span * clipped(fminf(sixths, 4 - sixths), 1)) * gain + half;
    }
  }
}

__device__ inline void recolour(const Image& image, int operation, float factor) {
  const float mean = operation == CONTRAST ? mean_gray(image) : 0;
  for (int i = threadIdx.x; i < image.pixels; i += THREADS) {
    const float base = operation == SATURATION || operation == GRAY ? image.gray(i) : mean;
    for (int c = 0; c < 3; c++) {
      const float value = image.source[3 * i + c];
      const float changed = operation == GRAY ? base : stretched(value, base, factor);
      image.target[3 * i + c] = operation == IDENTITY ? value : changed;
    }
  }
}

// What this thread's level becomes, in a channel that has so many pixels of each.
__device__ inline int new_level(const int* counts, int pixels, int operation, double amount) {
  const int level = threadIdx.x;
  if (operation == POSTERIZE) return level & -(256 >> int(amount));
  if (operation == SOLARIZE) return level >= amount ? 255 - level : level;
  int darkest = 255, brightest = 0, darker = 0;
  for (int other = 0; other < 256; other++) {
    if (counts[other]) darkest = min(darkest, other), brightest = other;
    if (other < level) darker += counts[other];
  }
  if (operation == AUTOCONTRAST) return darkest < brightest ? (level - darkest) * 255 / (brightest - darkest) : level;
  const int share = (pixels - counts[brightest]) / 255;
  return share ? (darker + share / 2) / share : level;
}

__device__ inline void change_levels(const Image& image, int operation, double amount) {
  __shared__ int counts[3][256];
  __shared__ unsigned char tables[3][256];
  if (operation >= AUTOCONTRAST) {
    for (int c = 0; c < 3; c++) counts[c][threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < 3 * image.pixels; i += THREADS) atomicAdd(&counts[i % 3][int(image.source[i])], 1);
    __syncthreads();
  }
  for (int c = 0; c < 3; c++)
    tables[c][threadIdx.x] = min(max(new_level(counts[c], image.pixels, operation, amount), 0), 255);
  __syncthreads();
  for (int i = threadIdx.x; i < 3 * image.pixels; i += THREADS) image.target[i] = tables[i % 3][int(image.source[i])];
}

__device__ inline void sharpen(const Image& image, float factor) {
  const int row = 3 * image.width;
  for (int i = threadIdx.x; i < 3 * image.pixels; i += THREADS) {
    const int y = i / row, x = i % row / 3;
    float value = image.source[i];
    if (0 < y && y < image.height - 1 && 0 < x && x < image.width - 1) {
      float total = 4 * value;
      for (int down = -1; down <= 1; down++)
        for (int across = -3; across <= 3; across += 3) total += image.source[i + down * row + across];
      value = stretched(value, floorf(total * float(1.0 / 13) + 0.5f), factor);
    }
    image.target[i] = value;
  }
}

// Blends `taps` values, of which value(0) and value(1) lie on both sides of the point.
template <class Value> __device__ inline float between(int taps, float share, Value value) {
  const float before = value(0), after = value(1), rise = after - before;
  if (taps == 2) return linear(before, after, share);
  const float bend = (after - value(-1) - rise) * (1 - share) - (value(2) - before - rise) * share;
  return before + (rise + bend * (1 - share)) * share;
}

__device__ inline float blended(const Image& image, int c, float u, float v, int taps) {
  const float left = floorf(u - 0.5f), top = floorf(v - 0.5f);
  return between(taps, v - 0.5f - top, [&](int down) {
    return between(taps, u - 0.5f - left, [&](int across) {
      const int y = int(top) + down, x = int(left) + across;
      const int row = min(max(y, 0), image.height - 1), column = min(max(x, 0), image.width - 1);
      const float value = image.source[3 * (row * image.width + column) + c];
      return image.as_pillow || (row == y && column == x) ? value : 0;
    });
  });
}

__device__ inline float covered(float point, int length) { return clipped(fminf(point, length - point) + 0.5f, 1); }

__device__ inline void warp(const Image& image, const Piece& piece, int taps, bool has_fill) {
  float matrix[6], fill[3];
  for (int i = 0; i < 6; i++) matrix[i] = piece.matrix[i];
  for (int c = 0; c < 3; c++) fill[c] = piece.fill[c];
  for (int i = threadIdx.x; i < image.pixels; i += THREADS) {
    const float y = i / image.width + 0.5f, x = i % image.width + 0.5f;
    const float u = matrix[0] * x + (matrix[1] * y + matrix[2]), v = matrix[3] * x + (matrix[4] * y + matrix[5]);
    const bool is_inside = 0 <= u && u < image.width && 0 <= v && v < image.height;
    for (int c = 0; c < 3; c++) {
      float value = fill[c];
      if (taps == 1) {
        if (is_inside) value = image.source[3 * (int(v) * image.width + int(u)) + c];
      } else if (image.as_pillow) {
        if (is_inside) value = blended(image, c, u, v, taps);
      } else {
        value = blended(image, c, u, v, taps);
        if (has_fill) value = linear(fill[c], value, covered(u, image.width) * covered(v, image.height));
        value += 0.5f;
      }
      image.target[3 * i + c] = clipped(value, 255);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    adjust_images(const Piece* __restrict__ pieces, long long taps, long long as_pillow, long long has_fill) {
  const Piece& piece = pieces[blockIdx.x];
  const int height = piece.height, width = piece.width, operation = piece.operation;
  const Image image = {at<const T>(piece.source), at<T>(piece.target), height, width, height * width, as_pillow != 0};
  if (operation < HUE) {
    recolour(image, operation, piece.amount);
  } else if (operation == HUE) {
    turn_hue(image, piece.amount);
  } else if constexpr (BYTES) {
    if (operation < SHARPNESS) change_levels(image, operation, piece.amount);
    else if (operation == SHARPNESS) sharpen(image, piece.amount);
    else warp(image, piece, taps, has_fill);
  }
}
