// Paged attention for several queries of a sequence.
//
// A vector's lanes are columns, each one query head of one row. So the softmax needs no shuffles, and a column's bits
// do not depend on what shares its vector. Scores are scaled to be powers of two, which are cheaper than powers of e.
#include "native.h"

enum { MOST_VECTORS = 3, MOST_COLUMNS = MOST_VECTORS * LANES, KEY_BLOCK = 64 };
enum { STRIP = LANES == 16 ? 8 : 4, MOST_BANDS = 8, TASKS_PER_THREAD = 6 };
typedef union __attribute__((aligned(4 * LANES))) {
  floats vectors[MOST_VECTORS];
  float at[MOST_COLUMNS];
} columns;

// A vector's worth of each of a block's keys, or of its values. In the pool they would collide in the cache.
typedef floats tile[KEY_BLOCK] __attribute__((aligned(64)));

// One sequence and one KV head. Pointers start at that sequence's first row and at that head.
typedef struct {
  const float *queries, *keys;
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

// 2^x for x <= 0, within two units of the last place. Zero where products with it would be subnormal, and slow.
INLINE float power_of_two(float x) {
  const word rounded = {x + 12582912.0f};  // 1.5 * 2^23
  const float r = x - (rounded.value - 12582912.0f);
  const float tail = (0.00132647273f * r + 0.00967151299f) * r + 0.0555073358f;
  word power = {((tail * r + 0.240222424f) * r + 0.693147004f) * r + 1.0f};
  power.bits += (uint32_t)rounded.bits << 23;
  return x < -86.0f ? 0.0f : power.value;
}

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
        for (int v = 0; v < vectors; v++) sums[key][v] += query->vectors[v] * keys[key * LANES + i];
    }
  }
#pragma GCC unroll 8
  for (int key = 0; key < STRIP; key++)
#pragma GCC unroll 3
    for (int v = 0; v < vectors; v++) scores[first + key].vectors[v] = sums[key][v];
}

INLINE void value_strip(const problem *p, const block *b, int first, int stop, long component, const columns *weights,
                        const columns *fade, columns *result, const int vectors) {
  floats sums[STRIP][MOST_VECTORS] = {0};
  const float *values = (const float *)b->values[component / LANES] + component % LANES;
#pragma GCC unroll 4
  for (long key = first; key < stop; key++) {
    __builtin_prefetch(b->next[key] + p->to_values + component);
    for (int i = 0; i < STRIP; i++)
      for (int v = 0; v < vectors; v++) sums[i][v] += weights[key].vectors[v] * values[key * LANES + i];
  }
#pragma GCC unroll 8
  for (int i = 0; i < STRIP; i++)
#pragma GCC unroll 3
    for (int v = 0; v < vectors; v++) result[i].vectors[v] = result[i].vectors[v] * fade->vectors[v] + sums[i][v];
}

// Turns scores into weights, and gives the factor by which earlier sums fade.
INLINE void soften(band *q, columns *restrict weights, long count, columns *fade, const int width) {
  columns peak = q->peak, total = {0};
  for (columns *w = weights; w < weights + count; w++)
#pragma omp simd
    for (int c = 0; c < width; c++) peak.at[c] = w->at[c] > peak.at[c] ? w->at[c] : peak.at[c];
  for (columns *w = weights; w < weights + count; w++)
#pragma omp simd
    for (int c = 0; c < width; c++) total.at[c] += w->at[c] = power_of_two(w->at[c] - peak.at[c]);
#pragma omp simd
  for (int c = 0; c < width; c++) {
    fade->at[c] = power_of_two(q->peak.at[c] - peak.at[c]);
    q->total.at[c] = q->total.at[c] * fade->at[c] + total.at[c], q->peak.at[c] = peak.at[c];
  }
}

INLINE void absorb(const problem *p, band *q, const block *b, const int vectors) {
  const int width = vectors * LANES, depth = PARTS_OF(p->dim, LANES);
  const int first = q->first[0] > b->start ? (q->first[0] - b->start) / STRIP * STRIP : 0;
  const int stop = MIN(KEY_BLOCK, q->stop[width - 1] - b->start);
  if (first >= stop) return;
  columns weights[KEY_BLOCK], fade;
  for (int key = first; key < stop; key += STRIP) score_strip(b, key, depth, q->query, weights, vectors);
  for (int key = first; p->cap && key < stop; key++)
#pragma omp simd
    for (int c = 0; c < width; c++) weights[key].at[c] = p->cap * fast_tanh(weights[key].at[c] / p->cap);
  if (b->start + first < q->first[width - 1] || b->start + stop > q->stop[0])
    for (int key = first, at = b->start + first; key < stop; key++, at++)
      for (int c = 0; c < width; c++)
        weights[key].at[c] = (at < q->first[c]) | (at >= q->stop[c]) ? -INFINITY : weights[key].at[c];
  soften(q, weights + first, stop - first, &fade, width);
  for (long i = 0; i < p->dim; i += STRIP) value_strip(p, b, first, stop, i, weights, &fade, q->result + i, vectors);
}

// Positions outside `first` to `stop` stand for the nearest inside, since other slots may hold anything.
static void locate(const problem *p, block *b, int start, int first, int stop) {
  const int size = p->page_tokens, from = start < first ? first : MIN(start, stop - 1);
  for (int key = 0, page = from / size, slot = from % size; key < KEY_BLOCK; key++) {
    b->next[key] = p->keys + (p->pages[page] * size + slot) * p->slot_stride;
    if (start + key >= first && start + key + 1 < stop && ++slot == size) page++, slot = 0;
  }
}

// Zeros stand for what lies past `count`.
INLINE floats load(const float *from, long count) {
  if (count >= LANES) return *(const floats *)from;
  floats part = {0};
  memcpy(&part, from, 4 * count);
  return part;
}

static void pack(const block *b, long offset, long dim, tile *tiles) {
  for (long from = 0; from < dim; from += LANES)
    for (int key = 0; key < KEY_BLOCK; key++) tiles[from / LANES][key] = load(b->next[key] + offset + from, dim - from);
}

// By perfect shuffles, which compilers vectorise.
INLINE void transpose(floats square[LANES]) {
  enum { HALF = LANES * LANES / 2 };
  float from[2 * HALF];
  for (int pass = 1; pass < LANES; pass *= 2) {
    memcpy(from, square, sizeof from);
    for (int i = 0; i < HALF; i++) ((float *)square)[2 * i] = from[i], ((float *)square)[2 * i + 1] = from[HALF + i];
  }
}

static void begin(const problem *p, band *q, long first_column) {
  q->used = MIN(MOST_COLUMNS, p->column_count - first_column);
  for (long c = 0, row = first_column / p->group, head = first_column % p->group; c < MOST_COLUMNS; c++) {
    q->address[c] = row * p->row_stride + head * p->dim;
    q->first[c] = p->first_keys[row], q->stop[c] = p->key_stops[row], q->peak.at[c] = -1e30f, q->total.at[c] = 0;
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
      if (q->used <= LANES) absorb(p, q, &b, 1);
      else if (q->used <= 2 * LANES) absorb(p, q, &b, 2);
      else absorb(p, q, &b, MOST_VECTORS);
  }
  for (long n = 0; n < count; n++) finish(p, bands + n);
}

typedef struct {
  problem whole;  // as if all rows were one sequence
  const int64_t *row_starts, *page_starts;
  const long *part_starts;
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
  p.queries += at, p.out += at, p.keys += head * p.dim, p.pages += b->page_starts[s];
  p.first_keys += row, p.key_stops += row, p.column_count = (b->row_starts[s + 1] - row) * p.group;
  attend_bands(&p, first_column, PARTS_OF(MIN(b->part_columns, p.column_count - first_column), MOST_COLUMNS));
}

// The arguments are a Visibility's. Sequence s has the pages from pages[page_starts[s]] on.
void attend(const float *queries, const float *kv, float *out, const int64_t *row_starts, const int64_t *first_keys,
            const int64_t *key_stops, const int64_t *pages, const int64_t *page_starts, long sequences,
            long page_tokens, long heads, long kv_heads, long dim, long slot_stride, float scale, float cap) {
  if (row_starts[sequences] == sequences && attend_one_each(queries, kv, out, first_keys, key_stops, pages, page_starts,
                                                            sequences, page_tokens, heads, kv_heads, dim, slot_stride,
                                                            scale, cap))
    return;
  const long group = heads / kv_heads, bands = row_starts[sequences] * heads / MOST_COLUMNS;
  const long part_columns = MIN(MOST_BANDS, 1 + bands / (TASKS_PER_THREAD * thread_count())) * MOST_COLUMNS;
  long part_starts[sequences + 1];
  part_starts[0] = 0;
  for (long s = 0; s < sequences; s++)
    part_starts[s + 1] = part_starts[s] + PARTS_OF((row_starts[s + 1] - row_starts[s]) * group, part_columns);
  const problem whole = {queries, kv, out, pages, first_keys, key_stops, 0, group, heads * dim, dim, kv_heads * dim,
                         slot_stride, page_tokens, scale * M_LOG2E, cap * M_LOG2E};
  const batch all = {whole, row_starts, page_starts, part_starts, kv_heads, part_columns};
  run_tasks(attend_task, &all, part_starts[sequences] * kv_heads);
}
