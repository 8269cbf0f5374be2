// Carries out a Folding (folding.py). A span is a sample's last reduced axis with its columns, and lies in one run.
//
// A tile is the results that one block gives, and their terms are taken in steps:
// - With a `stride`, the block works together on the columns of one span after another. A step is `stride` elements.
// - Otherwise each thread has RESULTS of its own, and a step is one term of each.
// A tile's steps may be split among blocks. The last to finish adds their totals in a fixed order, so floats need no
// atomics and the result does not depend on which block that was.
#include "../common/convert.cuh"
#include "../common/memory.cuh"

constexpr int RANK = sizeof(Sample::extents) / sizeof(long long);
constexpr int LANES = 16 / sizeof(In);

template <class T> __device__ inline T combined(T total, T other) {
  if constexpr (KIND == MIN) return other < total ? other : total;
  else if constexpr (KIND == MAX) return other > total ? other : total;
  else if constexpr (same<T, long long>) return (unsigned long long)total + other;
  else return total + other;
}

template <class T> __device__ inline T included(T total, In element, float centre) {
  if constexpr (KIND != SQUARES) return combined(total, T(element));
  const T distance = T(element) - T(centre);
  return total + distance * distance;
}

__device__ inline float centre_of(const Sample& sample, long long result) {
  return KIND == SQUARES && sample.centres ? at<const float>(sample.centres)[result * sample.centre_step] : 0;
}

// Where the `index`-th position lies on every other axis, up to LAST.
template <int LAST> __device__ inline long long offset_of(const Sample& sample, long long index) {
  long long offset = 0, stride = 1;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; axis--) {
    if (axis <= LAST && (LAST - axis) % 2 == 0) {
      offset += (axis < 2 ? index : index % sample.extents[axis]) * stride;
      if (axis >= 2) index /= sample.extents[axis];
    }
    stride *= sample.extents[axis];
  }
  return offset;
}

// Calls visit(offset of a span, first step in it, end step in it) for the steps from `step` to `end`.
template <class Visit>
__device__ inline void for_spans(const Sample& sample, long long step, long long end, Visit visit) {
  while (step < end) {
    const long long span = RANK == 3 ? 0 : step / sample.steps_a_span, first = step - span * sample.steps_a_span;
    const long long count = min(end - step, sample.steps_a_span - first);
    visit(offset_of<RANK - 4>(sample, span), first, first + count);
    step += count;
  }
}

// Returns the total of column threadIdx.x.
__device__ inline Total work_together(const Sample& sample, long long tile, long long step, long long end, Total none) {
  __shared__ Total shared[THREADS * LANES];
  const int columns = sample.extents[RANK - 1], stride = sample.stride, own = threadIdx.x * LANES;
  const long long length = sample.extents[RANK - 2] * columns;
  if (own < stride) {
    Lane lanes[LANES];
    float centres[LANES];
#pragma unroll
    for (int i = 0; i < LANES; i++)
      lanes[i] = none, centres[i] = centre_of(sample, tile * columns + (own + i) % columns);
    const In* first_span = at<const In>(sample.source) + offset_of<RANK - 3>(sample, tile);
    for_spans(sample, step, end, [&](long long offset, long long first, long long last) {
      const In* source = first_span + offset;
      const long long limit = min(last * stride, length);
      long long position = first * stride + own;
      constexpr int AT_ONCE = 4;
      for (; position + (AT_ONCE - 1) * stride + LANES <= limit; position += AT_ONCE * stride) {
        Move<16> loaded[AT_ONCE];
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) loaded[k] = load_anywhere(source + position + k * stride);
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
          const auto elements = unpacked<In>(loaded[k]);
#pragma unroll
          for (int i = 0; i < LANES; i++) lanes[i] = included(lanes[i], elements[i], centres[i]);
        }
      }
#pragma unroll 1
      for (; position < limit; position += stride) {
#pragma unroll
        for (int i = 0; i < LANES; i++)
          if (position + i < limit) lanes[i] = included(lanes[i], source[position + i], centres[i]);
      }
    });
#pragma unroll
    for (int i = 0; i < LANES; i++) shared[own + i] = lanes[i];
  }
  __syncthreads();
  // Each round adds the later rows to the first eighth of them.
  for (int rows = stride / columns; rows > 1;) {
    const int size = rows * columns;
    rows = (rows + 7) / 8;
    for (int i = threadIdx.x; i < rows * columns; i += THREADS) {
      Total total = shared[i];
      for (int other = i + rows * columns; other < size; other += rows * columns)
        total = combined(total, shared[other]);
      shared[i] = total;
    }
    __syncthreads();
  }
  const Total total = int(threadIdx.x) < columns ? shared[threadIdx.x] : none;
  __syncthreads();
  return total;
}

__device__ inline void work_alone(const Sample& sample, long long result, long long step, long long end,
                                  Total* totals) {
  const long long columns = sample.extents[RANK - 1];
  const In* sources[RESULTS];
  float centres[RESULTS];
#pragma unroll
  for (int i = 0; i < RESULTS; i++) {
    // One beyond the end repeats the last result's work, which spares the loop below a test.
    const long long own = min(result + i * THREADS, sample.results - 1), outer = columns == 1 ? own : own / columns;
    sources[i] = at<const In>(sample.source) + offset_of<RANK - 3>(sample, outer) + own - outer * columns;
    centres[i] = centre_of(sample, own);
  }
  for_spans(sample, step, end, [&](long long offset, long long first, long long last) {
#pragma unroll 2
    for (long long term = first; term < last; term++) {
#pragma unroll
      for (int i = 0; i < RESULTS; i++)
        totals[i] = included(totals[i], sources[i][offset + term * columns], centres[i]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) reduce(const Sample* __restrict__ samples, Total none) {
  const Sample& sample = samples[blockIdx.x];
  const long long splits = sample.splits, steps_a_split = (sample.steps + splits - 1) / splits;
  for (long long job = blockIdx.y; job < sample.tiles * splits; job += gridDim.y) {
    const long long tile = job / splits, split = job - tile * splits;
    const long long step = split * steps_a_split, end = min(step + steps_a_split, sample.steps);
    // This thread's totals are for the results `first`, `first + THREADS` and so on, before `beyond`.
    const long long tile_size = sample.stride ? sample.extents[RANK - 1] : THREADS * RESULTS;
    const long long first = tile * tile_size + threadIdx.x, beyond = min((tile + 1) * tile_size, sample.results);
    Total totals[RESULTS];
#pragma unroll
    for (int i = 0; i < RESULTS; i++) totals[i] = none;
    if (sample.stride) totals[0] = work_together(sample, tile, step, end, none);
    else if (first < beyond) work_alone(sample, first, step, end, totals);

    volatile Total* partials = at<Total>(sample.partials);
    if (splits > 1) {
      __shared__ bool is_last;
#pragma unroll
      for (int i = 0; i < RESULTS; i++)
        if (first + i * THREADS < beyond) partials[split * sample.results + first + i * THREADS] = totals[i];
      __threadfence();
      __syncthreads();
      if (threadIdx.x == 0) is_last = atomicInc(at<unsigned>(sample.arrivals) + tile, splits - 1) == splits - 1;
      __syncthreads();
      if (!is_last) continue;
      __threadfence();
    }
#pragma unroll
    for (int i = 0; i < RESULTS; i++) {
      const long long result = first + i * THREADS;
      if (result >= beyond) break;
      Total total = splits > 1 ? none : totals[i];
#pragma unroll 4
      for (int other = 0; splits > 1 && other < splits; other++)
        total = combined(total, Total(partials[other * sample.results + result]));
      Out& target = at<Out>(sample.target)[result];
      if constexpr (DIVIDE) target = ROOT ? sqrt(total / sample.divisor) : total / sample.divisor;
      else target = Out(total);
    }
  }
}
