// Filters along one axis, whose `length` positions lie `stride` elements apart. on_gpu.py chains these passes.
#include "../common/borders.cuh"
#include "../common/convert.cuh"
#include "../common/groups.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) filter_axis(const Pass* __restrict__ passes) {
  const Pass& pass = passes[blockIdx.x];
  const In* __restrict__ source = at<const In>(pass.source);
  const int radius = pass.radius;
  const float* __restrict__ weights = at<const float>(pass.weights) + radius;
  const float scale = pass.scale;
  const Count length = pass.length, stride = pass.stride;
  // The first extent is not used.
  const long long extents[3] = {0, length, stride};
  fill_by_groups(at<Out>(pass.target), Count(pass.count), [&](const Group& group) {
    Pack<float, WIDTH> sums = {};
    Count places[WIDTH] = {};
    bool is_inside = group.is_whole();
    group.walk(extents, [&](int i, const Count* coordinates) {
      places[i] = coordinates[1];
      is_inside &= places[i] >= radius && places[i] < length - radius;
    });
    for (int tap = -radius; tap <= radius; tap++) {
      const float weight = weights[tap];
      Pack<In, WIDTH> values = {};
      if (is_inside) {
        values = Group{group.first + tap * stride, group.count}.load(source);
      } else {
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
          if (!group.holds(i)) continue;
          const Count place = fold<Count>(REFLECT_101, places[i] + tap, length);
          values[i] = source[group.first + i + (place - places[i]) * stride];
        }
      }
#pragma unroll
      for (int i = 0; i < WIDTH; i++) sums[i] = fmaf(weight, convert<float>(values[i]), sums[i]);
    }
    const Pack<float, WIDTH> earlier = pass.earlier ? group.load(at<const float>(pass.earlier)) : Pack<float, WIDTH>{};
    Pack<Out, WIDTH> results;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) results[i] = convert<Out>(fmaf(scale, sums[i], earlier[i]));
    return results;
  });
}
