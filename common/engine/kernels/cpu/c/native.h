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

INLINE float dot(const float *a, const float *b, long count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (long i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}
