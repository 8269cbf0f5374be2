// For kernels that work out each element of a sample by itself. groups.py lays out their launches.
// A thread takes WIDTH neighbours at a time, placed so that one aligned store writes them all.
#include "memory.cuh"

// The first and the last group of a sample may reach beyond it.
struct Group {
  Count first, count;

  __device__ bool holds(int i) const { return first + i >= 0 && first + i < count; }
  __device__ bool is_whole() const { return first >= 0 && first + WIDTH <= count; }

  // From a sample of the same shape.
  template <class T> __device__ Pack<T, WIDTH> load(const T* sample) const {
    if (is_whole() && is_aligned<WIDTH>(sample + first)) return load_aligned<WIDTH>(sample + first);
    Pack<T, WIDTH> pack;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) pack[i] = holds(i) ? sample[first + i] : T();
    return pack;
  }

  // Calls visit(i, coordinates) for the elements inside the sample. Only the first costs divisions.
  template <int RANK, class Visit> __device__ void walk(const long long (&extents)[RANK], Visit visit) const {
    Count coordinates[RANK], rest = first < 0 ? 0 : first;
#pragma unroll
    for (int axis = RANK - 1; axis > 0; axis--) {
      coordinates[axis] = rest % Count(extents[axis]);
      rest /= Count(extents[axis]);
    }
    coordinates[0] = rest;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      if (!holds(i)) continue;
      visit(i, coordinates);
      bool carry = true;
#pragma unroll
      for (int axis = RANK - 1; axis >= 0; axis--) {
        coordinates[axis] += carry;
        carry = coordinates[axis] == Count(extents[axis]);
        if (carry) coordinates[axis] = 0;
      }
    }
  }
};

// Fills this block's share of a sample with the packs that `compute` returns for its groups.
template <class T, class Compute> __device__ inline void fill_by_groups(T* target, Count count, Compute compute) {
  constexpr Count JOB = THREADS * WIDTH * GROUPS_A_THREAD;
  const Count lead = reinterpret_cast<unsigned long long>(target) / sizeof(T) % WIDTH;
  for (long long job = blockIdx.y * (long long)JOB; job < count + lead; job += gridDim.y * (long long)JOB) {
#pragma unroll 1
    for (int turn = 0; turn < GROUPS_A_THREAD; turn++) {
      const Group group{Count(job) + Count((turn * THREADS + threadIdx.x) * WIDTH) - lead, count};
      if (group.first >= count || count == 0) return;
      const Pack<T, WIDTH> pack = compute(group);
      if (group.is_whole()) {
        store_aligned<WIDTH>(target + group.first, pack);
        continue;
      }
#pragma unroll
      for (int i = 0; i < WIDTH; i++)
        if (group.holds(i)) target[group.first + i] = pack[i];
    }
  }
}
