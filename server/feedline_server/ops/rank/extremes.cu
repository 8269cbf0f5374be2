// The greatest or the least value along one axis: y, which is 1, into scratch memory, and then x into the result.
#include "../common/borders.cuh"
#include "../common/images.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    extremes(const Piece* __restrict__ pieces, Element* scratch, long long border, long long takes_greatest,
             long long axis) {
  const Piece& piece = pieces[blockIdx.x];
  const Element* __restrict__ source = axis ? at<const Element>(piece.source) : scratch + piece.scratch;
  Element* __restrict__ target = axis ? scratch + piece.scratch : at<Element>(piece.target);
  const int height = piece.height, channels = piece.channels, count = piece.width * channels;
  const int before = piece.before[axis], after = piece.after[axis], length = axis ? height : piece.width;
  const long long stride = axis ? count : channels;
  for_each_place(piece, count, [&](long long plane, int y, int i) {
    const long long place = (plane * height + y) * count + i;
    const int own = axis ? y : i / channels;
    const auto neighbour = [&](int step) { return source[place + (fold(border, own + step, length) - own) * stride]; };
    Element best = neighbour(-before);
    for (int step = 1 - before; step <= after; step++) {
      const Element value = neighbour(step);
      if (takes_greatest ? value > best : value < best) best = value;
    }
    target[place] = best;
  });
}
