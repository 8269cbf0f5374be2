// noise.salt_and_pepper. All channels of a pixel make the same draw.
#include "../common/groups.cuh"
#include "hash.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) salt_and_pepper_noise(const Sample* __restrict__ samples) {
  const Sample& sample = samples[blockIdx.x];
  // The first extent is not used.
  const long long extents[3] = {0, sample.channels, sample.plane};
  fill_by_groups(at<Element>(sample.target), Count(sample.count), [&](const Group& group) {
    Pack<Element, WIDTH> values = group.load(at<const Element>(sample.source));
    group.walk(extents, [&](int i, const Count* coordinates) {
      const long long draw = hash(sample.key, coordinates[0] * sample.plane + coordinates[2]) >> 11;
      if (draw < sample.replace_below) values[i] = draw < sample.salt_below ? sample.salt : sample.pepper;
    });
    return values;
  });
}
