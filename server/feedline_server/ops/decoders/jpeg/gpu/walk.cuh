// Reads the symbols of one span. The kernels differ in what they do with them.
#include "codes.cuh"
#include "span_bits.cuh"

// All that a decoder must know to go on from the start of a span.
struct alignas(4) Cursor {
  Byte bit;     // where the first symbol starts, since the one before may reach into the span
  Byte zigzag;  // the next coefficient
  Byte slot;    // the block in its MCU

  __device__ bool operator!=(Cursor other) const {
    return bit != other.bit || zigzag != other.zigzag || slot != other.slot;
  }
};

// Tells `visitor` of each value, each block's end and each marker. Returns the next span's cursor.
// From a wrong cursor the calls are nonsense, but every turn of the loop takes at least one bit.
//
// A batch lasts as long as one thread's longest chain of turns. So a turn has few branches, and what the next lookup
// needs is fetched during this one.
template <class Visitor>
__device__ inline Cursor walk(const Image& image, const Codes& codes, const SpanBits& bits, Cursor from,
                              Visitor& visitor) {
  const int first_blue = image.across[0] * image.down[0], first_red = first_blue + image.across[1] * image.down[1];
  const int slots = image.mcu_blocks, end = bits.count();
  int bit = from.bit, zigzag = from.zigzag, slot = from.slot, marker = bits.next_marker(bit);
  int table = Codes::table_for(slot >= first_blue, zigzag > 0);
  unsigned window = bits.window(min(bit, end));
  while (bit < end) {
    const unsigned following = bits.window(bit + 32);
    const int next_slot = slot + 1 == slots ? 0 : slot + 1;
    const Symbol symbol = codes.decode(table, window);
    bit += symbol.bits();
    if (bit > marker) {  // so it was no symbol, but the ones that pad the last byte
      visitor.marker(bits.marker_at(marker), zigzag == 0);
      bit = marker + 8, zigzag = slot = table = 0;
      marker = bits.next_marker(bit);
      window = bits.window(min(bit, end));
      continue;
    }
    const bool is_dc = zigzag == 0;
    zigzag += symbol.advance();
    const bool has_value = symbol.value_bits(), damaged = has_value & (zigzag > 64), ends_block = zigzag >= 64;
    const int component = (slot >= first_blue) + (slot >= first_red);
    int value = symbol.value(window);
    if (is_dc) value = visitor.dc(component, value);
    visitor.coefficient((is_dc | has_value) & !damaged, zigzag - 1, value);
    visitor.damage(damaged);
    visitor.block_end(ends_block);
    table = ends_block ? Codes::table_for(next_slot >= first_blue, false) : table | 1;
    slot = ends_block ? next_slot : slot;
    zigzag = ends_block ? 0 : zigzag;
    window = __funnelshift_l(following, window, symbol.packed);
  }
  return {Byte(bit - end), Byte(zigzag), Byte(slot)};
}
