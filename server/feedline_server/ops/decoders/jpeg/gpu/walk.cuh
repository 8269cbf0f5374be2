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
template <class Visitor>
__device__ inline Cursor walk(const Image& image, const Codes& codes, const SpanBits& bits, Cursor from,
                              Visitor& visitor) {
  const int first_blue = image.across[0] * image.down[0], first_red = first_blue + image.across[1] * image.down[1];
  const int slots = image.mcu_blocks, end = bits.count();
  int bit = from.bit, zigzag = from.zigzag, slot = from.slot, marker = bits.next_marker(bit);
  while (bit < end) {
    const unsigned window = bits.window(bit);
    const Symbol symbol = codes.decode(Codes::table_for(slot >= first_blue, zigzag > 0), window);
    bit += symbol.bits();
    if (bit > marker) {  // so it was no symbol, but the ones that pad the last byte
      visitor.marker(bits.marker_at(marker), zigzag == 0);
      bit = marker + 8, zigzag = slot = 0;
      marker = bits.next_marker(bit);
      continue;
    }
    const bool is_dc = zigzag == 0;
    zigzag += symbol.advance();
    if (symbol.value_bits() && zigzag > 64) visitor.damage();
    else if (is_dc) visitor.dc((slot >= first_blue) + (slot >= first_red), symbol.value(window));
    else if (symbol.value_bits()) visitor.ac(zigzag - 1, symbol.value(window));
    if (zigzag >= 64) {
      zigzag = 0, slot = slot + 1 == slots ? 0 : slot + 1;
      visitor.block_end();
    }
  }
  return {Byte(bit - end), Byte(zigzag), Byte(slot)};
}
