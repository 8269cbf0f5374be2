// A block for each tile of each scan, so that a huge file spreads over the whole GPU.
//
// The first launch settles every tile from a guess. Its end is then nearly always right all the same, so the second
// settles it again from where the tile before it ended, which moves only its first few cursors.
#include "settle.cuh"

extern "C" __global__ void __launch_bounds__(SPANS_A_TILE, 4)
    settle_tiles(const Image* __restrict__ images, const int* __restrict__ owners, Tile* tiles, Span* spans,
                 long long is_first_launch) {
  __shared__ Workspace space;
  const Image& image = images[owners[blockIdx.x]];
  const int number = blockIdx.x - image.first_tile;
  Tile& tile = tiles[blockIdx.x];
  const Cursor start = is_first_launch || number == 0 ? Cursor{} : tiles[blockIdx.x - 1].guessed_end;
  if (!is_first_launch && !(start != Cursor{})) return;
  settle(space, image, number, tile, spans + (long long)blockIdx.x * SPANS_A_TILE, start, is_first_launch);
  if (is_first_launch && threadIdx.x == 0) tile.guessed_end = tile.end;
}
