// Runs a launch: blocks one after another, and in a block each thread in turn, on a fiber, up to its next barrier.
#include <ucontext.h>

struct Index { unsigned x, y, z; };
extern "C" { Index threadIdx, blockIdx, blockDim, gridDim; }

struct Kernel {
  void (*run)(const long long* arguments);
  const char* argument_sizes;
  uintptr_t library, shared_begin, shared_end;
};

struct Fault {
  const char* what;  // null if the launch ended well
  uintptr_t code;    // within the kernel's library
};

namespace launch __attribute__((visibility("hidden"))) {

constexpr size_t STACK_BYTES = 1 << 16, MOST_THREADS = 1024;
// ucontext makes a system call for every switch, so it only starts a fiber, which then serves block after block.
using Place = void* [5];
struct Fiber { Place place; bool started, finished; alignas(16) char stack[STACK_BYTES]; };

Fiber fibers[MOST_THREADS];
Place scheduler;
const Kernel* kernel;
const long long* arguments;
Fault fault;
// Each turn of a thread has the next number. A phase is the turns between two barriers.
int turn, first_of_phase, first_of_block;
int barrier_line;    // of the barrier that this phase's threads have reached, or 0
bool voting, voted;  // for that barrier, and for the one before

[[gnu::noinline, gnu::no_sanitize_address]] void jump(Place to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void swap(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}

// Ends the launch, from a thread of the kernel.
[[noreturn]] void fail(const char* what, void* return_address) {
  fault = {what, uintptr_t(return_address) - 1 - kernel->library};
  for (Fiber& fiber : fibers) fiber.started = false;
  jump(scheduler);
  __builtin_unreachable();
}

void serve_threads() {
  for (Fiber& fiber = fibers[threadIdx.x];; swap(fiber.place, scheduler)) {
    kernel->run(arguments);
    fiber.finished = true;
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, serve_threads, 0);
  fiber.started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

unsigned in_order(unsigned number, unsigned count, bool backwards) { return backwards ? count - 1 - number : number; }

void run_block(bool backwards) {
  for (unsigned t = 0; t < blockDim.x; t++) fibers[t].finished = false;
  first_of_block = turn + 1;
  for (unsigned running = blockDim.x; running;) {
    first_of_phase = turn + 1, barrier_line = 0;
    voted = voting, voting = false;
    for (unsigned number = 0; number < blockDim.x; number++) {
      Fiber& fiber = fibers[threadIdx.x = in_order(number, blockDim.x, backwards)];
      if (fiber.finished) continue;
      turn++;
      if (fiber.started) swap(scheduler, fiber.place);
      else start(fiber);
      if (fault.what) return;
      running -= fiber.finished;
    }
  }
}

void run_grid(bool backwards) {
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
    for (unsigned number = 0; number < gridDim.x; number++) {
      blockIdx.x = in_order(number, gridDim.x, backwards);
      run_block(backwards);
      if (fault.what) return;
    }
  }
}

// CuPy compiles with -ftz=true. That is for float32 alone, while a CPU flushes doubles too.
struct FlushToZero {
#ifdef __x86_64__
  const unsigned before = __builtin_ia32_stmxcsr();
  FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#else
  const unsigned before = __builtin_aarch64_get_fpcr();
  FlushToZero() { __builtin_aarch64_set_fpcr(before | 1 << 24); }
  ~FlushToZero() { __builtin_aarch64_set_fpcr(before); }
#endif
};

}  // namespace launch

namespace accesses __attribute__((visibility("hidden"))) { void forget(); }

extern "C" {

Fault emulated_launch(const Kernel* kernel, unsigned x, unsigned y, unsigned threads, const long long* arguments,
                      bool backwards) {
  launch::kernel = kernel, launch::arguments = arguments, launch::fault = {}, launch::turn = 0;
  gridDim = {x, y, 1}, blockDim = {threads, 1, 1};
  const launch::FlushToZero flushing;
  launch::run_grid(backwards);
  accesses::forget();
  return launch::fault;
}

// A thread that has returned counts as arrived, as on a GPU.
int emulated_barrier(int line, int vote) {
  using namespace launch;
  if (barrier_line && barrier_line != line) fail("a divergent barrier", __builtin_return_address(0));
  barrier_line = line, voting |= vote;
  swap(fibers[threadIdx.x].place, scheduler);
  return voted;
}
}
