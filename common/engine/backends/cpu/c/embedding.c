// The other uses of a packed matrix, whose outputs are token ids.
#include "matrix.h"

// Rows of a matrix, times a scale. They are `width` long before the padding to `inputs`.
typedef struct {
  const int64_t *ids;
  const char *weights;
  float *out;
  long format, rows, inputs, width;
  double scale;
} lookup;

static void embed_row(const void *arguments, long row) {
  const lookup p = *(const lookup *)arguments;
  const long column = p.ids[row] % PANEL;
  const char *panel = p.weights + (p.ids[row] - column) * p.inputs * ELEMENT_BYTES(p.format);
  const uint16_t *narrow = (const uint16_t *)panel;
  for (long k = 0; k < p.width; k++) {
    word value;
    if (p.format == FLOAT32) value.value = ((const float *)panel)[k * PANEL + column];
    else if (p.format == FLOAT16) value.value = from_float16(narrow[k * PANEL + column]);
    else value.bits = (uint32_t)narrow[(k / 2 * PANEL + column) * 2 + k % 2] << 16;
    p.out[row * p.width + k] = value.value * (float)p.scale;
  }
}

void embed(const lookup *p) { run_tasks(embed_row, p, p->rows); }

// out = x · weights, where x is [rows][outputs]. A task is MIXED_ROWS rows and DEPTH inputs; a lane sums every
// so many ids.
enum { MIXED_ROWS = 16 };

static void mix_task(const void *arguments, long task) {
  const product *p = arguments;
  const long blocks = p->inputs / DEPTH, first = task / blocks * MIXED_ROWS, rows = MIN(MIXED_ROWS, p->rows - first);
  const long input = task % blocks * DEPTH;
  floats sums[MIXED_ROWS][DEPTH] = {0}, wide[DEPTH];
  for (long id = 0; id < p->outputs; id += LANES) {
    const char *block = weights_of(p, id, p->format) + input * PANEL * ELEMENT_BYTES(p->format);
    for (int k = 0; k < DEPTH; k++) wide[input_at(k % 2, k / 2, p->format)] = widen(block, k % 2, k / 2, p->format);
    for (long row = 0; row < rows; row++) {
      const floats shares = load(p->x + (first + row) * p->outputs + id, p->outputs - id);
      for (int k = 0; k < DEPTH; k++) sums[row][k] = vector_fma(shares, wide[k], sums[row][k]);
    }
  }
  for (long row = 0; row < rows; row++)
    for (int k = 0; k < DEPTH; k++) p->out[(first + row) * p->inputs + input + k] = sum_of_lanes(sums[row][k]);
}

void mix_embeddings(const product *p) { run_tasks(mix_task, p, PARTS_OF(p->rows, MIXED_ROWS) * p->inputs / DEPTH); }
