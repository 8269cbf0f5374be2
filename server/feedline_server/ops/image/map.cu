// Carries out a Mapping (see mapping.py): a block column for each sample, a thread for each output pixel.
//
// Declared ahead of this file by map_gpu.py:
//   Sample                       the row of the table
//   In, Sampled, Finished, Out   the types that a value passes through, so that fusion keeps every rounding
//   RESAMPLE, NORMALIZE          which steps there are
//   ONLY_TRIANGLES               every filter is the triangle, which takes the switch out of the inner loop
//   GROUP                        how many channels are summed at once, in registers
#include "../convert.cuh"

struct Tone { float mean, gain, fill; };

// The source indices that one output index draws on. They may lie outside the image.
struct Taps {
  int first, count, last_index, kind;
  float t, dt;  // the first tap's distance from the centre and the taps' spacing, in filter widths

  __device__ Taps(const Sample& sample, int axis, long long index) {
    // Double precision, once a pixel, so that the CPU and the GPU pick the same taps.
    const double centre = sample.origin[axis] + index * sample.step[axis], spread = sample.spread[axis];
    kind = sample.filter[axis];
    last_index = sample.source_extents[axis + 1] - 1;
    const double support = spread * (kind == CUBIC ? 2 : kind == LANCZOS ? 3 : 1) - 1e-7;  // as in map_loops.py
    first = kind == NEAREST ? int(floor(centre)) : int(floor(centre - 0.5 - support)) + 1;
    count = kind == NEAREST ? 1 : int(ceil(centre - 0.5 + support)) - first;
    dt = 1 / float(spread);
    t = float(first + 0.5 - centre) * dt;
  }

  __device__ int index(int k) const { return min(max(first + k, 0), last_index); }

  __device__ float weight(int k) const {
    const float x = fabsf(fmaf(float(k), dt, t));
    if (!ONLY_TRIANGLES) {
      if (kind == NEAREST) return 1;
      if (kind == CUBIC) return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : ((-0.5f * x + 2.5f) * x - 4) * x + 2;
      if (kind == LANCZOS) return x > 1e-4f ? sinpif(x) * sinpif(x / 3) * 0.30396355f / (x * x) : 1;  // 3 / pi^2
      if (kind == GAUSSIAN) return expf(-4 * x * x);
    }
    return 1 - x;
  }
};

// Filters `count` channels, the first of which `source` points to.
__device__ inline void resample(const In* source, const Sample& sample, const long long* at, int count, Sampled* values) {
  const Taps depth(sample, 0, at[0]), rows(sample, 1, at[1]), columns(sample, 2, at[2]);
  const long long* strides = sample.source_strides;
  const long long pixel_stride = strides[3], channel_stride = strides[CHANNEL];
  float sums[GROUP] = {}, total = 0;
  for (int z = 0; z < depth.count; z++) {
    for (int y = 0; y < rows.count; y++) {
      const In* row = source + depth.index(z) * strides[1] + rows.index(y) * strides[2];
      // Summing each row apart keeps float32 accurate over the many taps of a large reduction.
      float row_sums[GROUP] = {}, row_total = 0;
      for (int x = 0; x < columns.count; x++) {
        const In* pixel = row + columns.index(x) * pixel_stride;
        const float weight = columns.weight(x);
        row_total += weight;
#pragma unroll
        for (int c = 0; c < GROUP; c++)
          if (c < count) row_sums[c] = fmaf(weight, convert<float>(pixel[c * channel_stride]), row_sums[c]);
      }
      const float weight = depth.weight(z) * rows.weight(y);
      total = fmaf(weight, row_total, total);
#pragma unroll
      for (int c = 0; c < GROUP; c++) sums[c] = fmaf(weight, row_sums[c], sums[c]);
    }
  }
#pragma unroll
  for (int c = 0; c < GROUP; c++) values[c] = convert<Sampled>(sums[c] / total);
}

__device__ inline Finished finish(Sampled value, const Tone& tone, float shift) {
  if (NORMALIZE) return convert<Finished>((convert<float>(value) - tone.mean) * tone.gain + shift);
  return convert<Finished>(value);
}

// Takes the last digit off `number`, in base `extent`. 64-bit division is many times slower than 32-bit.
__device__ inline long long next_digit(long long& number, long long extent) {
  const long long rest = (number | extent) >> 32 ? number / extent : unsigned(number) / unsigned(extent);
  const long long digit = number - rest * extent;
  number = rest;
  return digit;
}

extern "C" __global__ void map_images(const In* __restrict__ source, Out* __restrict__ target,
                                      const Sample* __restrict__ samples, const Tone* __restrict__ all_tones,
                                      long long tones_a_sample, float shift, float added_channel) {
  const Sample& sample = samples[blockIdx.x];
  const Tone* tones = all_tones + blockIdx.x * tones_a_sample;
  const long long pixels = sample.extents[0] * sample.extents[1] * sample.extents[2] * sample.extents[3];
  const long long channels = sample.source_extents[CHANNEL], channel_stride = sample.target_strides[CHANNEL];

  for (long long pixel = blockIdx.y * blockDim.x + threadIdx.x; pixel < pixels; pixel += gridDim.y * blockDim.x) {
    long long rest = pixel, from = sample.source_offset, to = sample.target_offset, at[3];
    bool valid = true;
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) {
      const long long j = next_digit(rest, sample.extents[axis + 1]);
      valid = valid && sample.valid_begin[axis] <= j && j < sample.valid_end[axis];
      at[axis] = sample.start[axis] + sample.direction[axis] * j;
      to += j * sample.target_strides[axis + 1];
      if (!RESAMPLE) from += at[axis] * sample.source_strides[axis + 1];
    }
    from += rest * sample.source_strides[FRAME];
    to += rest * sample.target_strides[FRAME];

    for (long long first = 0; first < channels; first += GROUP) {
      const int count = channels - first < GROUP ? int(channels - first) : GROUP;
      const long long group = from + first * sample.source_strides[CHANNEL];
      Sampled values[GROUP] = {};
      if (RESAMPLE && valid) resample(source + group, sample, at, count, values);
#pragma unroll
      for (int c = 0; c < GROUP; c++) {
        if (c >= count) break;
        if (!RESAMPLE && valid) values[c] = convert<Sampled>(source[group + c * sample.source_strides[CHANNEL]]);
        const Tone tone = tones[first + c];
        const Finished value = valid ? finish(values[c], tone, shift) : convert<Finished>(tone.fill);
        target[to + (first + c) * channel_stride] = convert<Out>(value);
      }
    }
    for (long long c = channels; c < sample.extents[CHANNEL]; c++)
      target[to + c * channel_stride] = convert<Out>(convert<Finished>(added_channel));
  }
}
