// Just enough of CUDA C++ for g++ to compile a kernel. The files of runtime/ run it.
#include <math.h>
#include <stddef.h>
#include <string.h>

#define __global__
#define __device__
// Nothing else in a kernel's library is written to, so its .bss is the block's shared memory.
#define __shared__ static
#define __launch_bounds__(...)
#define EMULATION_UNWATCHED [[gnu::no_sanitize_thread]]

struct Index { unsigned x, y, z; };

extern "C" {
extern const Index threadIdx, blockIdx, blockDim, gridDim;
int emulated_barrier(int line, int vote);
void* emulated_atomic(void* word, int bytes);
[[gnu::visibility("hidden")]] extern const char __ehdr_start[], __bss_start[], _end[];
}

#define __syncthreads() void(emulated_barrier(__LINE__, 0))
#define __syncthreads_or(vote) emulated_barrier(__LINE__, (vote) != 0)

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float sinpif(float x) { return sin(M_PI * x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline void __threadfence() {}

namespace emulation {

// No other thread runs meanwhile.
EMULATION_UNWATCHED inline int add(int* target, int amount) { return (*target += amount) - amount; }
EMULATION_UNWATCHED inline void set(unsigned* target, unsigned bits) { *target |= bits; }
EMULATION_UNWATCHED inline void set(unsigned long long* target, unsigned long long bits) { *target |= bits; }
EMULATION_UNWATCHED inline unsigned count(unsigned* counter, unsigned last) {
  const unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

// As on a GPU, arguments are raw bytes. Each has a slot of 8.
template <auto kernel> struct Arguments;
template <class... Params, void (*kernel)(Params...)> struct Arguments<kernel> {
  static constexpr char SIZES[] = {sizeof(Params)..., 0};

  EMULATION_UNWATCHED Arguments(Params... values) { kernel(values...); }
  // Braces, unlike a call, evaluate their items in order.
  EMULATION_UNWATCHED static void run(const long long* slots) { Arguments{*(const Params*)slots++...}; }
};

}  // namespace emulation

// Macros, so that a fault is blamed on the kernel's own line.
#ifdef __SANITIZE_THREAD__
#define EMULATION_ATOMIC(target) static_cast<decltype(+(target))>(emulated_atomic(target, sizeof(*(target))))
#else
#define EMULATION_ATOMIC(target) (target)
#endif
#define atomicAdd(target, amount) emulation::add(EMULATION_ATOMIC(target), amount)
#define atomicOr(target, bits) emulation::set(EMULATION_ATOMIC(target), bits)
#define atomicInc(counter, last) emulation::count(EMULATION_ATOMIC(counter), last)

// As `Kernel` in runtime/launch.cpp.
#define EMULATION_EXPORT(kernel)                   \
  extern "C" const void* const emulated_kernel[] = \
      {(void*)emulation::Arguments<kernel>::run, emulation::Arguments<kernel>::SIZES, __ehdr_start, __bss_start, _end};
