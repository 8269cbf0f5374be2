// An allocator for Numba's arrays under which a use after free, or a step past the end, is a segmentation fault.
//
//   [ header | ... array ][ a page without access ]
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

const size_t PAGE = getpagesize();
constexpr int FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
struct Header { char* start; size_t bytes; };

// The addresses stay reserved, or the next array would take them.
void release(void* array) {
  const Header header = static_cast<Header*>(array)[-1];
  mmap(header.start, header.bytes, PROT_NONE, FLAGS | MAP_FIXED, -1, 0);
}

}  // namespace

extern "C" {

// Numba's NRT_manage_memory, which the caller fills in.
void* (*manage_memory)(void* array, void (*release)(void*));

void* allocate(size_t bytes, unsigned alignment) {
  const size_t usable = (sizeof(Header) + alignment + bytes + PAGE - 1) / PAGE * PAGE;
  char* start = static_cast<char*>(mmap(nullptr, usable + PAGE, PROT_NONE, FLAGS, -1, 0));
  if (start == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE)) return nullptr;
  char* array = reinterpret_cast<char*>(uintptr_t(start + usable - bytes) / alignment * alignment);
  reinterpret_cast<Header*>(array)[-1] = {start, usable};
  memset(array, 0xCD, bytes);  // fresh pages would pass for np.zeros
  return manage_memory(array, release);
}
}
