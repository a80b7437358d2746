// Shared by the C kernels, which compiler.py builds and native.py calls. All arithmetic is float32.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PARTS_OF(count, size) (((count) + (size) - 1) / (size))

typedef void task_function(const void *arguments, long task);
// Returns when every task from 0 to `count` has run. Neighbouring tasks tend to run on one thread, in order.
void run_tasks(task_function *run, const void *arguments, long count);
long thread_count(void);

void linear_vectors(const float *x, const uint32_t *weights, float *out, long rows, long inputs, long outputs);
void gate(const float *gate_up, float *out, long rows, long size);
void add_norm(float *residual, const float *delta, const float *weight, float *out, long rows, long size, float eps);
int attend_one_each(const float *queries, const float *kv, float *out, const int64_t *first_keys,
                    const int64_t *key_stops, const int64_t *pages, const int64_t *page_starts, long sequences,
                    long page_tokens, long heads, long kv_heads, long dim, long slot_stride, float scale, float cap);

#ifdef __AVX512F__
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

// Packed weights are [outputs / PANEL][inputs / 2][PANEL] words, each the bfloat16 weights of two neighbouring
// inputs. Outputs are padded to four panels, and inputs are a multiple of DEPTH.
enum { PANEL = 16, DEPTH = 32 };

// exp(x) for x <= 88, within two units of the last place. Unlike expf, it vectorises.
INLINE float fast_exp(float x) {
  x = x < -87.0f ? -87.0f : x;
  union { float value; uint32_t bits; } rounded = {x * 1.44269504f + 12582912.0f};  // 1.5 * 2^23
  float n = rounded.value - 12582912.0f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1.0f / 5040;
  series = (((series * r + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
  rounded.bits = (rounded.bits + 127) << 23;
  return (((series * r + 0.5f) * r + 1.0f) * r + 1.0f) * rounded.value;
}

// Zero where the true value is so small that products with it would be subnormal, and slow.
INLINE float weight_of(float x) { return x < -60.0f ? 0.0f : fast_exp(x); }

// Near zero the quotient cancels, and a soft cap would multiply that error, so a series stands in there.
INLINE float fast_tanh(float x) {
  const float square = x * x, fade = fast_exp(-2 * fabsf(x));
  const float tail = 2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835));
  const float series = 1 + square * (-1.0f / 3 + square * tail);
  return square < 0.0625f ? x * series : copysignf((1 - fade) / (1 + fade), x);
}

typedef union { float value; int32_t bits; } word;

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

INLINE float dot(const float *a, const float *b, long count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (long i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}
