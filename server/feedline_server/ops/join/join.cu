// Joins the inputs of each sample. Sizes count units of UNIT bytes, and a Piece's `end` is its end within a row.
#include "../common/memory.cuh"

// The piece that holds a column of the row.
__device__ inline int piece_at(const Piece* pieces, int count, long long column) {
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (pieces[middle].end > column) high = middle;
    else low = middle + 1;
  }
  return low;
}

__device__ inline void copy_by_warp(char* target, const char* source, int count, int lane) {
  const int head = min(count, int(-reinterpret_cast<long long>(target) & 15));
  const int moves = (count - head) / 16, tail = head + moves * 16;
  constexpr int AT_ONCE = 4;
  for (int first = lane; first < moves; first += 32 * AT_ONCE) {
    Move<16> loaded[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) loaded[i] = load_anywhere(source + head + 16 * min(first + 32 * i, moves - 1));
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + 32 * i < moves) reinterpret_cast<Move<16>*>(target + head)[first + 32 * i] = loaded[i];
  }
  if (lane < head) target[lane] = source[lane];
  if (tail + lane < count) target[tail + lane] = source[tail + lane];
}

// Each warp fills a stretch of the result, piece by piece. UNIT is 1.
extern "C" __global__ void join_long(const Sample* __restrict__ samples, const Piece* __restrict__ all_pieces,
                                     long long count) {
  const Sample sample = samples[blockIdx.x];
  const Piece* pieces = all_pieces + blockIdx.x * count;
  constexpr long long JOB = BYTES_A_WARP * (THREADS / 32);
  for (long long start = blockIdx.y * JOB + threadIdx.x / 32 * BYTES_A_WARP; start < sample.total;
       start += gridDim.y * JOB) {
    const long long end = min(start + BYTES_A_WARP, sample.total);
    long long row = start / sample.width, done = start;
    for (int place = piece_at(pieces, count, start - row * sample.width); done < end; place++) {
      if (place == count) place = 0, row++;
      const Piece piece = pieces[place];
      const long long left = row * sample.width + piece.end - done;
      const int bytes = min(left, end - done);
      const char* source = at<const char>(piece.source) + (row + 1) * piece.size - left;
      copy_by_warp(at<char>(sample.target) + done, source, bytes, threadIdx.x % 32);
      done += bytes;
    }
  }
}

// Each thread fills UNITS neighbours, once in every span. A span is whole rows, so they come from the same pieces.
extern "C" __global__ void join_short(const Sample* __restrict__ samples, const Piece* __restrict__ all_pieces,
                                      long long count) {
  using Unit = Move<UNIT>;
  const Sample sample = samples[blockIdx.x];
  const Piece* pieces = all_pieces + blockIdx.x * count;
  const long long lead = sample.target / UNIT % UNITS;
  const long long blocks_a_span = (sample.span + THREADS * UNITS - 1) / (THREADS * UNITS);
  for (long long job = blockIdx.y; sample.total; job += gridDim.y) {
    const long long band = job / blocks_a_span * sample.span * TURNS - lead;
    const long long within = (job % blocks_a_span * THREADS + threadIdx.x) * UNITS;
    if (band >= sample.total) return;
    if (within >= sample.span) continue;

    // The first units may lie before the sample, so their places are worked out one span further on.
    long long first = band + within;
    const long long rows_a_span = sample.span / sample.width;
    long long row = (first + sample.span) / sample.width, column = first + sample.span - row * sample.width;
    const Unit* sources[UNITS];
    long long steps[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; i++, column++) {
      if (column == sample.width) column = 0, row++;
      const Piece piece = pieces[piece_at(pieces, count, column)];
      sources[i] = at<const Unit>(piece.source) + (row - rows_a_span + 1) * piece.size + column - piece.end;
      steps[i] = rows_a_span * piece.size;
    }

    constexpr int AT_ONCE = 8;
    Unit* target = at<Unit>(sample.target);
    for (int turn = 0; turn < TURNS && first < sample.total;) {
      if (first >= 0 && turn + AT_ONCE <= TURNS && first + (AT_ONCE - 1) * sample.span + UNITS <= sample.total) {
        Pack<Unit, UNITS> loaded[AT_ONCE];
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
#pragma unroll
          for (int i = 0; i < UNITS; i++) loaded[k][i] = *sources[i], sources[i] += steps[i];
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++, first += sample.span) store_aligned<UNITS>(target + first, loaded[k]);
        turn += AT_ONCE;
      } else {
#pragma unroll
        for (int i = 0; i < UNITS; i++) {
          if (first + i >= 0 && first + i < sample.total) target[first + i] = *sources[i];
          sources[i] += steps[i];
        }
        first += sample.span, turn++;
      }
    }
  }
}
