// What both filter kernels share. A row of a Part (parts.py) holds its pixels' channels interleaved, and a column is a
// place in that row. A block gives a tile of DEPTH planes, in which each thread has ROWS rows of COLUMNS columns.
#include "../common/borders.cuh"
#include "../common/convert.cuh"
#include "../common/memory.cuh"

constexpr int TILE_ROWS = THREADS / 32 * ROWS, TILE_COLUMNS = 32 * COLUMNS;

// A GPU converts between integers and floats at a fraction of the rate at which it adds. Floats around this number
// are spaced by 1, so their last bits are an integer.
constexpr float WHOLE = 12582912.0f;

template <class T> __device__ inline float as_float(T value) {
  if constexpr (same<T, float> || same<T, Half>) return convert<float>(value);
  else if constexpr (is_signed<T>) return __int_as_float(__float_as_int(WHOLE) + value) - WHOLE;
  else return __int_as_float(__float_as_int(WHOLE) | value) - WHOLE;
}

// Integers round halves to even.
template <class T> __device__ inline T rounded(float sum) {
  if constexpr (same<T, float> || same<T, Half>) {
    return convert<T>(sum);
  } else {
    if (is_signed<T> && sum != sum) return 0;
    return T(__float_as_int(fminf(fmaxf(sum, lowest<T>), highest<T>) + WHOLE));
  }
}

struct Tile {
  int z, y, column;  // its first result
  int depth, height, width, channels;  // of the source, with the width in pixels
  int result_depth, result_height, result_columns;
  int border;
  const In* source;  // of its plane
  Out* target;
  In fill;

  // False when the part has no such job.
  __device__ bool locate(const Part& part, long long job, int rule) {
    depth = part.lengths[0], height = part.lengths[1], width = part.lengths[2], channels = part.channels;
    result_depth = part.extents[0], result_height = part.extents[1], result_columns = part.extents[2] * channels;
    column = take(job, result_columns, TILE_COLUMNS);
    y = take(job, result_height, TILE_ROWS);
    z = take(job, result_depth, DEPTH);
    border = rule;
    source = at<const In>(part.source) + job * depth * height * width * channels;
    target = at<Out>(part.target) + job * result_depth * result_height * result_columns;
    fill = part.fill ? *at<const In>(part.fill) : In();
    return job < part.planes;
  }

  __device__ static int take(long long& job, int extent, int size) {
    const int count = (extent + size - 1) / size, index = job % count;
    job /= count;
    return index * size;
  }

  // Null for a row of the constant border.
  __device__ const In* row(int source_z, int source_y) const {
    source_z = fold(border, source_z, depth), source_y = fold(border, source_y, height);
    if (source_z < 0 || source_y < 0) return nullptr;
    return source + ((long long)source_z * height + source_y) * (width * channels);
  }

  __device__ In element(const In* row, int source_column) const {
    if (!row) return fill;
    if (source_column >= 0 && source_column < width * channels) return row[source_column];
    const int pixel = (source_column - (source_column < 0 ? channels - 1 : 0)) / channels;
    const int inside = fold(border, pixel, width);
    return inside < 0 ? fill : row[source_column + (inside - pixel) * channels];
  }

  __device__ Out* result_row(int result_z, int result_y) const {
    return target + ((long long)result_z * result_height + result_y) * result_columns;
  }
};
