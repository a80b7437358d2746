// The gated delta rule and its convolution, as reference/delta_rule.py lays them out.
//
// A task is one key head of one sequence. A head's memory is larger than the first-level cache, so a strip of its
// columns takes a block of tokens at a time. Every sum runs over the key's components in order.
#include "native.h"

enum { BLOCK = 32, VECTORS = LANES == 16 ? 2 : 4, STRIP = VECTORS * LANES };

typedef struct {
  const float *x, *convolution, *log_rate, *step_bias;
  float *states, *out;
  const int64_t *starts, *stops, *sources, *targets;
  long sequences, heads, group, key_dim, value_dim, taps, page_stride;
  double eps;
} problem;

// One value head in a block of tokens. Queries, keys and values are `stride` apart, and outputs `out_stride`.
typedef struct {
  const float *queries, *keys, *values;
  float *out, strength[BLOCK], decay[BLOCK];
  long count, stride, out_stride;
} block;

static void scale_to_unit(float *x, long size, float eps, float factor) {
  floats sums = {0};
  for (long i = 0; i < size; i += LANES) sums = vector_fma(load(x + i, size - i), load(x + i, size - i), sums);
  const float scale = factor / sqrtf(sum_of_lanes(sums) + eps);
  for (long i = 0; i < size; i++) x[i] *= scale;
}

// `inputs` are the last `taps` rows. Leaves a query, a key and the values.
static void convolve(const problem *p, const float *weights, const float *inputs, long channels, float *restrict mixed) {
  memset(mixed, 0, 4 * channels);
  for (long at = 0; at < p->taps * channels; at += channels)
#pragma omp simd
    for (long i = 0; i < channels; i++) mixed[i] = FMA(weights[at + i], inputs[at + i], mixed[i]);
#pragma omp simd
  for (long i = 0; i < channels; i++) mixed[i] /= over_sigmoid(mixed[i]);
  scale_to_unit(mixed, p->key_dim, p->eps, 1 / sqrtf(p->key_dim));
  scale_to_unit(mixed + p->key_dim, p->key_dim, p->eps, 1);
}

// While a token is written, the next one's key is looked up. `from` is null for a memory of zeros.
INLINE void scan_strip(const problem *p, const block *b, const float *from, float *to, long column, const long width) {
  floats memory[p->key_dim][VECTORS] __attribute__((aligned(64))), recalled[VECTORS] = {0};
  for (long i = 0; i < p->key_dim; i++) {
    memset(memory[i], 0, sizeof memory[i]);
    if (from) memcpy(memory[i], from + i * p->value_dim + column, 4 * width);
    for (int v = 0; v < VECTORS; v++) recalled[v] = vector_fma(memory[i][v], broadcast(b->keys[i]), recalled[v]);
  }
  for (long t = 0; t < b->count; t++) {
    const float *query = b->queries + t * b->stride, *key = b->keys + t * b->stride;
    const float *next_key = t + 1 < b->count ? key + b->stride : key, decay = b->decay[t];
    floats error[VECTORS] = {0}, read[VECTORS] = {0};
    memcpy(error, b->values + t * b->stride + column, 4 * width);
    for (int v = 0; v < VECTORS; v++)
      error[v] = (error[v] - recalled[v] * decay) * b->strength[t], recalled[v] = (floats){0};
    for (long i = 0; i < p->key_dim; i++)
      for (int v = 0; v < VECTORS; v++) {
        const floats cell = memory[i][v] = vector_fma(error[v], broadcast(key[i]), memory[i][v] * decay);
        read[v] = vector_fma(cell, broadcast(query[i]), read[v]);
        recalled[v] = vector_fma(cell, broadcast(next_key[i]), recalled[v]);
      }
    memcpy(b->out + t * b->out_stride + column, read, 4 * width);
  }
  for (long i = 0; i < p->key_dim; i++) memcpy(to + i * p->value_dim + column, memory[i], 4 * width);
}

// Zero where products with it would be subnormal, and slow.
static float decay_of(float rate, float step) {
  const float exponent = rate * (step > 20 ? step : log1pf(expf(step)));
  return exponent > 46 ? 0 : expf(-exponent);
}

static void run_head(const void *arguments, long task) {
  const problem *p = arguments;
  const long s = task / p->heads, head = task % p->heads, cells = p->key_dim * p->value_dim, kept = p->taps - 1;
  const long channels = 2 * p->key_dim + p->group * p->value_dim, width = channels + 2 * p->group;
  if (p->starts[s] == p->stops[s]) return;
  float *states = p->states + head * (p->group * cells + kept * channels), *to = states + p->targets[s] * p->page_stride;
  const float *from = p->sources[s] < 0 ? 0 : states + p->sources[s] * p->page_stride;
  float inputs[kept + BLOCK][channels], mixed[BLOCK][channels];
  if (from) memcpy(inputs, from + p->group * cells, 4 * kept * channels);
  else memset(inputs, 0, 4 * kept * channels);
  for (long row = p->starts[s]; row < p->stops[s]; row += BLOCK, from = to) {
    block b = {mixed[0], mixed[0] + p->key_dim, .count = MIN(BLOCK, p->stops[s] - row), .stride = channels,
               .out_stride = p->heads * p->group * p->value_dim};
    const float *x = p->x + (row * p->heads + head) * width;
    for (long t = 0; t < b.count; t++) {
      memcpy(inputs[kept + t], x + t * p->heads * width, 4 * channels);
      convolve(p, p->convolution + head * p->taps * channels, inputs[t], channels, mixed[t]);
    }
    memmove(inputs, inputs[b.count], 4 * kept * channels);
    for (long g = 0, at = head * p->group; g < p->group; g++, at++) {
      const float rate = expf(p->log_rate[at]), *gates = x + channels + g, *before = from ? from + g * cells : 0;
      for (long t = 0; t < b.count; t++, gates += p->heads * width)
        b.strength[t] = 1 / over_sigmoid(gates[0]), b.decay[t] = decay_of(rate, gates[p->group] + p->step_bias[at]);
      b.values = mixed[0] + 2 * p->key_dim + g * p->value_dim, b.out = p->out + row * b.out_stride + at * p->value_dim;
      long column = 0;
      for (; column + STRIP <= p->value_dim; column += STRIP) scan_strip(p, &b, before, to + g * cells, column, STRIP);
      if (column < p->value_dim) scan_strip(p, &b, before, to + g * cells, column, p->value_dim - column);
    }
  }
  memcpy(to + p->group * cells, inputs, 4 * kept * channels);
}

void delta_rule(const problem *p) { run_tasks(run_head, p, p->sequences * p->heads); }
