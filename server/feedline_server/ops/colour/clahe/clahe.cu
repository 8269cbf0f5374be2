// clahe in two launches, with the arithmetic of on_cpu.py. Tables lie in the order of plane, channel, y and x.
#include "../../common/borders.cuh"
#include "../../common/images.cuh"
#include "lab.cuh"

// A block takes a tile, and has a thread for each level.
extern "C" __global__ void __launch_bounds__(LEVELS)
    make_tables(const Piece* __restrict__ pieces, const LabTables* __restrict__ lab, unsigned char* tables) {
  __shared__ int counts[LEVELS], sums[2][LEVELS];  // a step of the running sum reads one copy and writes the other
  const Piece& piece = pieces[blockIdx.x];
  const int height = piece.height, width = piece.width, across = piece.tile[0], down = piece.tile[1];
  const int level = threadIdx.x, tiles = piece.tiles[0] * piece.tiles[1];
  const long long channels = piece.channels, area = (long long)across * down;
  for (long long job = blockIdx.y; job < piece.tables; job += gridDim.y) {
    const long long plane = job / tiles / piece.equalized, channel = job / tiles % piece.equalized;
    const int left = job % piece.tiles[0] * across, top = job % tiles / piece.tiles[0] * down;
    const unsigned char* image = at<const unsigned char>(piece.source) + plane * height * width * channels + channel;
    counts[level] = 0;
    __syncthreads();
    for (int y = top + threadIdx.x / SIDE; y < top + down; y += LEVELS / SIDE) {
      const unsigned char* row = image + fold(REFLECT_101, y, height) * channels * width;
      for (int x = left + threadIdx.x % SIDE; x < left + across; x += SIDE) {
        const unsigned char* pixel = row + fold(REFLECT_101, x, width) * channels;
        atomicAdd(&counts[piece.equalized < channels ? to_lab(*lab, pixel).l : *pixel], 1);
      }
    }
    __syncthreads();
    int now = 0;
    sums[now][level] = min(counts[level], int(piece.limit));
    __syncthreads();
    for (int reach = 1; reach < LEVELS; reach *= 2, now ^= 1) {
      sums[now ^ 1][level] = sums[now][level] + (level >= reach ? sums[now][level - reach] : 0);
      __syncthreads();
    }
    const int excess = area - sums[now][LEVELS - 1], rest = excess % LEVELS;
    const int extras = rest ? min(level / (LEVELS / rest) + 1, rest) : 0;
    const int total = sums[now][level] + excess / LEVELS * (level + 1) + extras;
    tables[(piece.first_table + job) * LEVELS + level] = int(rintf(float(total) * (255.0f / float(area))));
  }
}

// The tiles whose centres lie on both sides of a place, and the second's weight.
struct Between {
  int first, second;
  float weight;

  __device__ Between(int place, int tile, int tiles) {
    const float position = float(place) * (1.0f / float(tile)) - 0.5f, whole = floorf(position);
    first = max(int(whole), 0), second = min(int(whole) + 1, tiles - 1), weight = position - whole;
  }

  __device__ float blend(float one, float other) const { return one * (1 - weight) + other * weight; }
};

extern "C" __global__ void __launch_bounds__(THREADS) blend_tables(
    const Piece* __restrict__ pieces, const LabTables* __restrict__ lab, const unsigned char* __restrict__ tables) {
  const Piece piece = pieces[blockIdx.x];
  const int across = piece.tiles[0], down = piece.tiles[1];
  for_each_place(piece, piece.width, [&](long long plane, int y, int x) {
    const Between xs(x, piece.tile[0], across), ys(y, piece.tile[1], down);
    const auto equalized = [&](long long channel, int level) {
      const long long first = piece.first_table + (plane * piece.equalized + channel) * down * across;
      const unsigned char* own = tables + first * LEVELS;
      const auto entry = [&](int row, int column) { return float(own[(row * across + column) * LEVELS + level]); };
      const auto line = [&](int row) { return xs.blend(entry(row, xs.first), entry(row, xs.second)); };
      return int(rintf(ys.blend(line(ys.first), line(ys.second))));
    };
    const long long place = ((plane * piece.height + y) * piece.width + x) * piece.channels;
    const unsigned char* source = at<const unsigned char>(piece.source) + place;
    unsigned char* target = at<unsigned char>(piece.target) + place;
    if (piece.equalized < piece.channels) {
      const Lab pixel = to_lab(*lab, source);
      store_rgb(*lab, target, {equalized(0, pixel.l), pixel.a, pixel.b});
    } else {
      for (long long c = 0; c < piece.channels; c++) target[c] = equalized(c, source[c]);
    }
  });
}
