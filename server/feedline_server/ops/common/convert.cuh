// Conversion between element types, by the rules of convert.py. It needs no CUDA header.

struct Half { unsigned short bits; };

#ifdef __CUDACC__
__device__ inline float widen(Half x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
__device__ inline Half to_half(float x) { Half y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
__device__ inline Half to_half(double x) { Half y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(x)); return y; }
#else
inline float widen(Half x) { return __builtin_bit_cast(_Float16, x); }
inline Half to_half(float x) { return __builtin_bit_cast(Half, _Float16(x)); }
inline Half to_half(double x) { return __builtin_bit_cast(Half, _Float16(x)); }
#endif

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_real = same<T, float> || same<T, double>;
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr T highest = T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
template <class T> constexpr T lowest = is_signed<T> ? T(~highest<T>) : T(0);

__device__ inline float round_half_away(float x) { return roundf(x); }
__device__ inline double round_half_away(double x) { return round(x); }

template <class To, class From> __device__ inline To convert(From x) {
  if constexpr (same<To, From>) {
    return x;
  } else if constexpr (same<From, Half>) {
    return convert<To>(widen(x));
  } else if constexpr (same<To, Half>) {
    if constexpr (same<From, double>) return to_half(x);
    else return to_half(float(x));
  } else if constexpr (is_real<To> || same<From, bool>) {
    return To(x);
  } else if constexpr (same<To, bool>) {
    if constexpr (is_real<From>) return x >= From(0.5) || x <= From(-0.5);
    else return x != 0;
  } else if constexpr (is_real<From>) {
    const From whole = round_half_away(x);
    if (whole != whole) return 0;
    return whole >= From(highest<To>) ? highest<To> : whole <= From(lowest<To>) ? lowest<To> : To(whole);
  } else {
    if constexpr (is_signed<From>) {
      if (x < 0) return (long long)x < (long long)lowest<To> ? lowest<To> : To(x);
    }
    return (unsigned long long)x > (unsigned long long)highest<To> ? highest<To> : To(x);
  }
}
