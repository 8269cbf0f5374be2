// A block for each image. It goes through the tiles in order, makes sure that each starts where the one before it
// ended, and tells each what lies before it. So the result never rests on luck; only the speed does.
#include "settle.cuh"

// A scan that stays out of step for a whole tile, as a large area of one colour can, is walked here by one thread
// at a time. Beyond this many tiles a CPU is quicker.
constexpr int MOST_REPAIRS = 8;

extern "C" __global__ void __launch_bounds__(SPANS_A_TILE)
    link_tiles(const Image* __restrict__ images, Tile* tiles, Span* spans, unsigned* verdicts) {
  __shared__ Workspace space;
  const Image& image = images[blockIdx.x];
  Cursor cursor{};
  Totals before{};
  int repairs = 0;
  for (int number = 0; number < image.tiles; number++) {
    Tile& tile = tiles[image.first_tile + number];
    const bool in_scan = before.markers <= image.restarts;  // anything may follow the scan
    if (in_scan && tile.start != cursor) {
      if (++repairs > MOST_REPAIRS) {
        if (threadIdx.x == 0) verdicts[blockIdx.x] = UNSETTLED;
        return;
      }
      settle(space, image, number, tile, spans + (image.first_tile + number) * SPANS_A_TILE, cursor, false);
      __syncthreads();
    }
    if (threadIdx.x == 0) tile.before = before;
    cursor = tile.end, before = before.then(tile.totals);
  }
}
