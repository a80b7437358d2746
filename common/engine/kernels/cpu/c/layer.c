// The steps between a layer's matrix products, each in one pass.
#include "native.h"

// With fewer rows, handing them to another core costs more than it saves.
enum { TASK_ROWS = 16 };
#define EACH_ROW(row, task, rows) for (long row = task * TASK_ROWS; row < MIN(rows, (task + 1) * TASK_ROWS); row++)

INLINE void rms_norm(const float *x, const float *weight, float *out, long size, float eps) {
  float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
  for (long i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

typedef struct { float *residual; const float *delta, *weight; float *out; long rows, size; float eps; } norming;

static void add_norm_task(const void *arguments, long task) {
  const norming p = *(const norming *)arguments;
  EACH_ROW(row, task, p.rows) {
    const long at = row * p.size;
    if (p.delta)
      for (long i = at; i < at + p.size; i++) p.residual[i] += p.delta[i];
    rms_norm(p.residual + at, p.weight, p.out + at, p.size, p.eps);
  }
}

void add_norm(float *residual, const float *delta, const float *weight, float *out, long rows, long size, float eps) {
  run_tasks(add_norm_task, &(norming){residual, delta, weight, out, rows, size, eps}, PARTS_OF(rows, TASK_ROWS));
}

typedef struct { const float *gate_up; float *out; long rows, size; } gating;

static void gate_task(const void *arguments, long task) {
  const gating p = *(const gating *)arguments;
  EACH_ROW(row, task, p.rows) {
    const float *g = p.gate_up + 2 * row * p.size;
#pragma omp simd
    for (long i = 0; i < p.size; i++)
      p.out[row * p.size + i] = g[i] / (1 + fast_exp(g[i] < -87.0f ? 87.0f : -g[i])) * g[p.size + i];
  }
}

void gate(const float *gate_up, float *out, long rows, long size) {
  run_tasks(gate_task, &(gating){gate_up, out, rows, size}, PARTS_OF(rows, TASK_ROWS));
}

typedef struct {
  float *qkv, *kv, *queries;
  const float *rotation, *norm_weight;
  const int64_t *slots;
  long rows, heads, kv_heads, dim, slot_stride;
  float eps;
} rotating;

static void rotate_task(const void *arguments, long task) {
  const rotating p = *(const rotating *)arguments;
  const long heads = p.heads, dim = p.dim;
  EACH_ROW(row, task, p.rows) {
    float *from = p.qkv + row * (heads + 2 * p.kv_heads) * dim, *stored = p.kv + p.slots[row] * p.slot_stride;
    const float *turn = p.rotation + row * dim;
    for (long head = 0; head < heads + p.kv_heads; head++, from += dim) {
      float *restrict to = head < heads ? p.queries + (row * heads + head) * dim : stored + (head - heads) * dim;
      if (p.norm_weight) rms_norm(from, p.norm_weight + head * dim, from, dim, p.eps);
      for (long i = 0; i < dim; i += 2) {
        to[i] = from[i] * turn[i] - from[i + 1] * turn[i + 1];
        to[i + 1] = from[i] * turn[i + 1] + from[i + 1] * turn[i];
      }
    }
    memcpy(stored + p.kv_heads * dim, from, 4 * p.kv_heads * dim);
  }
}

void rotate_and_store(float *qkv, const float *rotation, const float *norm_weight, float *kv, const int64_t *slots,
                      float *queries, long rows, long heads, long kv_heads, long dim, long slot_stride, float eps) {
  const rotating p = {qkv, kv, queries, rotation, norm_weight, slots, rows, heads, kv_heads, dim, slot_stride, eps};
  run_tasks(rotate_task, &p, PARTS_OF(rows, TASK_ROWS));
}
