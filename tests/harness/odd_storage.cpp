// Preloaded into a worker: a kernel without openat2, where a file's name chooses how its reads misbehave.
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>

extern "C" long syscall(long number, ...) noexcept {
  static auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  long a[6];
  va_list list;
  va_start(list, number);
  for (long& each : a) each = va_arg(list, long);
  va_end(list);
  if (number == SYS_openat2) return errno = ENOSYS, -1;
  return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

static bool misbehave(int file, size_t& count) {
  thread_local int calls = 0;
  char link[32], path[4096] = {};
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  readlink(link, path, sizeof path - 1);
  if (strstr(path, ".slow")) usleep(20000);
  if (strstr(path, ".interrupted") && ++calls % 3 == 0) return errno = EINTR, true;
  thread_local int failures = 0;
  if (strstr(path, ".stale") && ++failures % 4) return errno = failures % 2 ? ESTALE : EAGAIN, true;
  if (strstr(path, ".short") && count > 7) count = 7;
  return false;
}

extern "C" ssize_t read(int file, void* target, size_t count) {
  return misbehave(file, count) ? -1 : syscall(SYS_read, file, target, count);
}

extern "C" ssize_t pread(int file, void* target, size_t count, off_t start) {
  return misbehave(file, count) ? -1 : syscall(SYS_pread64, file, target, count, start);
}
