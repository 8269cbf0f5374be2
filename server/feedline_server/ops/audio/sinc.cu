// Resampling by the filters of sinc.py. A thread works out one value at a time.
#include "../common/memory.cuh"

__device__ float low_pass_at(const float* __restrict__ low_pass, float place) {
  place = fminf(fabsf(place), LOBES * LOW_PASS_POINTS);
  const int point = int(place);
  return low_pass[point] + (low_pass[point + 1] - low_pass[point]) * (place - point);
}

// A stretched table may not fit shared memory, so the weights of its two phases are worked out for each tap.
__device__ void resample_filtered(const Sample& sample, const float* __restrict__ low_pass) {
  constexpr int RUN = 256;  // taps added up in single precision, of what may be millions
  const int phases = int(min(ceil(LOBE_PHASES / sample.step), double(PHASES)));
  const long long reach = (long long)ceil(LOBES * sample.step);
  const float pitch = float(LOW_PASS_POINTS / sample.step), silence = float(sample.silence);
  for (long long i = blockIdx.y * blockDim.x + threadIdx.x; i < sample.count; i += gridDim.y * blockDim.x) {
    const long long t = sample.channels == 1 ? i : i / sample.channels;
    const double place = min(t * sample.step, double(sample.length));
    const double next = ceil(place), fine = (next - place) * phases;
    const int phase = min(int(fine), phases - 1);
    const float share = float(fine - phase), early = float(phase) / phases, late = float(phase + 1) / phases;
    const long long middle = (long long)next, end = min(middle + reach, (long long)sample.length);
    const float* source = at<const float>(sample.source) + (i - t * sample.channels);
    double total = 0;
    for (long long first = max(middle - reach, 0ll); first < end; first += RUN) {
      const float start = float(first - middle);
      float part = 0;
      for (int tap = 0, taps = int(min((long long)RUN, end - first)); tap < taps; tap++) {
        const float weight = low_pass_at(low_pass, (start + tap + early) * pitch);
        const float slope = low_pass_at(low_pass, (start + tap + late) * pitch) - weight;
        part += (weight + slope * share) * (source[(first + tap) * sample.channels] - silence);
      }
      total += part;
    }
    at<float>(sample.target)[i] = float(total / sample.step) + silence;
  }
}

extern "C" __global__ void resample(const Sample* __restrict__ samples, const float* __restrict__ table,
                                    const float* __restrict__ low_pass) {
  // Neighbouring threads read different phases, which this pitch puts in different banks.
  constexpr int PITCH = 2 * TAPS + 1;
  __shared__ float rows[PHASES * PITCH];
  const Sample sample = samples[blockIdx.x];
  if (blockIdx.y * blockDim.x >= sample.count) return;
  if (sample.is_filtered) return resample_filtered(sample, low_pass);
  for (int i = threadIdx.x; i < PHASES * 2 * TAPS; i += blockDim.x)
    rows[i / (2 * TAPS) * PITCH + i % (2 * TAPS)] = table[i];
  __syncthreads();
  for (long long i = blockIdx.y * blockDim.x + threadIdx.x; i < sample.count; i += gridDim.y * blockDim.x) {
    const long long t = sample.channels == 1 ? i : i / sample.channels;
    const double place = min(t * sample.step, double(sample.length));
    const double next = ceil(place), fine = (next - place) * PHASES;
    const int phase = min(int(fine), PHASES - 1);
    const float share = float(fine - phase), *weights = rows + phase * PITCH, *slopes = weights + TAPS;
    const long long first = (long long)next - TAPS / 2;
    const float* source = at<const float>(sample.source) + (i - t * sample.channels);
    float total = 0;
    for (int tap = int(max(-first, 0ll)), end = int(min((long long)TAPS, sample.length - first)); tap < end; tap++)
      total += (weights[tap] + slopes[tap] * share) * source[(first + tap) * sample.channels];
    at<float>(sample.target)[i] = total;
  }
}
