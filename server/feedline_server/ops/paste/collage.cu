// Lays pieces on a canvas of zeros, in elements of the size of T. A later piece covers an earlier one.
#include "../common/groups.cuh"

extern "C" __global__ void collage(const Sample* __restrict__ samples, const Piece* __restrict__ pieces,
                                   long long piece_count) {
  const Sample& sample = samples[blockIdx.x];
  const Piece* own = pieces + blockIdx.x * piece_count;
  fill_by_groups(at<T>(sample.target), Count(sample.count), [&](const Group& group) {
    Pack<T, WIDTH> result{};
    group.walk(sample.extents, [&](int i, const Count* coordinates) {
      for (Count number = Count(piece_count) - 1; number >= 0; number--) {
        const Piece& piece = own[number];
        const Count y = coordinates[1] - Count(piece.top), x = coordinates[2] - Count(piece.left);
        if (y < 0 || y >= Count(piece.height) || x < 0 || x >= Count(piece.width)) continue;
        result[i] = at<const T>(piece.start)[coordinates[0] * Count(piece.plane_step) + y * Count(piece.row_step) + x];
        break;
      }
    });
    return result;
  });
}
