// The power of the Fourier transforms of a signal's frames, by the method of fourier.py.
// A block takes FRAMES frames at a time through every pass, between two buffers. Those are in shared memory if
// SHARED, and otherwise in `scratch`. SIZE is fixed by the graph, and as a constant it turns divisions into shifts.
#include "../common/borders.cuh"
#include "../common/memory.cuh"

struct alignas(8) Point { float re, im; };

constexpr int POINTS = SIZE % 2 ? SIZE : SIZE / 2, BINS = SIZE / 2 + 1;
// One more than needed, so that the same point of neighbouring frames lies in different banks.
constexpr int PITCH = POINTS + 1;

__device__ inline Point operator+(Point a, Point b) { return {a.re + b.re, a.im + b.im}; }
__device__ inline Point operator-(Point a, Point b) { return {a.re - b.re, a.im - b.im}; }
__device__ inline Point operator*(Point a, Point b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }

__device__ constexpr int next_radix(int rest) {
  if (rest % 4 == 0) return 4;
  for (int radix = 2; radix * radix <= rest; radix++)
    if (rest % radix == 0) return radix;
  return rest;
}

// From transforms of DONE points to the whole. Returns the buffer that holds it.
template <int DONE> __device__ inline const Point* passes(Point* here, Point* there, const Point* turns) {
  __syncthreads();
  if constexpr (DONE == POINTS) {
    return here;
  } else {
    constexpr int RADIX = next_radix(POINTS / DONE), APART = POINTS / RADIX, UNIT = SIZE / (DONE * RADIX);
    if constexpr (RADIX == 2 || RADIX == 4) {
      for (int item = threadIdx.x; item < FRAMES * APART; item += THREADS) {
        const int frame = item / APART, first = item % APART, k = first % DONE;
        const Point* source = here + frame * PITCH + first;
        Point* target = there + frame * PITCH + (first - k) * RADIX + k;
        const Point a = source[0], b = source[APART] * turns[k * UNIT];
        if constexpr (RADIX == 2) {
          target[0] = a + b, target[DONE] = a - b;
        } else {
          const Point c = source[2 * APART] * turns[2 * k * UNIT], d = source[3 * APART] * turns[3 * k * UNIT];
          const Point even = a + c, odd = b + d, rest = a - c, quarter{b.im - d.im, d.re - b.re};
          target[0] = even + odd, target[DONE] = rest + quarter;
          target[2 * DONE] = even - odd, target[3 * DONE] = rest - quarter;
        }
      }
    } else {
      for (int item = threadIdx.x; item < FRAMES * POINTS; item += THREADS) {
        const int frame = item / POINTS, place = item % POINTS, k = place % (DONE * RADIX);
        const Point* source = here + frame * PITCH + place / (DONE * RADIX) * DONE + k % DONE;
        Point total{0, 0};
        for (int i = 0, turn = 0; i < RADIX; i++) {
          total = total + source[i * APART] * turns[turn];
          turn += k * UNIT;
          if (turn >= SIZE) turn -= SIZE;
        }
        there[frame * PITCH + place] = total;
      }
    }
    return passes<DONE * RADIX>(there, here, turns);
  }
}

__device__ inline float power_of(const Point* spectrum, int bin, const Point* turns) {
  Point value = spectrum[bin % POINTS];
  if constexpr (SIZE % 2 == 0) {
    const Point mirror = spectrum[(POINTS - bin) % POINTS];
    const Point odd = Point{value.im + mirror.im, mirror.re - value.re} * turns[bin];
    value = {(value.re + mirror.re + odd.re) * 0.5f, (value.im - mirror.im + odd.im) * 0.5f};
  }
  return value.re * value.re + value.im * value.im;
}

extern "C" __global__ void __launch_bounds__(THREADS)
transform_frames(const Sample* __restrict__ samples, const float* __restrict__ window, long long width, long long step,
                 long long lead, long long border, long long root, const Point* __restrict__ turns, Point* scratch) {
  constexpr int BUFFER = FRAMES * PITCH;
  __shared__ Point shared[SHARED ? 2 * BUFFER : 1];
  Point* buffers = SHARED ? shared : scratch + (blockIdx.x * (long long)gridDim.y + blockIdx.y) * 2 * BUFFER;
  const Sample sample = samples[blockIdx.x];
  for (long long first = blockIdx.y * FRAMES; first < sample.frames; first += gridDim.y * FRAMES) {
    const int frames = int(min((long long)FRAMES, sample.frames - first));
    const auto weighted = [&](int frame, int i) {
      if (frame >= frames || i >= width) return 0.0f;
      const long long place = fold(int(border), (first + frame) * step - lead + i, sample.length);
      return place < 0 ? 0.0f : at<const float>(sample.source)[place] * window[i];
    };
    for (int item = threadIdx.x; item < FRAMES * POINTS; item += THREADS) {
      const int frame = item / POINTS, i = item % POINTS;
      buffers[frame * PITCH + i] =
          SIZE % 2 ? Point{weighted(frame, i), 0} : Point{weighted(frame, 2 * i), weighted(frame, 2 * i + 1)};
    }
    const Point* spectra = passes<1>(buffers, buffers + BUFFER, turns);
    // Neighbouring threads write neighbouring values, in either layout.
    const bool by_bins = sample.frame_stride == 1;
    for (int item = threadIdx.x; item < FRAMES * BINS; item += THREADS) {
      const int frame = by_bins ? item % FRAMES : item / BINS, bin = by_bins ? item / FRAMES : item % BINS;
      if (frame >= frames) continue;
      const float power = power_of(spectra + frame * PITCH, bin, turns);
      at<float>(sample.target)[(first + frame) * sample.frame_stride + bin * sample.bin_stride] =
          root ? sqrtf(power) : power;
    }
    __syncthreads();
  }
}
