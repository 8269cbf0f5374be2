// What spans and tiles pass on to those after them, and the memory that the Huffman kernels work in.
#include "walk.cuh"

// What a stretch of the scan holds. That of everything before a span tells the span where its blocks belong.
struct Totals {
  int blocks, markers;
  unsigned dc[3];  // the sum of each component's differences since the last marker

  __device__ Totals then(const Totals& later) const {
    Totals sum{blocks + later.blocks, markers + later.markers};
#pragma unroll
    for (int c = 0; c < 3; c++) sum.dc[c] = later.dc[c] + (later.markers ? 0 : dc[c]);
    return sum;
  }

  // Returns the new sum. It has no variable index, which would move the array out of the registers.
  __device__ unsigned add_dc(int component, int difference) {
#pragma unroll
    for (int c = 0; c < 3; c++) dc[c] += c == component ? difference : 0;
    return component == 0 ? dc[0] : component == 1 ? dc[1] : dc[2];
  }

  __device__ void add_marker() { markers++, dc[0] = dc[1] = dc[2] = 0; }
};

struct alignas(16) Span {
  Cursor start, end;
  Totals totals;
  bool damaged;
};

struct Tile {
  Cursor start, end, guessed_end;  // the last is where it ended from a guessed start
  Totals totals, before;
};
static_assert(sizeof(Span) == SPAN_RECORD && sizeof(Tile) == TILE_RECORD, "launch.py allocates these");

struct Workspace {
  Codes codes;
  Cursor starts[SPANS_A_TILE + 1];
  Byte queue[SPANS_A_TILE];  // the spans whose start has moved
  int queued[2];             // for this round and the next, by turns
  union {
    TileBits bits;
    Totals running_totals[SPANS_A_TILE];
  };

  // Leaves in `running_totals` each thread's together with those before it. The whole block calls this.
  __device__ void accumulate(Totals totals) {
    for (int distance = 1;; distance *= 2) {
      __syncthreads();
      running_totals[threadIdx.x] = totals;
      __syncthreads();
      if (distance >= SPANS_A_TILE) return;
      if (threadIdx.x >= distance) totals = running_totals[threadIdx.x - distance].then(totals);
    }
  }
};
