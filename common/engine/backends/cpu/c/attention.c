// Attention for several queries of a sequence.
//
// A vector's lanes are columns, each one query head of one row. So the softmax needs no shuffles.
#include "attention.h"

enum { MOST_VECTORS = 3, MOST_COLUMNS = MOST_VECTORS * LANES };
enum { STRIP = LANES == 16 ? 8 : 4, MOST_BANDS = 8, TASKS_PER_THREAD = 6 };
typedef union __attribute__((aligned(4 * LANES))) {
  floats vectors[MOST_VECTORS];
  float at[MOST_COLUMNS];
} columns;

// A vector's worth of each of a block's keys, or of its values. In the pool they would collide in the cache.
typedef floats tile[KEY_BLOCK] __attribute__((aligned(64)));

// One sequence and one KV head. Pointers start at that sequence's first row and at that head.
typedef struct {
  const float *queries, *keys, *sinks;
  float *out;
  const int64_t *pages, *first_keys, *key_stops;
  long column_count, group, row_stride, dim, to_values, slot_stride, page_tokens;
  float scale, cap;
} problem;

// The columns that are computed together, with their softmax so far.
typedef struct {
  columns peak, total, *query, *result;
  int first[MOST_COLUMNS], stop[MOST_COLUMNS], used;
  long address[MOST_COLUMNS];
} band;

// The keys from `start` on, and the slots of the next block, which is fetched while this one is in use.
typedef struct {
  tile *keys, *values;
  const float *next[KEY_BLOCK];
  int start;
} block;

// In this and the next, vectors × STRIP sums stay in registers. Prefetches come singly, as a burst would be dropped.
INLINE void score_strip(const block *b, int first, long depth, const columns *query, columns *scores,
                        const int vectors) {
  floats sums[STRIP][MOST_VECTORS] = {0};
  for (long part = 0; part < depth; part++) {
    const float *keys = (const float *)(b->keys[part] + first);
#pragma GCC unroll 1
    for (unsigned i = 0; i < LANES; i++, query++) {
      __builtin_prefetch(b->next[first + i / (LANES / STRIP)] + part * LANES);
      for (int key = 0; key < STRIP; key++)
        for (int v = 0; v < vectors; v++)
          sums[key][v] = vector_fma(query->vectors[v], broadcast(keys[key * LANES + i]), sums[key][v]);
    }
  }
#pragma GCC unroll 8
  for (int key = 0; key < STRIP; key++)
#pragma GCC unroll 3
    for (int v = 0; v < vectors; v++) scores[first + key].vectors[v] = sums[key][v];
}

INLINE void value_strip(const problem *p, const block *b, int first, int stop, long component, const columns *weights,
                        const columns *fade, const columns *gain, columns *result, const int vectors) {
  floats sums[STRIP][MOST_VECTORS] = {0};
  const float *values = (const float *)b->values[component / LANES] + component % LANES;
#pragma GCC unroll 4
  for (long key = first; key < stop; key++) {
    __builtin_prefetch(b->next[key] + p->to_values + component);
    for (int i = 0; i < STRIP; i++)
      for (int v = 0; v < vectors; v++)
        sums[i][v] = vector_fma(weights[key].vectors[v], broadcast(values[key * LANES + i]), sums[i][v]);
  }
#pragma GCC unroll 8
  for (int i = 0; i < STRIP; i++)
#pragma GCC unroll 3
    for (int v = 0; v < vectors; v++)
      result[i].vectors[v] = vector_fma(result[i].vectors[v], fade->vectors[v], sums[i][v] * gain->vectors[v]);
}

// Turns a block's scores into weights.
INLINE void softmax(band *q, columns *restrict weights, long count, columns *fade, columns *gain, const int width) {
  columns peak, total = {0};
  for (int c = 0; c < width; c++) peak.at[c] = NO_PEAK;
  for (columns *w = weights; w < weights + count; w++)
#pragma omp simd
    for (int c = 0; c < width; c++) peak.at[c] = w->at[c] > peak.at[c] ? w->at[c] : peak.at[c];
  for (columns *w = weights; w < weights + count; w++)
#pragma omp simd
    for (int c = 0; c < width; c++) total.at[c] += w->at[c] = power_of_two(w->at[c] - peak.at[c]);
#pragma omp simd
  for (int c = 0; c < width; c++)
    merge_block(q->peak.at + c, q->total.at + c, peak.at[c], total.at[c], fade->at + c, gain->at + c);
}

INLINE void attend_block(const problem *p, band *q, const block *b, const int vectors) {
  const int width = vectors * LANES, depth = PARTS_OF(p->dim, LANES);
  const int first = q->first[0] > b->start ? (q->first[0] - b->start) / STRIP * STRIP : 0;
  const int stop = MIN(KEY_BLOCK, q->stop[width - 1] - b->start);
  if (first >= stop) return;
  columns weights[KEY_BLOCK], fade, gain;
  for (int key = first; key < stop; key += STRIP) score_strip(b, key, depth, q->query, weights, vectors);
  for (int key = first; p->cap && key < stop; key++)
#pragma omp simd
    for (int c = 0; c < width; c++) weights[key].at[c] = soft_cap(weights[key].at[c], p->cap);
  if (b->start + first < q->first[width - 1] || b->start + stop > q->stop[0])
    for (int key = first, at = b->start + first; key < stop; key++, at++)
      for (int c = 0; c < width; c++)
        weights[key].at[c] = (at < q->first[c]) | (at >= q->stop[c]) ? -INFINITY : weights[key].at[c];
  softmax(q, weights + first, stop - first, &fade, &gain, width);
  for (long i = 0; i < p->dim; i += STRIP)
    value_strip(p, b, first, stop, i, weights, &fade, &gain, q->result + i, vectors);
}

// Positions outside `first` to `stop` stand for the nearest inside, since other slots may hold anything.
static void locate(const problem *p, block *b, int start, int first, int stop) {
  const int size = p->page_tokens, from = start < first ? first : MIN(start, stop - 1);
  for (int key = 0, page = from / size, slot = from % size; key < KEY_BLOCK; key++) {
    b->next[key] = p->keys + (p->pages[page] * size + slot) * p->slot_stride;
    if (start + key >= first && start + key + 1 < stop && ++slot == size) page++, slot = 0;
  }
}

static void pack(const block *b, long offset, long dim, tile *tiles) {
  for (long from = 0; from < dim; from += LANES)
    for (int key = 0; key < KEY_BLOCK; key++) tiles[from / LANES][key] = load(b->next[key] + offset + from, dim - from);
}

static void begin(const problem *p, band *q, long first_column) {
  q->used = MIN(MOST_COLUMNS, p->column_count - first_column);
  for (long c = 0, row = first_column / p->group, head = first_column % p->group; c < MOST_COLUMNS; c++) {
    q->address[c] = row * p->row_stride + head * p->dim;
    q->first[c] = p->first_keys[row], q->stop[c] = p->key_stops[row];
    begin_softmax(q->peak.at + c, q->total.at + c, p->sinks, head);
    if (c + 1 < q->used && ++head == p->group) row++, head = 0;
  }
  for (int v = 0; v * LANES < q->used; v++)
    for (long from = 0; from < p->dim; from += LANES) {
      floats square[LANES];
      for (int c = 0; c < LANES; c++)
        square[c] = load(p->queries + q->address[v * LANES + c] + from, p->dim - from);
      transpose(square);
      for (int i = 0; i < LANES; i++)
        q->query[from + i].vectors[v] = square[i] * p->scale, q->result[from + i].vectors[v] = (floats){0};
    }
}

static void finish(const problem *p, const band *q) {
  for (int v = 0; v * LANES < q->used; v++)
    for (long from = 0; from < p->dim; from += LANES) {
      floats square[LANES];
      for (int i = 0; i < LANES; i++) square[i] = q->result[from + i].vectors[v] / q->total.vectors[v];
      transpose(square);
      for (int c = 0; c < MIN(LANES, q->used - v * LANES); c++) {
        float *to = p->out + q->address[v * LANES + c] + from;
        if (from + LANES <= p->dim) *(floats *)to = square[c];
        else memcpy(to, square + c, 4 * (p->dim - from));
      }
    }
}

// Several bands share the cost of packing each block.
static void attend_bands(const problem *p, long first_column, long count) {
  const long depth = PARTS_OF(p->dim, LANES);
  columns components[count][2][depth * LANES];
  tile keys[depth], values[depth];
  band bands[count];
  for (long n = 0; n < count; n++) {
    bands[n].query = components[n][0], bands[n].result = components[n][1];
    begin(p, bands + n, first_column + n * MOST_COLUMNS);
  }
  const int first = bands[0].first[0], stop = bands[count - 1].stop[MOST_COLUMNS - 1];
  block b = {keys, values, .start = first - first % KEY_BLOCK};
  for (locate(p, &b, b.start, first, stop); b.start < stop; b.start += KEY_BLOCK) {
    pack(&b, 0, p->dim, keys), pack(&b, p->to_values, p->dim, values);
    locate(p, &b, b.start + KEY_BLOCK, first, stop);
    for (band *q = bands; q < bands + count; q++)
      if (q->used <= LANES) attend_block(p, q, &b, 1);
      else if (q->used <= 2 * LANES) attend_block(p, q, &b, 2);
      else attend_block(p, q, &b, MOST_VECTORS);
  }
  for (long n = 0; n < count; n++) finish(p, bands + n);
}

typedef struct {
  problem whole;  // as if all rows were one sequence
  const int64_t *table_starts;
  const long *row_starts, *part_starts;
  long kv_heads, part_columns;
} batch;

// A task is a part of the columns of one sequence and one KV head. Those of a head follow each other.
static void attend_task(const void *arguments, long task) {
  const batch *b = arguments;
  long s = 0;
  while (b->part_starts[s + 1] * b->kv_heads <= task) s++;
  task -= b->part_starts[s] * b->kv_heads;
  const long parts = b->part_starts[s + 1] - b->part_starts[s], head = task / parts, row = b->row_starts[s];
  const long first_column = (parts - 1 - task % parts) * b->part_columns;  // the longest first
  problem p = b->whole;
  const long at = row * p.row_stride + head * p.group * p.dim;
  p.queries += at, p.out += at, p.keys += head * p.dim, p.pages += b->table_starts[row];
  if (p.sinks) p.sinks += head * p.group;
  p.first_keys += row, p.key_stops += row, p.column_count = (b->row_starts[s + 1] - row) * p.group;
  attend_bands(&p, first_column, PARTS_OF(MIN(b->part_columns, p.column_count - first_column), MOST_COLUMNS));
}

// Neighbouring rows that have the same page table are one sequence.
INLINE int begins_sequence(const attention *p, long row) {
  return !row || p->table_starts[row] != p->table_starts[row - 1];
}

void attend(const attention *p) {
  long sequences = 0;
  for (long row = 0; row < p->rows; row++) sequences += begins_sequence(p, row);
  // The many heads that share a latent fill the lanes even with one query.
  if (sequences == p->rows && p->to_values && attend_one_query(p)) return;
  const long group = p->heads / p->kv_heads, bands = p->rows * p->heads / MOST_COLUMNS;
  const long part_columns = MIN(MOST_BANDS, 1 + bands / (TASKS_PER_THREAD * thread_count())) * MOST_COLUMNS;
  long row_starts[sequences + 1], part_starts[sequences + 1];
  for (long row = 0, s = 0; row < p->rows; row++)
    if (begins_sequence(p, row)) row_starts[s++] = row;
  row_starts[sequences] = p->rows, part_starts[0] = 0;
  for (long s = 0; s < sequences; s++)
    part_starts[s + 1] = part_starts[s] + PARTS_OF((row_starts[s + 1] - row_starts[s]) * group, part_columns);
  const problem whole = {p->queries, p->kv, p->sinks, p->out, p->pages, p->first_keys, p->key_stops, 0, group,
                         p->heads * p->dim, p->dim, p->to_values, p->slot_stride, p->page_tokens,
                         p->scale * M_LOG2E, p->cap * M_LOG2E};
  const batch all = {whole, p->table_starts, row_starts, part_starts, p->kv_heads, part_columns};
  run_tasks(attend_task, &all, part_starts[sequences] * p->kv_heads);
}
