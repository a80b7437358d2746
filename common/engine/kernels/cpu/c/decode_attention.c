// Attention with one query for each sequence, which is bound by reading the KV.
//
// A task reads a part of a context with all its heads, so it reads whole slots in order. Then parts are merged.
#include <stdlib.h>

#include "native.h"

enum { PART_KEYS = 64, SLOTS_AHEAD = 4, STRIP = 4 };

typedef struct {
  const float *queries, *kv;
  float *out;
  const int64_t *first_keys, *key_stops, *pages, *page_starts;
  const long *part_starts;
  long page_tokens, heads, group, dim, slot_stride;
  float scale, cap;
  // For each part and head: the weighted sum of values, then the largest score and the sum of the weights.
  float *partial;
} problem;

INLINE float *partial_of(const problem *p, long part, long head) {
  return p->partial + (part * p->heads + head) * (p->dim + 2);
}

// Compilers would add the lanes one by one.
INLINE float sum_of_lanes(floats sums) {
  typedef float four __attribute__((vector_size(16)));
  const union { floats whole; four parts[LANES / 4]; } lanes = {sums};
  four total = lanes.parts[0];
  for (int part = 1; part < LANES / 4; part++) total += lanes.parts[part];
  return total[0] + total[2] + (total[1] + total[3]);
}

INLINE void mix(const float *weights, const float *const *slots, long count, long offset, float *out, const int strip) {
  floats sums[STRIP] = {0};
  for (long key = 0; key < count; key++)
    for (int v = 0; v < strip; v++) sums[v] += weights[key] * *(const floats *)(slots[key] + offset + v * LANES);
  for (int v = 0; v < strip; v++) *(floats *)(out + v * LANES) = sums[v];
}

static void attend_part(const void *arguments, long part) {
  const problem p = *(const problem *)arguments;
  long s = 0;
  while (p.part_starts[s + 1] <= part) s++;
  const long first = p.first_keys[s] + (part - p.part_starts[s]) * PART_KEYS, end = p.key_stops[s];
  const long count = MIN(PART_KEYS, end - first), dim = p.dim, to_values = p.heads / p.group * dim;
  const float *slots[PART_KEYS + SLOTS_AHEAD], *queries = p.queries + s * p.heads * dim;
  for (long key = 0; key < count + SLOTS_AHEAD; key++) {
    const unsigned at = MIN(first + key, end - 1), size = p.page_tokens;
    slots[key] = p.kv + (p.pages[p.page_starts[s] + at / size] * size + at % size) * p.slot_stride;
  }
  float scores[p.heads][PART_KEYS];
  for (long key = 0; key < count; key++) {
    for (long i = 0; i < 2 * to_values; i += 16) __builtin_prefetch(slots[key + SLOTS_AHEAD] + i);
    for (long head = 0, at = 0; at < to_values; at += dim)
      for (const long stop = head + p.group; head < stop; head++) {
        floats sums = {0};
        for (long i = 0; i < dim; i += LANES)
          sums += *(const floats *)(queries + head * dim + i) * *(const floats *)(slots[key] + at + i);
        scores[head][key] = sum_of_lanes(sums) * p.scale;
      }
  }
  for (long head = 0; head < p.heads; head++) {
    float *weights = scores[head], *own = partial_of(&p, part, head), total = 0;
    for (long key = 0; p.cap && key < count; key++) weights[key] = p.cap * fast_tanh(weights[key] / p.cap);
    const float peak = peak_of(weights, count);
#pragma omp simd reduction(+ : total)
    for (long key = 0; key < count; key++) total += weights[key] = weight_of(weights[key] - peak);
    own[dim] = peak, own[dim + 1] = total;
    const long offset = to_values + head / p.group * dim;
    long i = 0;
    for (; i + STRIP * LANES <= dim; i += STRIP * LANES) mix(weights, slots, count, offset + i, own + i, STRIP);
    for (; i < dim; i += LANES) mix(weights, slots, count, offset + i, own + i, 1);
  }
}

static void merge_parts(const void *arguments, long s) {
  const problem p = *(const problem *)arguments;
  for (long head = 0; head < p.heads; head++) {
    float *out = memset(p.out + (s * p.heads + head) * p.dim, 0, 4 * p.dim), peak = -INFINITY, total = 0;
    for (long part = p.part_starts[s]; part < p.part_starts[s + 1]; part++)
      peak = fmaxf(peak, partial_of(&p, part, head)[p.dim]);
    for (long part = p.part_starts[s]; part < p.part_starts[s + 1]; part++) {
      const float *own = partial_of(&p, part, head), weight = weight_of(own[p.dim] - peak);
      for (long i = 0; i < p.dim; i++) out[i] += weight * own[i];
      total += weight * own[p.dim + 1];
    }
    for (long i = 0; i < p.dim; i++) out[i] /= total;
  }
}

// Takes what `attend` takes. Returns 0, having done nothing, if the heads' size does not suit it or memory is short.
int attend_one_each(const float *queries, const float *kv, float *out, const int64_t *first_keys,
                    const int64_t *key_stops, const int64_t *pages, const int64_t *page_starts, long sequences,
                    long page_tokens, long heads, long kv_heads, long dim, long slot_stride, float scale, float cap) {
  long part_starts[sequences + 1];
  part_starts[0] = 0;
  for (long s = 0; s < sequences; s++)
    part_starts[s + 1] = part_starts[s] + PARTS_OF(key_stops[s] - first_keys[s], PART_KEYS);
  float *partial = dim % LANES ? 0 : malloc(4 * part_starts[sequences] * heads * (dim + 2));
  if (!partial) return 0;
  const problem p = {queries, kv, out, first_keys, key_stops, pages, page_starts, part_starts, page_tokens, heads,
                     heads / kv_heads, dim, slot_stride, scale, cap, partial};
  run_tasks(attend_part, &p, part_starts[sequences]);
  run_tasks(merge_parts, &p, sequences);
  free(partial);
  return 1;
}
