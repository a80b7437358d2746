// Attention with one query for each sequence, which is bound by reading the KV.
//
// A task is one block of keys with all its heads, so it reads whole slots in order. Then the blocks are merged.
#include <stdlib.h>

#include "attention.h"

// This many chains of sums run side by side.
enum { HEADS_AT_ONCE = 4, STRIP = LANES == 16 ? 4 : 8 };

typedef struct {
  attention whole;
  const long *block_starts;
  // For each block and head: the weighted sum of values, then the peak and the sum of the weights.
  float *partial;
} problem;

INLINE float *partial_of(const problem *p, long block, long head) {
  return p->partial + (block * p->whole.heads + head) * (p->whole.dim + 2);
}

// Walks through slots in the order of memory, so that prefetches can be spread evenly among the arithmetic.
typedef struct { const float *const *slot, *const *stop; long at, width; } cursor;

INLINE void prefetch(cursor *c, long lines) {
  for (; lines && c->slot < c->stop; lines--) {
    __builtin_prefetch(*c->slot + c->at);
    if ((c->at += 16) >= c->width) c->at = 0, c->slot++;
  }
}

// Scores LANES keys for every head. A key is a lane, so that its sum needs no lanes added across.
INLINE void score_keys(const attention *a, const float *queries, const float *const *slots, float *scores) {
  const long width = a->kv_heads * a->dim, group = a->heads / a->kv_heads;
  const long turns = (width + PARTS_OF(a->heads, HEADS_AT_ONCE) * a->dim) / LANES;
  cursor next = {slots + LANES, slots + 2 * LANES, 0, a->to_values + width};
  const long lines = PARTS_OF(LANES * PARTS_OF(next.width, 16), turns);
  floats components[width] __attribute__((aligned(64)));
  for (long from = 0; from < width; from += LANES) {
    floats square[LANES];
#pragma GCC unroll 16
    for (int key = 0; key < LANES; key++) square[key] = *(const floats *)(slots[key] + from);
    prefetch(&next, lines);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) components[from + i] = square[i];
  }
  for (long first = 0; first < a->heads; first += HEADS_AT_ONCE) {
    floats sums[HEADS_AT_ONCE] = {0};
    const floats *keys[HEADS_AT_ONCE];
    const float *query[HEADS_AT_ONCE];
    for (int h = 0; h < HEADS_AT_ONCE; h++) {
      const unsigned head = MIN(first + h, a->heads - 1);
      keys[h] = components + head / (unsigned)group * a->dim, query[h] = queries + head * a->dim;
    }
    for (long from = 0; from < a->dim; from += LANES) {
      prefetch(&next, lines);
      for (long i = from; i < from + LANES; i++)
        for (int h = 0; h < HEADS_AT_ONCE; h++) sums[h] = vector_fma(broadcast(query[h][i]), keys[h][i], sums[h]);
    }
    for (int h = 0; h < MIN(HEADS_AT_ONCE, a->heads - first); h++) *(floats *)(scores + (first + h) * KEY_BLOCK) = sums[h];
  }
}

// Returns the sum of the weights, which costs nothing here.
INLINE float mix(const float *weights, const float *const *slots, long count, long offset, float *out,
                 const int strip) {
  floats sums[STRIP] = {0};
  float total = 0;
  for (long key = 0; key < count; key++) {
    total += weights[key];
    for (int v = 0; v < strip; v++)
      sums[v] = vector_fma(broadcast(weights[key]), *(const floats *)(slots[key] + offset + v * LANES), sums[v]);
  }
  for (int v = 0; v < strip; v++) *(floats *)(out + v * LANES) = sums[v];
  return total;
}

static void attend_block(const void *arguments, long block) {
  const problem *p = arguments;
  const attention a = p->whole;
  long row = 0;
  while (p->block_starts[row + 1] <= block) row++;
  const long start = (a.first_keys[row] / KEY_BLOCK + block - p->block_starts[row]) * KEY_BLOCK;
  const long first = MAX(start, a.first_keys[row]), count = MIN(start + KEY_BLOCK, a.key_stops[row]) - first;
  const float *slots[KEY_BLOCK + LANES], scale = a.scale * M_LOG2E, cap = a.cap * M_LOG2E;
  for (long key = 0; key < KEY_BLOCK + LANES; key++) {  // the last key stands for those past it
    const unsigned at = MIN(first + key, a.key_stops[row] - 1), size = a.page_tokens;
    slots[key] = a.kv + (a.pages[a.table_starts[row] + at / size] * size + at % size) * a.slot_stride;
  }
  float queries[a.heads * a.dim], scores[a.heads][KEY_BLOCK];
  for (long i = 0; i < a.heads * a.dim; i++) queries[i] = a.queries[row * a.heads * a.dim + i] * scale;
  for (long key = 0; key < count; key += LANES) score_keys(&a, queries, slots + key, scores[0] + key);
  for (long head = 0; head < a.heads; head++) {
    float *weights = scores[head], *own = partial_of(p, block, head), total = 0;
    for (long key = 0; cap && key < count; key++) weights[key] = soft_cap(weights[key], cap);
    const float peak = peak_of(weights, count);
    for (long key = 0; key < count; key++) weights[key] = power_of_two(weights[key] - peak);
    const long offset = a.to_values + head / (a.heads / a.kv_heads) * a.dim;
    long i = 0;
    for (; i + STRIP * LANES <= a.dim; i += STRIP * LANES)
      total = mix(weights, slots, count, offset + i, own + i, STRIP);
    for (; i < a.dim; i += LANES) total = mix(weights, slots, count, offset + i, own + i, 1);
    own[a.dim] = peak, own[a.dim + 1] = total;
  }
}

static void merge_blocks(const void *arguments, long row) {
  const problem *p = arguments;
  const long heads = p->whole.heads, dim = p->whole.dim;
  for (long head = 0; head < heads; head++) {
    float *out = memset(p->whole.out + (row * heads + head) * dim, 0, 4 * dim), peak, total, fade, gain;
    begin_softmax(&peak, &total, p->whole.sinks, head);
    for (long block = p->block_starts[row]; block < p->block_starts[row + 1]; block++) {
      const float *own = partial_of(p, block, head);
      merge_block(&peak, &total, own[dim], own[dim + 1], &fade, &gain);
      for (long i = 0; i < dim; i++) out[i] = FMA(out[i], fade, own[i] * gain);
    }
    for (long i = 0; i < dim; i++) out[i] /= total;
  }
}

int attend_one_query(const attention *a) {
  long block_starts[a->rows + 1];
  block_starts[0] = 0;
  for (long row = 0; row < a->rows; row++)
    block_starts[row + 1] = block_starts[row] + PARTS_OF(a->key_stops[row], KEY_BLOCK) - a->first_keys[row] / KEY_BLOCK;
  float *partial = a->dim % LANES ? 0 : malloc(4 * block_starts[a->rows] * a->heads * (a->dim + 2));
  if (!partial) return 0;
  const problem p = {*a, block_starts, partial};
  run_tasks(attend_block, &p, block_starts[a->rows]);
  run_tasks(merge_blocks, &p, a->rows);
  free(partial);
  return 1;
}
