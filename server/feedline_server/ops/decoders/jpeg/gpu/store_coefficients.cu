// A block for each tile. With every cursor known, this last walk stores the window's coefficients in zeroed memory,
// and gives the verdict on the scan. A span with no part in either is not walked.
#include "totals.cuh"

constexpr int FIRST_RESTART = 0xD0;

class Writer {
 public:
  unsigned verdict = 0;

  __device__ Writer(const Image& image, short* coefficients, const Totals& before)
      : image(image), coefficients(coefficients), so_far(before), slots(image.mcu_blocks) {
    const int mcu = before.blocks / slots;
    slot = before.blocks % slots, row = mcu / int(image.mcus_a_row), column = mcu % int(image.mcus_a_row);
    find_mcu();
  }

  __device__ int dc(int component, int difference) { return so_far.add_dc(component, difference); }

  // Scattered stores limit this kernel, so four neighbours go out together.
  __device__ void coefficient(bool present, int zigzag, int value) {
    const bool stores = present & (mcu != nullptr);
    Four* const four = stores ? reinterpret_cast<Four*>(mcu) + (slot * 16 + (zigzag >> 2)) : held_for;
    if (four != held_for) flush(), held_for = four, held = 0;
    held |= Four(stores ? value & 0xFFFF : 0) << 16 * (zigzag & 3);
  }

  // An atomic, since the next span may have the rest of the four.
  __device__ void flush() {
    if (held) atomicOr(held_for, held);
  }

  __device__ void block_end(bool ends) {
    if (!ends) return;
    so_far.blocks++;
    if (++slot < slots) return;
    slot = 0;
    if (++column == int(image.mcus_a_row)) column = 0, row++;
    find_mcu();
  }

  __device__ void marker(int code, bool between_blocks) {
    if (so_far.markers <= image.restarts && so_far.blocks < due()) {
      verdict |= DAMAGED;
    } else if (so_far.markers < image.restarts) {
      if (code == SpanBits::HIDDEN_MARKER || !between_blocks || so_far.blocks > due()) verdict |= IRREGULAR;
      if (code != SpanBits::HIDDEN_MARKER && code != FIRST_RESTART + so_far.markers % 8) verdict |= DAMAGED;
    } else if (so_far.markers == image.restarts) {
      verdict |= code == image.end_marker ? COMPLETE : IRREGULAR;  // stray bytes before it are common, and harmless
    }
    so_far.add_marker();
  }

  __device__ void damage(bool found) {
    if (found && so_far.blocks < due() && so_far.markers <= image.restarts) verdict |= DAMAGED;
  }

 private:
  using Four = unsigned long long;

  Four held = 0;
  Four* held_for = nullptr;
  const Image& image;
  short *const coefficients, *mcu;
  Totals so_far;
  const int slots;
  int slot, row, column;

  // The blocks before the next marker. What lies between the last of them and the marker is no part of the picture.
  __device__ long long due() const {
    return so_far.markers < image.restarts ? (so_far.markers + 1) * image.restart_interval * slots : image.blocks;
  }

  __device__ void find_mcu() { mcu = stored_mcu(image, coefficients, row, column); }
};

extern "C" __global__ void __launch_bounds__(SPANS_A_TILE, 4)
    store_coefficients(const Image* __restrict__ images, const int* __restrict__ owners,
                       const Tile* __restrict__ tiles, const Span* __restrict__ spans, short* coefficients,
                       unsigned* verdicts) {
  __shared__ Workspace space;
  const int owner = owners[blockIdx.x];
  const Image& image = images[owner];
  // Volatile, since other blocks are setting other bits. This one is from the launch before.
  if (static_cast<const volatile unsigned*>(verdicts)[owner] & UNSETTLED) return;
  const Span span = spans[(long long)blockIdx.x * SPANS_A_TILE + threadIdx.x];
  space.accumulate(span.totals);
  const Totals before = tiles[blockIdx.x].before.then(threadIdx.x ? space.running_totals[threadIdx.x - 1] : Totals{});

  const int number = blockIdx.x - image.first_tile;
  const long long row_blocks = image.mcus_a_row * image.mcu_blocks;
  const bool meets_window = before.blocks + span.totals.blocks >= image.first_mcu[0] * row_blocks &&
                            before.blocks < (image.first_mcu[0] + image.kept_mcus[0]) * row_blocks;
  const bool needed = int(threadIdx.x) < spans_in_tile(image, number) && before.markers <= image.restarts &&
                      (meets_window || span.totals.markers || span.damaged);
  if (!__syncthreads_or(needed)) return;
  space.codes.load(image);
  if (!needed) return;
  SpanBits bits(space.bits, threadIdx.x);
  bits.load(image, number);
  Writer writer(image, coefficients, before);
  walk(image, space.codes, bits, span.start, writer);
  writer.flush();
  if (writer.verdict) atomicOr(verdicts + owner, writer.verdict);
}
