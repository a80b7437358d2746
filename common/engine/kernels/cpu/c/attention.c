// Paged attention that reads keys and values in place in the pool.
//
// A vector's lanes are columns, each one query head of one row. So keys and values need no packing,
// the softmax needs no shuffles, and a column's bits do not depend on what shares its vector.
#include "native.h"

enum { MOST_VECTORS = 3, MOST_COLUMNS = MOST_VECTORS * LANES, KEY_BLOCK = 64 };
enum { WIDEST_STRIP = 8, STRIP = LANES == 16 ? 8 : 4 };
typedef union __attribute__((aligned(4 * LANES))) {
  floats vectors[MOST_VECTORS];
  float at[MOST_COLUMNS];
} columns;

// One sequence and one KV head. Pointers start at that sequence's first row and at that head.
typedef struct {
  const float *queries, *keys;
  float *out;
  const int64_t *pages, *first_keys, *key_stops;
  long column_count, group, row_stride, dim, to_values, slot_stride, page_tokens;
  float scale, cap;
} problem;

INLINE void score_strip(const problem *p, const columns *queries, const float *const *keys, columns *scores,
                        const int vectors, const int strip) {
  floats sums[WIDEST_STRIP][MOST_VECTORS] = {0};
  for (long i = 0; i < p->dim; i++)
    for (int key = 0; key < strip; key++)
      for (int v = 0; v < vectors; v++) sums[key][v] += queries[i].vectors[v] * keys[key][i];
  for (int key = 0; key < strip; key++) {
    for (int v = 0; v < vectors; v++) scores[key].vectors[v] = sums[key][v];
    for (long i = 0; i < p->dim; i += 16) {
      __builtin_prefetch(keys[key + 2 * strip] + i);
      __builtin_prefetch(keys[key] + p->to_values + i, 0, 2);
    }
  }
}

INLINE void value_strip(const columns *weights, const float *const *keys, long count, long offset, const columns *fade,
                        columns *result, const int vectors, const int strip) {
  floats sums[WIDEST_STRIP][MOST_VECTORS] = {0};
  for (long key = 0; key < count; key++)
    for (int i = 0; i < strip; i++)
      for (int v = 0; v < vectors; v++) sums[i][v] += weights[key].vectors[v] * keys[key][offset + i];
  for (int i = 0; i < strip; i++)
    for (int v = 0; v < vectors; v++) result[i].vectors[v] = result[i].vectors[v] * fade->vectors[v] + sums[i][v];
}

// Turns a block's scores into weights, and gives the factor by which earlier sums fade.
INLINE void soften(columns *weights, long count, columns *peak, columns *total, columns *fade, const int width) {
  const columns before = *peak;
  for (columns *w = weights; w < weights + count; w++)
#pragma omp simd
    for (int c = 0; c < width; c++) peak->at[c] = w->at[c] > peak->at[c] ? w->at[c] : peak->at[c];
#pragma omp simd
  for (int c = 0; c < width; c++) total->at[c] *= fade->at[c] = weight_of(before.at[c] - peak->at[c]);
  for (columns *w = weights; w < weights + count; w++)
#pragma omp simd
    for (int c = 0; c < width; c++) total->at[c] += w->at[c] = weight_of(w->at[c] - peak->at[c]);
}

// vectors × strip sums stay in registers.
INLINE void attend_block(const problem *p, long first_column, const int vectors, const int strip) {
  const int width = vectors * LANES, used = MIN(width, p->column_count - first_column);
  columns query[p->dim], result[p->dim], weights[KEY_BLOCK], peak = {0}, total = {0}, fade;
  int first[MOST_COLUMNS], stop[MOST_COLUMNS];
  long address[MOST_COLUMNS];
  for (long i = 0; i < p->dim; i++)
    for (int v = 0; v < vectors; v++) query[i].vectors[v] = result[i].vectors[v] = (floats){0};
  for (int c = 0; c < width; c++) {
    const long column = first_column + MIN(c, used - 1), row = column / p->group;
    address[c] = row * p->row_stride + column % p->group * p->dim;
    first[c] = p->first_keys[row], stop[c] = p->key_stops[row], peak.at[c] = -1e30f;
    for (long i = 0; c < used && i < p->dim; i++) query[i].at[c] = p->queries[address[c] + i] * p->scale;
  }
  const int end = stop[width - 1], page_tokens = p->page_tokens;
  for (int start = first[0], count; start < end; start += count) {
    count = MIN(KEY_BLOCK - start % KEY_BLOCK, end - start);
    const float *keys[KEY_BLOCK + 2 * WIDEST_STRIP];
    for (int key = 0; key < KEY_BLOCK + 2 * strip; key++) {
      const unsigned at = MIN(start + key, end - 1);
      keys[key] = p->keys + (p->pages[at / page_tokens] * page_tokens + at % page_tokens) * p->slot_stride;
    }
    for (int key = 0; key < count; key += strip) score_strip(p, query, keys + key, weights + key, vectors, strip);
    for (int key = 0; p->cap && key < count; key++)
#pragma omp simd
      for (int c = 0; c < width; c++) weights[key].at[c] = p->cap * fast_tanh(weights[key].at[c] / p->cap);
    if (start < first[width - 1] || start + count > stop[0])
      for (int key = 0, at = start; key < count; key++, at++)
        for (int c = 0; c < width; c++)
          weights[key].at[c] = (at < first[c]) | (at >= stop[c]) ? -INFINITY : weights[key].at[c];
    soften(weights, count, &peak, &total, &fade, width);
    long i = 0;
    for (; i + strip <= p->dim; i += strip)
      value_strip(weights, keys, count, p->to_values + i, &fade, result + i, vectors, strip);
    for (; i < p->dim; i++) value_strip(weights, keys, count, p->to_values + i, &fade, result + i, vectors, 1);
  }
  for (long i = 0; i < p->dim; i++)
    for (int v = 0; v < vectors; v++) result[i].vectors[v] /= total.vectors[v];
  for (int c = 0; c < used; c++)
    for (long i = 0; i < p->dim; i++) p->out[address[c] + i] = result[i].at[c];
}

typedef struct {
  problem whole;  // as if all rows were one sequence
  const int64_t *row_starts, *page_starts;
  const long *block_starts;
  long kv_heads;
} batch;

// A task is a block of columns of one sequence and one KV head. Those of a head follow each other.
static void attend_task(const void *arguments, long task) {
  const batch *b = arguments;
  long s = 0;
  while (b->block_starts[s + 1] * b->kv_heads <= task) s++;
  task -= b->block_starts[s] * b->kv_heads;
  const long blocks = b->block_starts[s + 1] - b->block_starts[s], head = task / blocks, row = b->row_starts[s];
  const long first_column = (blocks - 1 - task % blocks) * MOST_COLUMNS;  // the longest first
  problem p = b->whole;
  const long at = row * p.row_stride + head * p.group * p.dim;
  p.queries += at, p.out += at, p.keys += head * p.dim, p.pages += b->page_starts[s];
  p.first_keys += row, p.key_stops += row, p.column_count = (b->row_starts[s + 1] - row) * p.group;
  if (p.column_count - first_column <= LANES) attend_block(&p, first_column, 1, WIDEST_STRIP);
  else if (p.column_count - first_column <= 2 * LANES) attend_block(&p, first_column, 2, STRIP);
  else attend_block(&p, first_column, MOST_VECTORS, STRIP);
}

// The arguments are a Visibility's. Sequence s has the pages from pages[page_starts[s]] on.
void attend(const float *queries, const float *kv, float *out, const int64_t *row_starts, const int64_t *first_keys,
            const int64_t *key_stops, const int64_t *pages, const int64_t *page_starts, long sequences,
            long page_tokens, long heads, long kv_heads, long dim, long slot_stride, float scale, float cap) {
  if (row_starts[sequences] == sequences && attend_one_each(queries, kv, out, first_keys, key_stops, pages, page_starts,
                                                            sequences, page_tokens, heads, kv_heads, dim, slot_stride,
                                                            scale, cap))
    return;
  const long group = heads / kv_heads;
  long block_starts[sequences + 1];
  block_starts[0] = 0;
  for (long s = 0; s < sequences; s++)
    block_starts[s + 1] = block_starts[s] + PARTS_OF((row_starts[s + 1] - row_starts[s]) * group, MOST_COLUMNS);
  const problem whole = {queries, kv, out, pages, first_keys, key_stops, 0, group, heads * dim, dim, kv_heads * dim,
                         slot_stride, page_tokens, scale, cap};
  const batch all = {whole, row_starts, page_starts, block_starts, kv_heads};
  run_tasks(attend_task, &all, block_starts[sequences] * kv_heads);
}
