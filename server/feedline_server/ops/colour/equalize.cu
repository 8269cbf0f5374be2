// Histogram equalization in two launches. A block has a thread for each of the LEVELS, and a job is up to PIXELS pixels
// and CHANNELS channels of one plane. equalize.py gives the rule.
#include "../common/memory.cuh"

struct Job {
  long long first, stride;  // in elements of the sample
  long long histogram;  // of its first channel
  int pixels, channels;

  // False when the piece has no such job.
  __device__ bool locate(const Piece& piece, long long number) {
    const long long runs = (piece.pixels + PIXELS - 1) / PIXELS, groups = (piece.channels + CHANNELS - 1) / CHANNELS;
    const long long pixel = number % runs * PIXELS, channel = number / runs % groups * CHANNELS;
    const long long plane = number / runs / groups;
    stride = piece.channels;
    first = (plane * piece.pixels + pixel) * stride + channel;
    histogram = piece.histogram + plane * stride + channel;
    pixels = min(piece.pixels - pixel, (long long)PIXELS), channels = min(stride - channel, (long long)CHANNELS);
    return plane < piece.planes;
  }

  // Calls visit(channel, position) for this thread's share.
  template <class Visit> __device__ void walk(Visit visit) const {
#pragma unroll 4
    for (int pixel = threadIdx.x; pixel < pixels; pixel += LEVELS) {
#pragma unroll
      for (int c = 0; c < CHANNELS; c++)
        if (c < channels) visit(c, first + pixel * stride + c);
    }
  }
};

extern "C" __global__ void __launch_bounds__(LEVELS) count_levels(const Piece* __restrict__ pieces, int* histograms) {
  __shared__ int counts[CHANNELS][LEVELS];
  const Piece& piece = pieces[blockIdx.x];
  const unsigned char* __restrict__ source = at<const unsigned char>(piece.source);
  const int level = threadIdx.x;
  Job job;
  for (long long number = blockIdx.y; job.locate(piece, number); number += gridDim.y) {
    for (int c = 0; c < job.channels; c++) counts[c][level] = 0;
    __syncthreads();
    job.walk([&](int c, long long position) { atomicAdd(&counts[c][source[position]], 1); });
    __syncthreads();
    for (int c = 0; c < job.channels; c++)
      if (counts[c][level]) atomicAdd(histograms + (job.histogram + c) * LEVELS + level, counts[c][level]);
  }
}

extern "C" __global__ void __launch_bounds__(LEVELS)
    spread_levels(const Piece* __restrict__ pieces, const int* __restrict__ histograms) {
  // The pixels up to each level. A step of the running sum reads one copy and writes the other.
  __shared__ int sums[2][CHANNELS][LEVELS], darkest[CHANNELS];
  __shared__ unsigned char tables[CHANNELS][LEVELS];
  const Piece& piece = pieces[blockIdx.x];
  const unsigned char* __restrict__ source = at<const unsigned char>(piece.source);
  unsigned char* __restrict__ target = at<unsigned char>(piece.target);
  const int level = threadIdx.x;
  Job job;
  for (long long number = blockIdx.y; job.locate(piece, number); number += gridDim.y) {
    int now = 0;
    for (int c = 0; c < job.channels; c++) sums[now][c][level] = histograms[(job.histogram + c) * LEVELS + level];
    __syncthreads();
    for (int reach = 1; reach < LEVELS; reach *= 2, now ^= 1) {
      for (int c = 0; c < job.channels; c++)
        sums[now ^ 1][c][level] = sums[now][c][level] + (level >= reach ? sums[now][c][level - reach] : 0);
      __syncthreads();
    }
    for (int c = 0; c < job.channels; c++)
      if (sums[now][c][level] && !(level && sums[now][c][level - 1])) darkest[c] = sums[now][c][level];
    __syncthreads();
    for (int c = 0; c < job.channels; c++) {
      const int others = piece.pixels - darkest[c], brighter = max(sums[now][c][level] - darkest[c], 0);
      tables[c][level] = others ? int(rintf(float(brighter) * (255.0f / float(others)))) : level;
    }
    __syncthreads();
    job.walk([&](int c, long long position) { target[position] = tables[c][source[position]]; });
  }
}
