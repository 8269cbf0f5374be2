// The device's memory. It is host memory that has no access rights, except while the device works.
#include <stdint.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

struct Range {
  uintptr_t begin, end;
  bool holds(uintptr_t address, size_t bytes) const { return address >= begin && address + bytes <= end; }
};

namespace memory {

std::mutex changing;
// Never destroyed, since Python's threads may free memory while the process exits.
auto& allocations = *new std::map<uintptr_t, Range>;
int users;

void protect(Range range) {
  mprotect(reinterpret_cast<void*>(range.begin), range.end - range.begin, users ? PROT_READ | PROT_WRITE : PROT_NONE);
}

// The allocation that an address lies in, or an empty range.
Range around(uintptr_t address) {
  const std::lock_guard lock(changing);
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && (--after)->second.holds(address, 1) ? after->second : Range{};
}

}  // namespace memory

extern "C" {

void device_add(uintptr_t address, size_t bytes) {
  const std::lock_guard lock(memory::changing);
  memory::protect(memory::allocations[address] = {address, address + bytes});
}

void device_remove(uintptr_t address) {
  const std::lock_guard lock(memory::changing);
  memory::allocations.erase(address);
}

// The bytes from an address to the end of its allocation, or 0 if it is in none.
size_t device_bytes_from(uintptr_t address) {
  const Range range = memory::around(address);
  return range.end ? range.end - address : 0;
}

// `change` is 1 before the memory is used, and -1 afterwards.
void device_use(int change) {
  const std::lock_guard lock(memory::changing);
  const bool was_open = memory::users;
  memory::users += change;
  if (was_open != bool(memory::users))
    for (const auto& [_, range] : memory::allocations) memory::protect(range);
}
}
