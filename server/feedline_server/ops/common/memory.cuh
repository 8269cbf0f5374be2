// Wide loads and stores. A kernel gets near the memory's rate only if each thread moves 8 or 16 bytes at once.

template <class T> __device__ inline T* at(long long address) { return reinterpret_cast<T*>(address); }

template <class T, int N> struct Pack {
  T items[N];
  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

// The most bytes of a pack that one instruction moves, and so the alignment that it needs.
template <class T, int N> constexpr int MOVE = sizeof(T) * N < 16 ? sizeof(T) * N : 16;

template <int BYTES> struct alignas(BYTES) Move { unsigned words[BYTES / 4]; };
template <> struct Move<2> { unsigned short word; };
template <> struct Move<1> { unsigned char word; };

template <int N, class T> __device__ inline bool is_aligned(const T* pointer) {
  return reinterpret_cast<unsigned long long>(pointer) % MOVE<T, N> == 0;
}

template <int N, class T> __device__ inline Pack<T, N> load_aligned(const T* source) {
  Move<MOVE<T, N>> moves[sizeof(T) * N / MOVE<T, N>];
#pragma unroll
  for (int i = 0; i < int(sizeof(moves) / sizeof(moves[0])); i++)
    moves[i] = reinterpret_cast<const Move<MOVE<T, N>>*>(source)[i];
  Pack<T, N> pack;
  memcpy(&pack, moves, sizeof(pack));
  return pack;
}

template <int N, class T> __device__ inline void store_aligned(T* target, const Pack<T, N>& pack) {
  Move<MOVE<T, N>> moves[sizeof(T) * N / MOVE<T, N>];
  memcpy(moves, &pack, sizeof(pack));
#pragma unroll
  for (int i = 0; i < int(sizeof(moves) / sizeof(moves[0])); i++)
    reinterpret_cast<Move<MOVE<T, N>>*>(target)[i] = moves[i];
}

// 16 bytes from any address, as the samples of a ragged batch start anywhere. It reads the aligned 16 or 32 bytes
// around them, which lie in the same allocation. It has no branch, so that a thread's loads overlap.
__device__ inline Move<16> load_anywhere(const void* source) {
  const unsigned skew = reinterpret_cast<unsigned long long>(source) % 16;
  const Move<16>* around = reinterpret_cast<const Move<16>*>(static_cast<const char*>(source) - skew);
  const Move<16> low = around[0], high = around[skew != 0];
  unsigned words[8];
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = low.words[i], words[i + 4] = high.words[i];
#pragma unroll
  for (int i = 0; i < 6; i++) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; i++) words[i] = skew & 4 ? words[i + 1] : words[i];
  Move<16> result;
#pragma unroll
  for (int i = 0; i < 4; i++) result.words[i] = __funnelshift_r(words[i], words[i + 1], skew % 4 * 8);
  return result;
}

template <class T> __device__ inline Pack<T, 16 / sizeof(T)> unpacked(const Move<16>& move) {
  Pack<T, 16 / sizeof(T)> pack;
  memcpy(&pack, &move, 16);
  return pack;
}
