// An 8-bit pixel in registers.

struct Rgb { int red, green, blue; };

__device__ inline int clamp_to_byte(int value) { return min(max(value, 0), 255); }
