// debayer, with the arithmetic of on_cpu.py.
#include "../../common/borders.cuh"
#include "../../common/images.cuh"

__device__ inline int distance(int one, int other) { return max(one, other) - min(one, other); }

extern "C" __global__ void __launch_bounds__(THREADS) debayer(const Piece* __restrict__ pieces, long long method) {
  const Piece piece = pieces[blockIdx.x];
  const int height = piece.height, width = piece.width;
  const int rim = method != CORRELATED && min(height, width) > 2;  // OpenCV's outermost pixels copy their neighbours
  for_each_place(piece, width, [&](long long plane, int result_y, int result_x) {
    const int y = min(max(result_y, rim), height - 1 - rim), x = min(max(result_x, rim), width - 1 - rim);
    const auto value = [&](int down, int across) -> int {
      const long long row = plane * height + fold(REFLECT_101, y + down, height);
      return at<const Element>(piece.source)[row * width + fold(REFLECT_101, x + across, width)];
    };
    const int centre = value(0, 0), left = value(0, -1), right = value(0, 1), upper = value(-1, 0), lower = value(1, 0);
    const bool has_blue = (y + piece.blue[0]) % 2, is_green = has_blue != bool((x + piece.blue[1]) % 2);
    // All of these are four times the colour.
    int own = 2 * (left + right), green = 4 * centre, opposite = 2 * (upper + lower);
    if (!is_green) {
      int preference = 0;  // positive for y
      if (method == EDGE_AWARE) preference = distance(upper, lower) < distance(left, right) ? 1 : -1;
      if (method == CORRELATED)
        preference = distance(centre, (value(0, -2) + value(0, 2)) / 2) -
                     distance(centre, (value(-2, 0) + value(2, 0)) / 2);
      green = preference > 0 ? opposite : preference < 0 ? own : (own + opposite) / 2;
      own = 4 * centre, opposite = value(-1, -1) + value(-1, 1) + value(1, -1) + value(1, 1);
    }
    const unsigned red = has_blue ? opposite : own, blue = has_blue ? own : opposite;
    const unsigned half = method == CORRELATED ? 0 : 2;
    const long long place = (plane * height + result_y) * width + result_x;
    Element* target = at<Element>(piece.target) + (method == GRAY ? place : 3 * place);
    if (method == GRAY) target[0] = (4899 * red + 9617u * green + 1868 * blue + (1 << 15)) >> 16;
    else target[0] = (red + half) >> 2, target[1] = (green + half) >> 2, target[2] = (blue + half) >> 2;
  });
}
