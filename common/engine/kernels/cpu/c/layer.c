// The steps between a layer's matrix products, each in one pass.
#include "native.h"

// Below this many elements, waking a second thread costs more than it saves.
enum { PARALLEL_ELEMENTS = 1 << 15 };

INLINE void rms_norm(const float *x, const float *weight, float *out, long size, float eps) {
  float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
  for (long i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

void add_norm(float *residual, const float *delta, const float *weight, float *out, long rows, long size, float eps) {
#pragma omp parallel for if (rows * size > PARALLEL_ELEMENTS)
  for (long at = 0; at < rows * size; at += size) {
    if (delta)
      for (long i = at; i < at + size; i++) residual[i] += delta[i];
    rms_norm(residual + at, weight, out + at, size, eps);
  }
}

void gate(const float *gate_up, float *out, long rows, long size) {
#pragma omp parallel for if (rows * size > PARALLEL_ELEMENTS)
  for (long row = 0; row < rows; row++) {
    const float *g = gate_up + 2 * row * size;
#pragma omp simd
    for (long i = 0; i < size; i++)
      out[row * size + i] = g[i] / (1 + fast_exp(g[i] < -87.0f ? 87.0f : -g[i])) * g[size + i];
  }
}

void rotate_and_store(float *qkv, const float *rotation, const float *norm_weight, float *kv, const int64_t *slots,
                      float *queries, long rows, long heads, long kv_heads, long dim, long slot_stride, float eps) {
#pragma omp parallel for if (rows * heads * dim > PARALLEL_ELEMENTS)
  for (long row = 0; row < rows; row++) {
    float *from = qkv + row * (heads + 2 * kv_heads) * dim, *stored = kv + slots[row] * slot_stride;
    const float *turn = rotation + row * dim;
    for (long head = 0; head < heads + kv_heads; head++, from += dim) {
      float *restrict to = head < heads ? queries + (row * heads + head) * dim : stored + (head - heads) * dim;
      if (norm_weight) rms_norm(from, norm_weight + head * dim, from, dim, eps);
      for (long i = 0; i < dim; i += 2) {
        to[i] = from[i] * turn[i] - from[i + 1] * turn[i + 1];
        to[i + 1] = from[i] * turn[i + 1] + from[i + 1] * turn[i];
      }
    }
    memcpy(stored + kv_heads * dim, from, 4 * kv_heads * dim);
  }
}
