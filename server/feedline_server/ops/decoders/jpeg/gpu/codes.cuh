// An image's four Huffman tables, in shared memory.
#include "image.cuh"

// What one code means, in 16 bits.
struct Symbol {
  unsigned packed;

  __device__ static Symbol of(int code_bits, int value_bits, int advance) {
    return {unsigned(code_bits + value_bits) | value_bits << 5 | advance << 9};
  }
  __device__ int bits() const { return packed & 31; }  // of the code and the value together
  __device__ int value_bits() const { return packed >> 5 & 15; }
  __device__ int advance() const { return packed >> 9; }  // along the zigzag: the zeros it skips, and its own place

  // From 32 bits that start with the code. A value whose first bit is 0 is negative (F.2.2.1).
  __device__ int value(unsigned window) const {
    const int largest = (1 << value_bits()) - 1, field = window >> (32 - bits()) & largest;
    return field > largest >> 1 ? field : field - largest;
  }
};

struct Codes {
  static constexpr int TABLES = 4, LONGEST = 16, QUICK = 10;

  unsigned short quick[TABLES][1 << QUICK];  // the Symbol by a code's first bits; 0 if it is longer than those
  int ends[TABLES][LONGEST + 1];             // by length: where such codes end, if all are padded to 16 bits
  Byte offsets[TABLES][LONGEST + 1];         // by length: from such a code to its place in `meanings`, modulo 256
  Byte meanings[TABLES][256];

  __device__ static int table_for(bool chroma, bool ac) { return 2 * chroma + ac; }

  // The whole block calls this.
  __device__ void load(const Image& image) {
    if (const int table = threadIdx.x; table < TABLES) {
      int code = 0, count = 0;
#pragma unroll
      for (int length = 1; length <= LONGEST; length++) {
        const int of_length = byte_of(image, image.huffman[table] + length);
        offsets[table][length] = count - code;
        ends[table][length] = (code + of_length) << (LONGEST - length);
        count += of_length;
        code = 2 * (code + of_length);
      }
    }
    for (int i = threadIdx.x; i < TABLES * 256; i += SPANS_A_TILE)
      meanings[i / 256][i % 256] = byte_of(image, image.huffman[i / 256] + 1 + LONGEST + i % 256);
    __syncthreads();
    for (int i = threadIdx.x; i < TABLES << QUICK; i += SPANS_A_TILE) {
      const int table = i >> QUICK, prefix = i % (1 << QUICK), padded = prefix << (LONGEST - QUICK);
      quick[table][prefix] = padded < ends[table][QUICK] ? search<1, QUICK>(table, padded).packed : 0;
    }
    __syncthreads();
  }

  // `window` is the next 32 bits.
  __device__ Symbol decode(int table, unsigned window) const {
    if (const unsigned packed = quick[table][window >> (32 - QUICK)]) return {packed};
    const int padded = window >> (32 - LONGEST);
    // No code at all counts as a value beyond the block's end, so that there is one kind of damage to look for.
    return padded < ends[table][LONGEST] ? search<QUICK + 1, LONGEST>(table, padded) : Symbol::of(LONGEST, 1, 65);
  }

 private:
  template <int SHORTEST, int LAST> __device__ Symbol search(int table, int padded) const {
    int length = SHORTEST;
#pragma unroll
    for (int shorter = SHORTEST; shorter < LAST; shorter++) length += padded >= ends[table][shorter];
    const int meaning = meanings[table][((padded >> (LONGEST - length)) + offsets[table][length]) & 255];
    const int zeros = meaning >> 4, value_bits = meaning & 15;
    const bool ends_block = table % 2 && value_bits == 0 && zeros != 15;
    return Symbol::of(length, value_bits, ends_block ? 64 : zeros + 1);
  }
};
