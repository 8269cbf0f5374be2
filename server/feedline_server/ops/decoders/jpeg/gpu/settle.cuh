// Finds the cursor at the start of every span of a tile, given the first.
//
// Huffman codes synchronise themselves: a walk from a wrong cursor soon falls into step with the true one. So each
// span is walked from a guess, and then from where its neighbour ended, until no cursor moves. The method is that of
// Weissenberger and Schmidt, "Accelerating JPEG Decompression on GPUs" (arXiv 2111.09219).
#include "totals.cuh"

// When a tile is settled again, one warp loads so many spans at once. Later ones are loaded in turn, as they move.
constexpr int LIKELY_TO_MOVE = 32;

struct Skimmer {
  __device__ int dc(int, int) { return 0; }
  __device__ void coefficient(bool, int, int) {}
  __device__ void block_end(bool) {}
  __device__ void marker(int, bool) {}
  __device__ void damage(bool) {}
};

struct Counter : Skimmer {
  Totals totals;
  int damaged;

  __device__ int dc(int component, int difference) { return totals.add_dc(component, difference); }
  __device__ void block_end(bool ends) { totals.blocks += ends; }
  __device__ void marker(int, bool) { totals.add_marker(); }
  __device__ void damage(bool found) { damaged |= found; }
};

// The whole block calls this. Unless the tile is new, only spans whose cursor moves are walked.
// `number` counts the image's tiles. The results can be read after the next barrier.
__device__ inline void settle(Workspace& space, const Image& image, int number, Tile& tile, Span* spans, Cursor first,
                              bool is_new) {
  const int thread = threadIdx.x, existing = spans_in_tile(image, number);
  space.codes.load(image);
  SpanBits own(space.bits, thread);
  own.forget();
  Cursor end{};
  if (!is_new) {
    end = spans[thread].end;
    if (thread < min(existing, LIKELY_TO_MOVE)) own.load(image, number);
  } else if (thread < existing) {
    Skimmer skimmer;
    own.load(image, number);
    end = walk(image, space.codes, own, Cursor{}, skimmer);
  } else {
    spans[thread] = {};
  }
  space.starts[thread + 1] = end, space.queue[thread] = thread;
  if (thread == 0) space.starts[0] = first, space.queued[0] = is_new ? existing : 1, space.queued[1] = 0;

  // The spans to walk again go to the first threads, since a warp costs the same however few of its threads work.
  // After n rounds the first n spans are right, whatever the bytes.
  for (int round = 0; round <= SPANS_A_TILE; round++) {
    __syncthreads();
    const bool busy = thread < space.queued[round % 2];
    const int span = space.queue[thread];
    const Cursor start = space.starts[span];
    if (!__syncthreads_or(busy)) break;
    if (thread == 0) space.queued[round % 2] = 0;
    if (!busy) continue;
    SpanBits bits(space.bits, span);
    if (!bits.is_loaded()) bits.load(image, number);
    Counter counter{};
    end = walk(image, space.codes, bits, start, counter);
    spans[span] = {start, end, counter.totals, counter.damaged != 0};
    if (end != space.starts[span + 1]) {
      space.starts[span + 1] = end;
      if (span + 1 < existing) space.queue[atomicAdd(&space.queued[1 - round % 2], 1)] = span + 1;
    }
  }
  space.accumulate(spans[thread].totals);
  if (thread > 0) return;
  tile.start = first, tile.end = space.starts[SPANS_A_TILE], tile.totals = space.running_totals[SPANS_A_TILE - 1];
}
