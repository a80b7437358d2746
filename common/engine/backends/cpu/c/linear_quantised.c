// Matrix products with quantised weights, which are widened in registers.
//
// A weight becomes its code times its scale, and then joins the same chain of multiply-adds as in linear.c. So a
// product has the bits of one with the multiplied-out float32 matrix, whatever the number of rows.
#include "matrix.h"

// A task is up to TASK_ROWS rows of one strip of columns. Its first FIRST_ROWS rows widen the weights. If there are
// more, they leave them in a tile of TILE_INPUTS inputs, which the others take from the cache, ROWS at a time.
enum { VECTORS = LANES == 16 ? 4 : 2, STRIP = VECTORS * LANES };
enum { FIRST_ROWS = 4, ROWS = 6, TASK_ROWS = FIRST_ROWS + 22 * ROWS, TILE_INPUTS = 128, LINE_BYTES = 64 };
#ifndef PREFETCH_AT
#define PREFETCH_AT (STRIP * inputs / PER_BYTE(format))
#define PREFETCH_LOCALITY 2
#endif
#define PER_BYTE(format) ((format) == E4M3 ? 1 : 2)

typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef int16_t pairs __attribute__((vector_size(2 * LANES), aligned(2)));

// A float of a few bits, without its sign. Its `magnitude` has `fraction` bits after the exponent.
INLINE floats from_minifloat(words magnitude, const int fraction, const int bias) {
  const floats normal = (floats)((magnitude << (23 - fraction)) + ((127 - bias) << 23));
  const words is_subnormal = (words)((integers)magnitude < 1 << fraction);
  return normal + (floats)((words)(normal - 2.0f / (1 << bias)) & is_subnormal);
}

// Over 256, which is what its bits are worth in float16's places.
INLINE floats from_e4m3(const char *line, int k) {
  const pairs both = *(const pairs *)(line + k / 2 * 2 * PANEL), high = k % 2 ? both : both << 8;
#ifdef X86
  return X86(cvtph_ps)((halves)(high >> 1 & (int16_t)0xBF80));
#else
  const words code = (words)__builtin_convertvector(high, integers);
  return (floats)((words)from_minifloat(code >> 8 & 0x7F, 3, 15) | (code & 0x80000000));
#endif
}

INLINE floats from_four_bits(const char *line, int k, const int format) {
  const words code = *(const words *)line >> 4 * k;
#if defined(X86) && LANES == 16
  static const floats INT4S = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  static const floats E2M1S = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_permutexvar_ps((__m512i)code, format == INT4 ? INT4S : E2M1S);
#else
  if (format == INT4) return __builtin_convertvector((integers)(code & 15) - 8, floats);
#ifdef X86
  const floats magnitude = _mm256_permutevar8x32_ps((floats){0, 0.5, 1, 1.5, 2, 3, 4, 6}, (__m256i)code);
#else
  const floats magnitude = from_minifloat(code & 7, 1, 1);
#endif
  return (floats)((words)magnitude | (code << 28 & 0x80000000));
#endif
}

// Those of LANES columns, in one of their blocks.
INLINE floats scales_of(const product *p, long column, long block, long blocks) {
  const long panel = column / PANEL * blocks + block;
  const uint16_t *narrow = (const uint16_t *)p->scales;
  const uint8_t *exponents = (const uint8_t *)p->scales;
  if (p->block_outputs == PANEL) switch (p->scale_format) {
      case FLOAT32: return broadcast(((const float *)p->scales)[panel]);
      case FLOAT16: return broadcast(from_float16(narrow[panel]));
      case BFLOAT16: return broadcast((word){.bits = (uint32_t)narrow[panel] << 16}.value);
      default: return broadcast((word){.bits = exponents[panel] << 23}.value);
    }
  const long first = panel * PANEL + column % PANEL;
  if (p->scale_format == FLOAT32) return *(const floats *)((const float *)p->scales + first);
  if (p->scale_format == FLOAT16) return from_float16s(narrow + first);
#if defined(X86) && LANES == 16
  if (p->scale_format == BFLOAT16) return (floats)((words)_mm512_cvtepu16_epi32(*(const halves *)(narrow + first)) << 16);
  return (floats)((words)_mm512_cvtepu8_epi32(*(const __m128i_u *)(exponents + first)) << 23);
#else
  words bits;
  if (p->scale_format == BFLOAT16)
    for (int i = 0; i < LANES; i++) bits[i] = (uint32_t)narrow[first + i] << 16;
  else
    for (int i = 0; i < LANES; i++) bits[i] = exponents[first + i] << 23;
  return (floats)bits;
#endif
}

// Adds the inputs from `first` to `stop` to [rows][VECTORS] sums. `tile` may be null.
INLINE void widen_and_multiply(const product *p, const float *x, long column, long first, long stop, floats *kept,
                               floats *restrict tile, const int rows, const int format) {
  const long inputs = p->inputs, blocks = PARTS_OF(inputs, p->block_inputs);
  const long panel_bytes = inputs * PANEL / PER_BYTE(format), line_inputs = LINE_BYTES / PANEL * PER_BYTE(format);
  const long unit_bytes = 2 * PER_BYTE(format);
  const char *line = p->weights + column / PANEL * panel_bytes + column % PANEL * unit_bytes;
  line += first / line_inputs * LINE_BYTES;
  floats sums[FIRST_ROWS][VECTORS], scales[VECTORS];
  memcpy(sums, kept, rows * sizeof *sums);
  for (long input = first, block = first / p->block_inputs; input < stop; block++) {
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++)
      scales[v] = scales_of(p, column + v * LANES, block, blocks) * (format == E4M3 ? 256.0f : 1.0f);
#pragma GCC unroll 1
    for (const long end = MIN(stop, (block + 1) * p->block_inputs); input < end; input += line_inputs) {
      for (int panel = 0; panel < PARTS_OF(STRIP, PANEL); panel++)
        __builtin_prefetch(line + panel * panel_bytes + PREFETCH_AT, 0, PREFETCH_LOCALITY);
#pragma GCC unroll 8
      for (int k = 0; k < line_inputs; k++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
          const char *own = line + v * LANES / PANEL * panel_bytes + v * LANES % PANEL * unit_bytes;
          const floats wide = scales[v] * (format == E4M3 ? from_e4m3(own, k) : from_four_bits(own, k, format));
          if (tile) tile[(input - first + k) * VECTORS + v] = wide;
#pragma GCC unroll 4
          for (int r = 0; r < rows; r++) sums[r][v] = vector_fma(wide, broadcast(x[r * inputs + input + k]), sums[r][v]);
        }
      line += LINE_BYTES;
    }
  }
  memcpy(kept, sums, rows * sizeof *sums);
}

INLINE void multiply_tile(const float *x, long inputs, const floats *tile, long depth, floats *kept, const int rows) {
  floats sums[ROWS][VECTORS];
#pragma GCC unroll 24
  for (int i = 0; i < rows * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = kept[i];
#pragma GCC unroll 1
  for (long k = 0; k < depth; k++, tile += VECTORS)
    for (int r = 0; r < rows; r++)
      for (int v = 0; v < VECTORS; v++) sums[r][v] = vector_fma(tile[v], broadcast(x[r * inputs + k]), sums[r][v]);
#pragma GCC unroll 24
  for (int i = 0; i < rows * VECTORS; i++) kept[i] = sums[i / VECTORS][i % VECTORS];
}

static void multiply_rows(const float *x, long inputs, const floats *tile, long depth, floats *sums, long rows) {
  for (; rows > 0; rows -= ROWS, x += ROWS * inputs, sums += ROWS * VECTORS) switch (rows) {
      case 1: multiply_tile(x, inputs, tile, depth, sums, 1); break;
      case 2: multiply_tile(x, inputs, tile, depth, sums, 2); break;
      case 3: multiply_tile(x, inputs, tile, depth, sums, 3); break;
      case 4: multiply_tile(x, inputs, tile, depth, sums, 4); break;
      case 5: multiply_tile(x, inputs, tile, depth, sums, 5); break;
      default: multiply_tile(x, inputs, tile, depth, sums, ROWS);
    }
}

INLINE void multiply_strip(const product *p, long task, const int format) {
  const long strips = PARTS_OF(p->outputs, STRIP), column = task % strips * STRIP, inputs = p->inputs;
  const long height = PARTS_OF(p->rows, PARTS_OF(p->rows, TASK_ROWS)), row = task / strips * height;
  const long rows = MIN(height, p->rows - row);
  const float *x = p->x + row * inputs;
  floats sums[TASK_ROWS * VECTORS] __attribute__((aligned(64))), tile[TILE_INPUTS * VECTORS] __attribute__((aligned(64)));
  if (rows < 1) return;
  memset(sums, 0, rows * VECTORS * sizeof *sums);
  if (rows == 1) widen_and_multiply(p, x, column, 0, inputs, sums, 0, 1, format);
  else if (rows == 2) widen_and_multiply(p, x, column, 0, inputs, sums, 0, 2, format);
  else if (rows == 3) widen_and_multiply(p, x, column, 0, inputs, sums, 0, 3, format);
  else
    for (long first = 0; first < inputs; first += TILE_INPUTS) {
      const long depth = MIN(TILE_INPUTS, inputs - first);
      widen_and_multiply(p, x, column, first, first + depth, sums, tile, FIRST_ROWS, format);
      multiply_rows(x + FIRST_ROWS * inputs + first, inputs, tile, depth, sums + FIRST_ROWS * VECTORS, rows - FIRST_ROWS);
    }
  store_sums(p, row, column, sums, rows, VECTORS);
}

static void strip_of_e4m3(const void *p, long task) { multiply_strip(p, task, E4M3); }
static void strip_of_int4(const void *p, long task) { multiply_strip(p, task, INT4); }
static void strip_of_e2m1(const void *p, long task) { multiply_strip(p, task, E2M1); }

void linear_quantised(const product *p) {
  task_function *const run = p->format == E4M3 ? strip_of_e4m3 : p->format == INT4 ? strip_of_int4 : strip_of_e2m1;
  run_tasks(run, p, PARTS_OF(p->rows, TASK_ROWS) * PARTS_OF(p->outputs, STRIP));
}
