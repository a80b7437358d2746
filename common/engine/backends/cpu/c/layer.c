// The steps between a layer's matrix products, each in one pass.
#include "native.h"

// With fewer rows, handing them to another core costs more than it saves.
enum { TASK_ROWS = 16 };

// Defines the kernel `name`, which calls name_row for each of its rows.
#define BY_ROW(name, type) \
  static void name##_task(const void *arguments, long task) { \
    const type p = *(const type *)arguments; \
    for (long row = task * TASK_ROWS; row < MIN(p.rows, (task + 1) * TASK_ROWS); row++) name##_row(p, row); \
  } \
  void name(const type *p) { run_tasks(name##_task, p, PARTS_OF(p->rows, TASK_ROWS)); }

typedef struct { float *x; const float *other; long rows, size; } in_place;

INLINE void add_row(const in_place p, long row) {
#pragma omp simd
  for (long i = row * p.size; i < (row + 1) * p.size; i++) p.x[i] += p.other[i];
}
BY_ROW(add, in_place)

INLINE void multiply_row(const in_place p, long row) {
#pragma omp simd
  for (long i = row * p.size; i < (row + 1) * p.size; i++) p.x[i] *= p.other[i];
}
BY_ROW(multiply, in_place)

INLINE float dot(const float *a, const float *b, long size) {
  floats sums = {0};
  for (long i = 0; i < size; i += LANES) sums = vector_fma(load(a + i, size - i), load(b + i, size - i), sums);
  return sum_of_lanes(sums);
}

// The weight may be null, and `out` may be x.
INLINE void normalise(const float *x, const float *weight, float *out, long size, float eps) {
  const float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
  for (long i = 0; i < size; i++) out[i] = weight ? x[i] * scale * weight[i] : x[i] * scale;
}

// With a bias it is a layer norm, and without one an RMS norm.
typedef struct { const float *x, *weight, *bias; float *out; long rows, size; double eps; } normalisation;

INLINE void norm_row(const normalisation p, long row) {
  const float *x = p.x + row * p.size;
  float *out = p.out + row * p.size;
  if (p.bias) {
    floats sums = {0};
    for (long i = 0; i < p.size; i += LANES) sums += load(x + i, p.size - i);
    const float mean = sum_of_lanes(sums) / p.size;
    for (long i = 0; i < p.size; i++) out[i] = x[i] - mean;
  }
  normalise(p.bias ? out : x, p.weight, out, p.size, p.eps);
  for (long i = 0; p.bias && i < p.size; i++) out[i] += p.bias[i];
}
BY_ROW(norm, normalisation)

enum { SILU, GELU_TANH, GELU, SIGMOID };
// If gated, a row of x is twice as long, and its second half multiplies the result.
typedef struct { const float *x; float *out; long rows, size, function, gated; } activation;

#define EACH(formula) \
  _Pragma("omp simd") for (long i = 0; i < p.size; i++) { const float v = x[i]; out[i] = formula; } \
  break

INLINE void activate_row(const activation p, long row) {
  const float *x = p.x + row * p.size * (p.gated ? 2 : 1);
  float *out = p.out + row * p.size;
  switch (p.function) {
    case SILU: EACH(v / over_sigmoid(v));
    // The tanh form is also x times a sigmoid: that of 2 sqrt(2 / pi) (x + 0.044715 x^3).
    case GELU_TANH: EACH(v / over_sigmoid(1.5957691216f * v * FMA(0.044715f * v, v, 1.0f)));
    case GELU: EACH(0.5f * v * (1 + erff(v * (float)M_SQRT1_2)));
    default: EACH(1 / over_sigmoid(v));
  }
  if (p.gated)
#pragma omp simd
    for (long i = 0; i < p.size; i++) out[i] *= x[p.size + i];
}
BY_ROW(activate, activation)

// out is [rows][2][size]: the cosines, then the sines.
typedef struct {
  const int64_t *positions;
  const float *frequencies;
  float *out;
  long rows, size;
  double magnitude;
} angles;

INLINE void cos_sin_row(const angles p, long row) {
  for (long i = 0; i < p.size; i++) {
    const float angle = p.positions[row] * p.frequencies[i];
    p.out[2 * row * p.size + i] = cosf(angle) * (float)p.magnitude;
    p.out[(2 * row + 1) * p.size + i] = sinf(angle) * (float)p.magnitude;
  }
}
BY_ROW(cos_sin, angles)

// The rotation and the two norms' weights may be null. It turns a head's first 2 × `pairs` components.
typedef struct {
  float *qkv;
  const float *rotation, *query_weight, *key_weight;
  float *kv;
  const int64_t *slots;
  float *queries;
  long rows, heads, kv_heads, dim, pairs, slot_stride, norms_values;
  double eps;
} projections;

INLINE void rotate_and_store_row(const projections p, long row) {
  const long half = p.pairs, all_heads = p.heads + 2 * p.kv_heads;
  float *from = p.qkv + row * all_heads * p.dim, *stored = p.kv + p.slots[row] * p.slot_stride;
  for (long head = 0; head < all_heads; head++, from += p.dim) {
    const int is_query = head < p.heads, is_value = head >= p.heads + p.kv_heads;
    float *restrict to = is_query ? p.queries + (row * p.heads + head) * p.dim : stored + (head - p.heads) * p.dim;
    const float *weight = is_query ? p.query_weight : is_value ? 0 : p.key_weight;
    if (weight || (is_value && p.norms_values)) normalise(from, weight, from, p.dim, p.eps);
    if (is_value || !p.rotation) {
      memcpy(to, from, 4 * p.dim);
      continue;
    }
    const float *cosines = p.rotation + row * 2 * half, *sines = cosines + half;
    for (long i = 2 * half; i < p.dim; i++) to[i] = from[i];
#pragma omp simd
    for (long i = 0; i < half; i++) {
      to[i] = from[i] * cosines[i] - from[half + i] * sines[i];
      to[half + i] = from[half + i] * cosines[i] + from[i] * sines[i];
    }
  }
}
BY_ROW(rotate_and_store, projections)

// The indexer's scores. Products are [rows][queries][heads], with a row for each key; out is [queries][out_stride].
typedef struct {
  float *products;
  const float *head_weights;
  float *out;
  long rows, queries, heads, out_stride;
} indexing;

INLINE void weigh_heads_row(const indexing p, long key) {
  for (long query = 0; query < p.queries; query++) {
    float *products = p.products + (key * p.queries + query) * p.heads;
    for (long i = 0; i < p.heads; i++) products[i] = products[i] < 0 ? 0 : products[i];
    p.out[query * p.out_stride + key] = dot(products, p.head_weights + query * p.heads, p.heads);
  }
}
BY_ROW(weigh_heads, indexing)
