// Several kernels in one call. Each product flushes the caches, so Python between them would always start cold.
#include "native.h"

enum { PRODUCT, GATE, NORM };
typedef struct { long kind, outputs; const void *weight; const float *bias; float eps; } stage;

// Stages write in turn to the halves of `scratch`, which has 2 × `half` floats, and the last one to `out`.
void run_chain(const stage *stages, const float *x, float *residual, float *out, float *scratch, long count, long rows,
               long inputs, long half) {
  for (const stage *s = stages; s < stages + count; inputs = s++->outputs) {
    float *to = s == stages + count - 1 ? out : scratch + (s - stages) % 2 * half;
    if (s->kind == PRODUCT) linear_vectors(x, s->weight, to, rows, inputs, s->outputs);
    else if (s->kind == GATE) gate(x, to, rows, s->outputs);
    else add_norm(residual, x, s->weight, to, rows, s->outputs, s->eps);
    for (long row = 0; s->bias && row < rows; row++)
      for (long i = 0; i < s->outputs; i++) to[row * s->outputs + i] += s->bias[i];
    x = to;
  }
}
