// Shared by the C kernels, which compiler.py builds and kernels.py calls. All sums are float32.
//
// A row's bits must not depend on the other rows. So each sum has one order in all the paths that compute it, and
// the compiler fuses nothing by itself: every fused multiply-add is written out.
//
// A kernel takes one struct, whose fields are pointers, longs and doubles. So any call can be recorded as words.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS_OF(count, size) (((count) + (size) - 1) / (size))

typedef void task_function(const void *arguments, long task);
// Returns when every task from 0 to `count` has run. Neighbouring tasks tend to run on one thread, in order.
void run_tasks(task_function *run, const void *arguments, long count);
long thread_count(void);

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

#if LANES == 16 && defined(__AVX512F__)
#include <immintrin.h>
#define X86(name) _mm512_##name
typedef __m256i_u halves;
#elif LANES == 8 && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define X86(name) _mm256_##name
typedef __m128i_u halves;
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMAF)
#define FMA(a, b, c) __builtin_fmaf(a, b, c)
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

INLINE floats vector_fma(floats a, floats b, floats c) {
#ifdef X86
  return X86(fmadd_ps)(a, b, c);
#else
#pragma omp simd
  for (int i = 0; i < LANES; i++) c[i] = FMA(a[i], b[i], c[i]);
  return c;
#endif
}

INLINE floats broadcast(float x) { return x - (floats){0}; }

// Zeros stand for what lies past `count`.
INLINE floats load(const float *from, long count) {
  if (count >= LANES) return *(const floats *)from;
  floats part = {0};
  memcpy(&part, from, 4 * count);
  return part;
}

INLINE float sum_of_lanes(floats sums) {
  float total = 0;
  for (int i = 0; i < LANES; i++) total += sums[i];
  return total;
}

typedef union { float value; int32_t bits; } word;

// exp(x) for x <= 88, within two units of the last place. Unlike expf, it vectorises.
INLINE float fast_exp(float x) {
  x = x < -87.0f ? -87.0f : x;
  word rounded = {FMA(x, 1.44269504f, 12582912.0f)};  // 1.5 * 2^23
  const float n = rounded.value - 12582912.0f, r = FMA(n, 2.12194440e-4f, FMA(n, -0.693359375f, x));
  const float tail = FMA(FMA(FMA(FMA(1.0f / 5040, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24), r, 1.0f / 6);
  rounded.bits = ((uint32_t)rounded.bits + 127) << 23;
  return FMA(FMA(FMA(tail, r, 0.5f), r, 1.0f), r, 1.0f) * rounded.value;
}

INLINE float over_sigmoid(float x) { return 1 + fast_exp(x < -87.0f ? 87.0f : -x); }

// Near zero the quotient cancels, and a soft cap would multiply that error, so a series stands in there.
INLINE float fast_tanh(float x) {
  const float square = x * x, fade = fast_exp(-2 * fabsf(x));
  const float tail = FMA(FMA(62.0f / 2835, square, -17.0f / 315), square, 2.0f / 15);
  const float series = FMA(FMA(tail, square, -1.0f / 3), square, 1.0f);
  return square < 0.0625f ? x * series : copysignf((1 - fade) / (1 + fade), x);
}

INLINE float soft_cap(float x, float cap) { return cap * fast_tanh(x / cap); }

// Turns a float's bits into an integer that sorts as the float does, and back.
INLINE int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

INLINE float peak_of(const float *x, long count) {
  int32_t peak = INT32_MIN;  // as integers, since NaN keeps compilers from vectorising a maximum of floats
  for (long i = 0; i < count; i++) {
    const int32_t order = ordered((word){x[i]}.bits);
    peak = order > peak ? order : peak;
  }
  return (word){.bits = ordered(peak)}.value;
}
