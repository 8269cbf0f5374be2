// Between 8-bit sRGB and 8-bit L*a*b*, with the tables and the arithmetic of lab.py.

struct Lab { int l, a, b; };

template <int SHIFT> __device__ inline int weighted(const int* weights, int first, int second, int third) {
  return (weights[0] * first + weights[1] * second + weights[2] * third + (1 << (SHIFT - 1))) >> SHIFT;
}

__device__ inline Lab to_lab(const LabTables& lab, const unsigned char* rgb) {
  const int r = lab.linear[rgb[0]], g = lab.linear[rgb[1]], b = lab.linear[rgb[2]];
  const auto root = [&](int row) -> int { return lab.root[weighted<12>(lab.to_xyz[row], r, g, b)]; };
  const int x = root(0), y = root(1), z = root(2);
  return {(296 * y - 1320550) >> 15, (500 * (x - y) + (257 << 14)) >> 15, (200 * (y - z) + (257 << 14)) >> 15};
}

__device__ inline int cubed(int root) {
  return root > 3390 ? (root * root >> 14) * root >> 14 : (root - 2260) * 8416 >> 16;
}

__device__ inline void store_rgb(const LabTables& lab, unsigned char* rgb, Lab pixel) {
  const int root = lab.root_of_l[pixel.l], y = lab.y_of_l[pixel.l];
  const int x = cubed(root + lab.of_a[pixel.a]), z = cubed(root - lab.of_b[pixel.b]);
#pragma unroll
  for (int c = 0; c < 3; c++) rgb[c] = lab.encoded[min(max(weighted<14>(lab.to_rgb[c], x, y, z), 0), 4095)];
}
