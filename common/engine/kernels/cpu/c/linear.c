// Matrix products that read weights as the bfloat16 that checkpoints hold, and widen them in registers.
#include "native.h"

// ROWS × VECTORS sums stay in registers. A task is up to TASK_ROWS rows of one strip of columns.
enum { ROWS = 6, VECTORS = LANES == 16 ? 4 : 2, STRIP = VECTORS * LANES, TASK_ROWS = 16 * ROWS };
enum { FEW_ROWS = 4, SOME_ROWS = 9, PREFETCH_WORDS = 1024 };

// Weights pass once. On AMD, saying so keeps them from flushing the caches; Intel would not hold them long enough.
// Intel fetches only so far ahead within a page, so a core reads faster from several pages at once.
#ifdef __SSE4A__
enum { LOCALITY = 0, STREAMS = 1 };
#else
enum { LOCALITY = 2, STREAMS = 4 };
#endif

typedef struct {
  const float *x;
  const uint32_t *weights;
  float *out;
  long rows, inputs, outputs;
} product;

INLINE const uint32_t *weights_of(const product *p, long column) {
  return p->weights + column / PANEL * PANEL * p->inputs / 2 + column % PANEL;
}

INLINE void store(const product *p, long row, long column, floats sums) {
  float *to = p->out + row * p->outputs + column;
  if (column + LANES <= p->outputs) *(floats *)to = sums;
  else if (column < p->outputs) memcpy(to, &sums, 4 * (p->outputs - column));
}

INLINE void multiply_panel(const product *p, long column, const int rows) {
  const long inputs = p->inputs;
  const float *x = p->x;
  floats even[FEW_ROWS] = {0}, odd[FEW_ROWS] = {0};
  for (long k = 0; k < inputs; k += 2) {
    const uint32_t *at = weights_of(p, column) + k / 2 * PANEL;
    __builtin_prefetch(at + PREFETCH_WORDS, 0, LOCALITY);
    const words both = *(const words *)at;
    for (int r = 0; r < rows; r++) {
      even[r] += (floats)(both << 16) * x[r * inputs + k];
      odd[r] += (floats)(both & 0xFFFF0000) * x[r * inputs + k + 1];
    }
  }
  for (int r = 0; r < rows; r++) store(p, r, column, even[r] + odd[r]);
}

// Reads the weights as one stream, which is all that a product with few rows waits for.
static void few_rows_task(const void *arguments, long task) {
  const product *p = arguments;
  for (long column = task * 2 * PANEL; column < (task + 1) * 2 * PANEL; column += LANES) {
    if (p->rows == 1) multiply_panel(p, column, 1);
    else if (p->rows == 2) multiply_panel(p, column, 2);
    else if (p->rows == 3) multiply_panel(p, column, 3);
    else multiply_panel(p, column, FEW_ROWS);
  }
}

// Meanwhile it fetches `ahead`, `step` bytes for each input, in this many streams.
INLINE void multiply_block(const product *p, long row, long column, const char *ahead, long step, const int rows,
                           const int vectors, const int streams) {
  const long inputs = p->inputs, stream_bytes = step / streams * inputs;
  const float *x = p->x + row * inputs;
  const uint32_t *weights = weights_of(p, column);
  floats sums[SOME_ROWS][VECTORS] = {0};
  for (const float *const end = x + inputs; x < end; x += DEPTH, weights += DEPTH / 2 * PANEL)
    // Even inputs, then odd ones: given both in one loop, compilers run out of registers.
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; odd++)
#pragma GCC unroll 1
      for (long k = 0; k < DEPTH; k += 2, ahead += step / streams) {
        __builtin_prefetch(ahead + (k / 2 & (streams - 1)) * stream_bytes, 0, LOCALITY);
        floats wide[VECTORS];
        for (int v = 0; v < vectors; v++) {
          const long panel = v * LANES / PANEL * (PANEL / 2 * inputs);
          const words both = *(const words *)(weights + panel + v * LANES % PANEL + k * (PANEL / 2));
          wide[v] = (floats)(odd ? both & 0xFFFF0000 : both << 16);
        }
        for (int r = 0; r < rows; r++)
          for (int v = 0; v < vectors; v++) sums[r][v] += wide[v] * x[r * inputs + k + odd];
      }
#pragma GCC unroll 9
  for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) store(p, row + r, column + v * LANES, sums[r][v]);
}

// With 32 registers these rows fit one narrow block, so the weights come at an even pace.
static void some_rows_task(const void *arguments, long task) {
  const product *p = arguments;
  const long column = task * 2 * LANES, step = 4 * LANES;
  const char *ahead = (const char *)weights_of(p, column + 2 * LANES);
  switch (p->rows) {
    case 5: multiply_block(p, 0, column, ahead, step, 5, 2, STREAMS); break;
    case 6: multiply_block(p, 0, column, ahead, step, 6, 2, STREAMS); break;
    case 7: multiply_block(p, 0, column, ahead, step, 7, 2, STREAMS); break;
    case 8: multiply_block(p, 0, column, ahead, step, 8, 2, STREAMS); break;
    default: multiply_block(p, 0, column, ahead, step, SOME_ROWS, 2, STREAMS);
  }
}

// A group of rows stays in a core's cache while the strips pass.
static void many_rows_task(const void *arguments, long task) {
  const product *p = arguments;
  const long strips = PARTS_OF(p->outputs, STRIP), column = task % strips * STRIP;
  const long blocks = PARTS_OF(PARTS_OF(p->rows, ROWS), PARTS_OF(p->rows, TASK_ROWS));
  long row = task / strips * blocks * ROWS;
  const long stop = MIN(p->rows, row + blocks * ROWS), step = MIN(2 * STRIP / blocks, 64);
  const char *ahead = (const char *)weights_of(p, column + STRIP);
  for (; row < stop; row += ROWS, ahead += step * p->inputs) switch (stop - row) {
      case 1: multiply_block(p, row, column, ahead, step, 1, VECTORS, 1); break;
      case 2: multiply_block(p, row, column, ahead, step, 2, VECTORS, 1); break;
      case 3: multiply_block(p, row, column, ahead, step, 3, VECTORS, 1); break;
      case 4: multiply_block(p, row, column, ahead, step, 4, VECTORS, 1); break;
      case 5: multiply_block(p, row, column, ahead, step, 5, VECTORS, 1); break;
      default: multiply_block(p, row, column, ahead, step, ROWS, VECTORS, 1);
    }
}

void linear_vectors(const float *x, const uint32_t *weights, float *out, long rows, long inputs, long outputs) {
  const product p = {x, weights, out, rows, inputs, outputs};
  if (!rows) return;
  if (rows <= FEW_ROWS) run_tasks(few_rows_task, &p, PARTS_OF(outputs, 2 * PANEL));
  else if (rows <= SOME_ROWS && LANES == 16) run_tasks(some_rows_task, &p, PARTS_OF(outputs, 2 * LANES));
  else run_tasks(many_rows_task, &p, PARTS_OF(rows, TASK_ROWS) * PARTS_OF(outputs, STRIP));
}
