// Carries out a Mapping (see mapping.py): a block column for each sample, a thread for each strip of ROWS pixels,
// one below the other. Finding a place and a column's taps takes longer than filtering one pixel.
//
// Declared ahead of this file by map_gpu.py:
//   Sample                       the row of the table
//   In, Sampled, Finished, Out   the types that a value passes through, so that fusion keeps every rounding
//   RESAMPLE, NORMALIZE          which steps there are
//   ONLY_TRIANGLES               every filter is the triangle, which takes the switch out of the inner loop
//   GROUP                        how many channels are summed at once, in registers
//   Offset, INTERLEAVED          a type that holds any offset within a sample; whether source channels are adjacent
#include "../common/convert.cuh"

struct Tone { float mean, gain, fill; };

// The source indices that one output index draws on. They may lie outside the image.
struct Taps {
  int first, count, last_index, kind;
  float t, dt;  // the first tap's distance from the centre and the taps' spacing, in filter widths

  __device__ Taps(const Sample& sample, int axis, Offset index) {
    // With 32 bits behind the point, it picks the taps that the CPU does in double precision.
    constexpr long long ONE = 1ll << 32;
    const long long support = sample.fixed_support[axis];
    const long long centre =
        sample.fixed_origin[axis] + index * sample.fixed_step[axis] + (index * sample.fixed_step_rest[axis] >> 32);
    kind = sample.filter[axis];
    last_index = sample.source_extents[axis + 1] - 1;
    const int whole = centre >> 32;
    first = kind == NEAREST ? whole : int((centre - ONE / 2 - support) >> 32) + 1;
    count = kind == NEAREST ? 1 : int((centre - ONE / 2 + support + ONE - 1) >> 32) - first;
    if (sample.drops_taps) count = min(first + count, last_index + 1) - max(first, 0), first = max(first, 0);
    dt = sample.tap_spacing[axis];
    // In two parts, since converting from 64 bits is as slow as a double.
    t = fmaf(float(unsigned(centre)), -1.0f / ONE, float(first - whole) + 0.5f) * dt;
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

__device__ inline Offset source_stride(const Sample& sample, int axis) {
  return INTERLEAVED && axis == CHANNEL ? 1 : sample.source_strides[axis];
}

// Filters `count` channels, the first of which `source` points to.
__device__ inline void resample(const In* source, const Sample& sample, const Taps& depth, const Taps& rows,
                                const Taps& columns, int count, Sampled* values) {
  const Offset pixel_stride = source_stride(sample, 3), channel_stride = source_stride(sample, CHANNEL);
  float sums[GROUP] = {}, total = 0;
#pragma unroll 1
  for (int z = 0; z < depth.count; z++) {
#pragma unroll 1
    for (int y = 0; y < rows.count; y++) {
      const Offset row = depth.index(z) * source_stride(sample, 1) + rows.index(y) * source_stride(sample, 2);
      // Summing each row apart keeps float32 accurate over the many taps of a large reduction.
      float row_sums[GROUP] = {}, row_total = 0;
#pragma unroll 2
      for (int x = 0; x < columns.count; x++) {
        const In* pixel = source + (row + columns.index(x) * pixel_stride);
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
  for (int c = 0; c < GROUP; c++) {
    // Bytes need neither a division each nor the general rounding, which take a sixth of the instructions.
    const unsigned char rounded = int(fminf(fmaxf(sums[c] * (1 / total) + 0.5f, 0), 255));
    values[c] = same<Sampled, unsigned char> ? convert<Sampled>(rounded) : convert<Sampled>(sums[c] / total);
  }
}

__device__ inline Finished finish(Sampled value, const Tone& tone, float shift) {
  if (NORMALIZE) return convert<Finished>((convert<float>(value) - tone.mean) * tone.gain + shift);
  return convert<Finished>(value);
}

// Takes the last digit off `number`, in base `extent`.
__device__ inline Offset next_digit(Offset& number, Offset extent) {
  const Offset digit = number % extent;
  number /= extent;
  return digit;
}

// Along D, H or W: whether an output index shows the source, and which index of it.
__device__ inline bool is_valid(const Sample& sample, int axis, Offset j) {
  return Offset(sample.valid_begin[axis]) <= j && j < Offset(sample.valid_end[axis]);
}
__device__ inline Offset shown(const Sample& sample, int axis, Offset j) {
  return Offset(sample.start[axis]) + Offset(sample.direction[axis]) * j;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    map_images(const In* __restrict__ sources, Out* __restrict__ targets, const Sample* __restrict__ samples,
               const Tone* __restrict__ all_tones, long long tones_a_sample, float shift, float added_channel) {
  const Sample& sample = samples[blockIdx.x];
  const Tone* tones = all_tones + blockIdx.x * tones_a_sample;
  const Offset height = sample.extents[2], strips_down = (height + ROWS - 1) / ROWS;
  const long long strips = sample.extents[FRAME] * sample.extents[1] * strips_down * sample.extents[3];
  const Offset channels = sample.source_extents[CHANNEL], channel_stride = sample.target_strides[CHANNEL];

  for (long long strip = blockIdx.y * THREADS + threadIdx.x; strip < strips; strip += gridDim.y * THREADS) {
    Offset frame = strip;
    const Offset x = next_digit(frame, sample.extents[3]), top = next_digit(frame, strips_down) * ROWS;
    const Offset z = next_digit(frame, sample.extents[1]);
    const bool column_is_valid = is_valid(sample, 0, z) && is_valid(sample, 2, x);
    const Taps depth(sample, 0, shown(sample, 0, z)), columns(sample, 2, shown(sample, 2, x));
    const In* source = sources + sample.source_offset + frame * source_stride(sample, FRAME);
    if (!RESAMPLE && column_is_valid)
      source += shown(sample, 0, z) * source_stride(sample, 1) + shown(sample, 2, x) * source_stride(sample, 3);
    const long long* strides = sample.target_strides;
    Out* target = targets + sample.target_offset + frame * strides[FRAME] + z * strides[1] + x * strides[3];

#pragma unroll 1
    for (Offset y = top; y < min(top + ROWS, height); y++) {
      const bool valid = column_is_valid && is_valid(sample, 1, y);
      Out* pixel = target + y * Offset(strides[2]);
      for (Offset first = 0; first < channels; first += GROUP) {
        const int count = min(channels - first, Offset(GROUP));
        const In* group = source + first * source_stride(sample, CHANNEL);
        Sampled values[GROUP] = {};
        if (RESAMPLE && valid)
          resample(group, sample, depth, Taps(sample, 1, shown(sample, 1, y)), columns, count, values);
#pragma unroll
        for (int c = 0; c < GROUP; c++) {
          if (c >= count) break;
          if (!RESAMPLE && valid) {
            const Offset row = shown(sample, 1, y) * source_stride(sample, 2);
            values[c] = convert<Sampled>(group[row + c * source_stride(sample, CHANNEL)]);
          }
          const Tone tone = tones[first + c];
          const Finished value = valid ? finish(values[c], tone, shift) : convert<Finished>(tone.fill);
          pixel[(first + c) * channel_stride] = convert<Out>(value);
        }
      }
#pragma unroll 1
      for (Offset c = channels; c < sample.extents[CHANNEL]; c++)
        pixel[c * channel_stride] = convert<Out>(convert<Finished>(added_channel));
    }
  }
}
