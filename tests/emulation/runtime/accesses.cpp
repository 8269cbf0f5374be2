// Checks a kernel's every load and store. g++'s -fsanitize=thread puts a call before each, and they arrive here.
//
// For each byte it keeps the turns in which it was read, written and changed atomically. Two accesses race unless both
// are reads or both atomic, if they come from two blocks or from two threads in one phase.
#include <vector>

namespace accesses __attribute__((visibility("hidden"))) {

using namespace launch;

enum Kind { READ, WRITE, ATOMIC, VOLATILE_READ };
constexpr int KINDS_KEPT = 3;

// Keeping turns takes time and twelve times the memory, so beyond this a launch's addresses alone are checked.
constexpr size_t MOST_WATCHED_BYTES = 32 << 20;

// An allocation, or the block's shared memory.
struct Region {
  Range range;
  bool is_shared;
  int* turns;  // by kind, then by byte; 0 for never

  size_t bytes() const { return range.end - range.begin; }
  int* turns_of(Kind kind, uintptr_t address) const { return turns + kind * bytes() + (address - range.begin); }

  // Whether nothing orders an earlier access before the present one. Each block has shared memory of its own.
  bool is_unordered(int earlier) const {
    const bool in_another_block = (earlier > 0) & (earlier < first_of_block);
    return ((earlier >= first_of_phase) & (earlier != turn)) | (in_another_block & !is_shared);
  }
};

std::vector<Region> regions;  // those that the launch has used
Region shared_memory, latest[2];  // the allocations that were last read, and last changed
size_t watched_bytes;

void forget() {
  for (const Region& region : regions) munmap(region.turns, KINDS_KEPT * sizeof(int) * region.bytes());
  regions.clear();
  shared_memory = latest[0] = latest[1] = {}, watched_bytes = 0;
}

[[gnu::noinline]] Region region_of(uintptr_t address, size_t bytes, void* code) {
  for (const Region& region : regions)
    if (region.range.holds(address, bytes)) return region;
  const Range shared = {kernel->shared_begin, kernel->shared_end};
  Region region = {shared, shared.holds(address, bytes)};
  if (!region.is_shared) region.range = memory::around(address);
  if (!region.range.holds(address, bytes)) fail("an address outside the device's memory", code);
  region.turns = static_cast<int*>(mmap(nullptr, KINDS_KEPT * sizeof(int) * region.bytes(), PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return regions.emplace_back(region);
}

// BYTES is 0 for a struct or an atomic. Its size is then in `bytes`.
template <Kind KIND, size_t BYTES>
[[gnu::noinline]] void watch(const Region& region, uintptr_t address, size_t bytes, void* code) {
  if (BYTES) bytes = BYTES;
  watched_bytes += bytes;
  const auto require_order = [&](Kind other) {
    const int* earlier = region.turns_of(other, address);
    int any = 0;
    for (size_t i = 0; i < bytes; i++) any |= earlier[i];
    for (size_t i = 0; any && i < bytes; i++) {
      if (!region.is_unordered(earlier[i])) continue;
      if (earlier[i] >= first_of_block) fail("a race between the threads of a block", code);
      // A volatile read is how a block takes what another has published behind a fence.
      if (KIND != VOLATILE_READ) fail("a race between blocks", code);
    }
  };
  if (KIND != WRITE && region.is_shared) {
    size_t written = 0;
    for (size_t i = 0; i < bytes; i++) written += region.turns_of(WRITE, address)[i] >= first_of_block;
    // A struct is copied with its padding.
    if (written < (BYTES ? BYTES : 1)) fail("a read of unwritten shared memory", code);
  }
  require_order(WRITE);
  if (KIND == WRITE || KIND == ATOMIC) require_order(READ);
  if (KIND != ATOMIC) require_order(ATOMIC);
  if (KIND == VOLATILE_READ) return;
  // An unordered access stays on record, since whatever races with this one also races with that.
  int* __restrict own = region.turns_of(KIND, address);
  for (size_t i = 0; i < bytes; i++) own[i] = region.is_unordered(own[i]) ? own[i] : turn;
}

template <Kind KIND, size_t BYTES> [[gnu::always_inline]] inline void access(void* pointer, size_t bytes, void* code) {
  const uintptr_t address = uintptr_t(pointer), stack = uintptr_t(fibers[threadIdx.x].stack);
  if (address - stack < STACK_BYTES) return;
  const bool in_library = address - kernel->library < kernel->shared_end - kernel->library;
  if (KIND == READ && in_library && address < kernel->shared_begin) return;  // a constant
  Region& region = in_library ? shared_memory : latest[KIND != READ];
  if (!region.range.holds(address, bytes)) region = region_of(address, bytes, code);
  if (watched_bytes < MOST_WATCHED_BYTES) watch<KIND, BYTES>(region, address, bytes, code);
}

}  // namespace accesses

#define ACCESS(kind, fixed, bytes) accesses::access<accesses::kind, fixed>(address, bytes, __builtin_return_address(0))
#define OF_SIZE(n)                                                             \
  void __tsan_read##n(void* address) { ACCESS(READ, n, n); }                   \
  void __tsan_write##n(void* address) { ACCESS(WRITE, n, n); }                 \
  void __tsan_volatile_read##n(void* address) { ACCESS(VOLATILE_READ, n, n); } \
  void __tsan_volatile_write##n(void* address) { ACCESS(WRITE, n, n); }

extern "C" {
OF_SIZE(1) OF_SIZE(2) OF_SIZE(4) OF_SIZE(8) OF_SIZE(16)
void __tsan_read_range(void* address, size_t bytes) { ACCESS(READ, 0, bytes); }
void __tsan_write_range(void* address, size_t bytes) { ACCESS(WRITE, 0, bytes); }
void __tsan_init() {}
void* emulated_atomic(void* address, int bytes) { return ACCESS(ATOMIC, 0, bytes), address; }

// From -fsanitize=alignment. A GPU faults on such an access, which a CPU would let pass.
void __ubsan_handle_type_mismatch_v1(void*, void*) { launch::fail("a misaligned access", __builtin_return_address(0)); }
}
