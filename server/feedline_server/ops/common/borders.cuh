// What lies beyond the ends of an axis, by the rules of borders.py.

// The position inside the axis whose value `index` has, or -1 for the fill value.
template <class Position> __device__ inline Position fold(int border, Position index, Position extent) {
  if (index >= 0 && index < extent) return index;
  if (border == CONSTANT) return -1;
  if (border == CLAMP || extent == 1) return index < 0 ? 0 : extent - 1;
  const Position shared_end = border == REFLECT_101, period = border == WRAP ? extent : 2 * (extent - shared_end);
  index %= period;
  if (index < 0) index += period;
  return index < extent ? index : period - index - 1 + shared_end;
}
