// The spans of a scan, in shared memory and without their byte stuffing.
//
// FF 00 becomes the byte FF. Any other FF xx is a marker: it becomes the byte xx, with a flag. A pair belongs to the
// span that holds its second byte, so spans can be loaded in any order. After its own bytes it keeps four
// more, enough for the longest symbol that starts within them. Another four are only fetched ahead.
#include "image.cuh"

constexpr int OVERLAP = 4, FLAGGED_BYTES = SPAN_BYTES + OVERLAP, READ_BYTES = SPAN_BYTES + 2 * OVERLAP;
static_assert(FLAGGED_BYTES % 32 == 0, "the flags fill whole words");

__device__ inline int spans_in_tile(const Image& image, int number) {
  const int spans = (int(image.size - image.scan) + SPAN_BYTES - 1) / SPAN_BYTES;
  return min(spans - number * SPANS_A_TILE, SPANS_A_TILE);
}

// A column for each span, so that each stays in a bank of its own, however far it has been read.
struct TileBits {
  unsigned words[READ_BYTES / 4][SPANS_A_TILE];  // the first bit is the highest
  unsigned flags[FLAGGED_BYTES / 32][SPANS_A_TILE];
  Byte lengths[SPANS_A_TILE];  // without the overlap
};

class SpanBits {
 public:
  static constexpr int NO_MARKER = 1 << 30;
  static constexpr int HIDDEN_MARKER = 0;  // no file can hold this one

  __device__ SpanBits(TileBits& tile, int span) : tile(tile), span(span) {}

  __device__ void forget() { tile.lengths[span] = NOT_LOADED; }
  __device__ bool is_loaded() const { return tile.lengths[span] != NOT_LOADED; }
  __device__ int count() const { return 8 * tile.lengths[span]; }

  // `number` counts the image's tiles.
  __device__ void load(const Image& image, int number) {
    const long long begin = image.scan + (number * SPANS_A_TILE + span) * SPAN_BYTES;
    const int raw = min(image.size - begin, (long long)READ_BYTES), own_raw = min(raw, SPAN_BYTES);
#pragma unroll
    for (int i = 0; i < FLAGGED_BYTES / 32; i++) tile.flags[i][span] = 0;
    int kept = 0, own = 0;
    bool escaped = begin > image.scan && byte_of(image, begin - 1) == 0xFF;
    for (int first = -int((image.file + begin) % 16); first < raw; first += 16) {
      const Pack<Byte, 16> bytes = sixteen_bytes(image, begin + first);
      const int earlier = kept;
      unsigned markers = 0;
      // Without a branch, which would cost more than the work.
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const int value = bytes[i];
        const bool inside = unsigned(first + i) < unsigned(raw), keeps = inside & (value != 0xFF);
        const Byte meant = escaped & (value == 0) ? 0xFF : value;
        Byte& place = byte(min(kept, READ_BYTES - 1));
        if (keeps) place = meant;
        markers |= unsigned(keeps & escaped & (value != 0)) << (kept - earlier);
        kept += keeps;
        own = first + i < own_raw ? kept : own;
        escaped = inside ? value == 0xFF : escaped;
      }
      for (; markers; markers &= markers - 1) flag(earlier + __ffs(markers) - 1);
    }
    // The file ends here, or fill bytes hide the next marker.
    if (kept < own + OVERLAP) flag(kept), byte(kept++) = HIDDEN_MARKER;
    // `window` reads whole words, and must not see what another block left here.
    while (kept < (own + 3) / 4 * 4 + 2 * OVERLAP) byte(kept++) = 0;
    tile.lengths[span] = own;
  }

  // The 32 bits from one of the span's own, or of the overlap. Those beyond a marker mean nothing.
  __device__ unsigned window(int bit) const {
    return __funnelshift_l(tile.words[(bit >> 5) + 1][span], tile.words[bit >> 5][span], bit);
  }

  // Where the first marker from `bit` on starts.
  __device__ int next_marker(int bit) const {
    const int from = (bit + 7) >> 3;
    unsigned wanted = ~0u << from % 32;
    for (int i = from / 32; i < FLAGGED_BYTES / 32; i++, wanted = ~0u)
      if (const unsigned found = tile.flags[i][span] & wanted) return 8 * (32 * i + __ffs(found) - 1);
    return NO_MARKER;
  }

  __device__ int marker_at(int bit) const { return byte(bit >> 3); }

 private:
  static constexpr Byte NOT_LOADED = 255;
  TileBits& tile;
  const int span;

  __device__ Byte& byte(int index) const {
    return reinterpret_cast<Byte*>(&tile.words[index >> 2][span])[~index & 3];
  }

  __device__ void flag(int index) {
    if (index < FLAGGED_BYTES) tile.flags[index >> 5][span] |= 1u << (index & 31);
  }

  // From an aligned address, which is in the file because a header of more than 15 bytes comes before any scan.
  __device__ static Pack<Byte, 16> sixteen_bytes(const Image& image, long long offset) {
    if (offset + 16 <= image.size) return load_aligned<16>(at<const Byte>(image.file + offset));
    Pack<Byte, 16> bytes;
#pragma unroll
    for (int i = 0; i < 16; i++) bytes[i] = byte_of(image, offset + i);
    return bytes;
  }
};
