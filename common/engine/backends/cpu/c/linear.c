// Matrix products that read weights in the checkpoint's own type, and widen them in registers.
//
// Each output is one chain of multiply-adds over the inputs, whatever the number of rows. Few rows get their speed
// from running the chains of many outputs side by side.
#include "matrix.h"

// ROWS × VECTORS sums stay in registers. A task is up to TASK_ROWS rows of one strip of columns.
enum { ROWS = 6, VECTORS = LANES == 16 ? 4 : 2, STRIP = VECTORS * LANES, TASK_ROWS = 16 * ROWS };
// With few rows a strip is two panels wide, or what the registers hold.
enum { FEW_ROWS = LANES == 16 ? 9 : 2, FEW_VECTORS = LANES == 16 ? 2 : 4, FEW_STRIP = FEW_VECTORS * LANES };
enum { MOST_ROWS = 9, MOST_VECTORS = 4, ROUNDED_ROWS = 16 };

// Weights pass once. On AMD, saying so keeps them from flushing the caches; Intel would not hold them long enough.
// Intel fetches only so far ahead within a page, so a core reads faster from several pages at once.
#ifdef __SSE4A__
enum { LOCALITY = 0, STREAMS = 1 };
#else
enum { LOCALITY = 2, STREAMS = 4 };
#endif

// For biases and the last columns. A call, since copies of it in every kind of block would
// take a minute to compile.
__attribute__((noinline)) void store_sums(const product *p, long row, long column, const floats *sums, long rows,
                                          long vectors) {
  for (long r = 0; r < rows; r++)
    for (long v = 0, at = column; v < vectors; v++, at += LANES, sums++) {
      float *to = p->out + (row + r) * p->outputs + at;
      if (at + LANES <= p->outputs) *(floats *)to = p->bias ? *sums + *(const floats *)(p->bias + at) : *sums;
      else
        for (long i = 0; at + i < p->outputs; i++) to[i] = p->bias ? (*sums)[i] + p->bias[at + i] : (*sums)[i];
    }
}

// Each word of `a` and `b` holds two bfloat16, and both products are added to its sum.
#if defined(__AVX512BF16__) && LANES == 16
int has_bfloat16_dot(void) { return 1; }
INLINE floats pair_fma(floats a, floats b, floats sums) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
#else
// Slower than float32, so only tests use it.
int has_bfloat16_dot(void) { return 0; }
INLINE floats pair_fma(floats a, floats b, floats sums) {
  sums = vector_fma((floats)((words)a & 0xFFFF0000), (floats)((words)b & 0xFFFF0000), sums);
  return vector_fma((floats)((words)a << 16), (floats)((words)b << 16), sums);
}
#endif

// Meanwhile it prefetches from `ahead` on: `step` bytes for each input, in this many streams.
INLINE void multiply_block(const product *p, long row, long column, const char *ahead, long step, const int rows,
                           const int vectors, const int streams, const int format) {
  const long inputs = p->inputs, stream_bytes = step / streams * inputs;
  const float *x = p->x + row * inputs;
  const char *weights = weights_of(p, column, format);
  floats sums[MOST_ROWS][MOST_VECTORS] = {0};
  const int depth = format == ROUNDING ? DEPTH / 2 : DEPTH;
  for (const float *const end = x + inputs; x < end; x += depth, weights += depth * PANEL * ELEMENT_BYTES(format))
    // Given both halves in one loop, compilers run out of registers.
#pragma GCC unroll 2
    for (int half = 0; half < 2 * depth / DEPTH; half++)
#pragma GCC unroll 1
      for (long k = 0; k < DEPTH / 2; k++, ahead += step / streams) {
        __builtin_prefetch(ahead + (k & (streams - 1)) * stream_bytes, 0, LOCALITY);
        if (ELEMENT_BYTES(format) == 4 && step > 64)
          __builtin_prefetch(ahead + (k & (streams - 1)) * stream_bytes + 64, 0, LOCALITY);
        floats wide[MOST_VECTORS];
        for (int v = 0; v < vectors; v++)
          wide[v] = widen(weights + (weights_of(p, v * LANES, format) - p->weights), half, k, format);
        for (int r = 0; r < rows; r++)
          for (int v = 0; v < vectors; v++) {
            const floats own = broadcast(x[r * inputs + input_at(half, k, format)]);
            sums[r][v] = format == ROUNDING ? pair_fma(wide[v], own, sums[r][v]) : vector_fma(wide[v], own, sums[r][v]);
          }
      }
  floats finished[MOST_ROWS * MOST_VECTORS];
  const int plain = !p->bias && column + vectors * LANES <= p->outputs;
  float *to = plain ? p->out + row * p->outputs + column : (float *)finished;
  const long stride = plain ? p->outputs : vectors * LANES;
#pragma GCC unroll 9
  for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) *(floats *)(to + r * stride + v * LANES) = sums[r][v];
  if (!plain) store_sums(p, row, column, finished, rows, vectors);
}

// All rows fit one block, so the weights come at an even pace. They are all that it waits for.
INLINE void few_rows(const product *p, long task, const int format) {
  const long column = task * FEW_STRIP, step = FEW_STRIP * ELEMENT_BYTES(format);
  const char *ahead = weights_of(p, column + FEW_STRIP, format);
#define BLOCK_OF(count) \
  if (count <= FEW_ROWS && p->rows == count) \
    multiply_block(p, 0, column, ahead, step, count, FEW_VECTORS, STREAMS, format);
  BLOCK_OF(1) BLOCK_OF(2) BLOCK_OF(3) BLOCK_OF(4) BLOCK_OF(5) BLOCK_OF(6) BLOCK_OF(7) BLOCK_OF(8) BLOCK_OF(9)
}

// A group of rows stays in a core's cache while the strips pass.
INLINE void many_rows(const product *p, long task, const int format) {
  const long strips = PARTS_OF(p->outputs, STRIP), column = task % strips * STRIP;
  const long blocks = PARTS_OF(PARTS_OF(p->rows, ROWS), PARTS_OF(p->rows, TASK_ROWS));
  long row = task / strips * blocks * ROWS;
  const long stop = MIN(p->rows, row + blocks * ROWS), step = MIN(ELEMENT_BYTES(format) * STRIP / blocks, 64);
  const char *ahead = weights_of(p, column + STRIP, format);
  for (; row < stop; row += ROWS, ahead += step * p->inputs) switch (stop - row) {
      case 1: multiply_block(p, row, column, ahead, step, 1, VECTORS, 1, format); break;
      case 2: multiply_block(p, row, column, ahead, step, 2, VECTORS, 1, format); break;
      case 3: multiply_block(p, row, column, ahead, step, 3, VECTORS, 1, format); break;
      case 4: multiply_block(p, row, column, ahead, step, 4, VECTORS, 1, format); break;
      case 5: multiply_block(p, row, column, ahead, step, 5, VECTORS, 1, format); break;
      default: multiply_block(p, row, column, ahead, step, ROWS, VECTORS, 1, format);
    }
}

#define TASKS_FOR(format) \
  static void few_##format(const void *p, long task) { few_rows(p, task, format); } \
  static void many_##format(const void *p, long task) { many_rows(p, task, format); }
TASKS_FOR(BFLOAT16)
TASKS_FOR(FLOAT16)
TASKS_FOR(FLOAT32)
TASKS_FOR(ROUNDING)

static void multiply(const product *p) {
  static task_function *const few[] = {few_BFLOAT16, few_FLOAT16, few_FLOAT32, [ROUNDING] = few_ROUNDING};
  static task_function *const many[] = {many_BFLOAT16, many_FLOAT16, many_FLOAT32, [ROUNDING] = many_ROUNDING};
  if (p->rows <= FEW_ROWS) run_tasks(few[p->format], p, PARTS_OF(p->outputs, FEW_STRIP));
  else run_tasks(many[p->format], p, PARTS_OF(p->rows, TASK_ROWS) * PARTS_OF(p->outputs, STRIP));
}

static void round_task(const void *arguments, long task) {
  const product p = *(const product *)arguments;
  const long stop = MIN(p.rows, (task + 1) * ROUNDED_ROWS) * p.inputs;
  for (long i = task * ROUNDED_ROWS * p.inputs; i < stop; i++) p.scratch[i] = to_bfloat16(p.x[i]);
}

static void multiply_rounded(const product *p) {
  product in_pairs = *p;
  in_pairs.x = (const float *)p->scratch, in_pairs.inputs /= 2;
  run_tasks(round_task, p, PARTS_OF(p->rows, ROUNDED_ROWS));
  multiply(&in_pairs);
}

void linear(const product *p) {
  if (!p->rows) return;
  if (p->scales) linear_quantised(p);
  else if (!p->scratch) multiply(p);
  else if (amx_granted) linear_amx(p);  // for one row too, since AMX sums in an order of its own
  else multiply_rounded(p);
}

// Rows bounds[g] to bounds[g + 1] meet matrix g of a stack, and bias g.
typedef struct { product all; const int64_t *bounds; long groups, matrix_bytes, scale_bytes; } grouped_product;

void grouped_linear(const grouped_product *p) {
  for (long group = 0; group < p->groups; group++) {
    product own = p->all;
    own.x += p->bounds[group] * own.inputs, own.out += p->bounds[group] * own.outputs;
    own.weights += group * p->matrix_bytes, own.rows = p->bounds[group + 1] - p->bounds[group];
    if (own.scales) own.scales += group * p->scale_bytes;
    if (own.bias) own.bias += group * own.outputs;
    linear(&own);
  }
}
