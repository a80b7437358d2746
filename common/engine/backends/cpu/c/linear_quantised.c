// Matrix products with quantised weights, which are widened in registers.
//
// A weight becomes its code times its scale, and then joins the same chain of multiply-adds as in linear.c. So a
// product has the bits of one with the multiplied-out float32 matrix, whatever the number of rows.
#include "matrix.h"

// A task is up to TASK_ROWS rows of one strip of columns. Its first FIRST_ROWS rows widen the weights. If there are
// more, they leave them in a tile of TILE_INPUTS inputs, which the others take from the cache, ROWS at a time.
enum { VECTORS = LANES == 16 ? 4 : 2, STRIP = VECTORS * LANES };
enum { FIRST_ROWS = 4, ROWS = 6, TASK_ROWS = FIRST_ROWS + 22 * ROWS, TILE_INPUTS = 128, LINE_BYTES = 64 };
// A single row takes a wider strip, or each multiply-add would wait for the one before.
enum { MOST_VECTORS = 4, ONE_ROW_STRIP = MOST_VECTORS * LANES };
#if defined(X86) && defined(__AVX2__)
#define HAS_AVX2
#endif
#define PER_BYTE(format) ((format) == E4M3 ? 1 : 2)

typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES), aligned(2)));

// A float of a few bits, without its sign. Its `magnitude` has `fraction` bits after the exponent.
INLINE floats from_minifloat(words magnitude, const int fraction, const int bias) {
  const floats normal = (floats)((magnitude << (23 - fraction)) + ((127 - bias) << 23));
  const words is_subnormal = (words)((integers)magnitude < 1 << fraction);
  return normal + (floats)((words)(normal - 2.0f / (1 << bias)) & is_subnormal);
}

// Two inputs of a panel become [2][PANEL] float16s. In those places, a code's bits are worth its value over 256.
INLINE void stage_e4m3(const char *codes, uint16_t *to) {
#ifdef HAS_AVX2
  // The multiplication picks one byte of each pair, and shifts it.
  const __m256i both = *(const __m256i_u *)codes, mask = _mm256_set1_epi16((int16_t)0xBF80);
  *(__m256i_u *)to = _mm256_maddubs_epi16(_mm256_set1_epi16(0x80), both) & mask;
  *(__m256i_u *)(to + PANEL) = _mm256_maddubs_epi16(_mm256_set1_epi16((int16_t)0x8000), both) & mask;
#else
  for (int k = 0; k < 2; k++)
    for (int i = 0; i < PANEL; i++) to[k * PANEL + i] = (int8_t)codes[2 * i + k] * 128 & 0xBF80;
#endif
}

INLINE floats from_staged(const uint16_t *staged) {
#ifdef X86
  return from_float16s(staged);
#else
  const words bits = __builtin_convertvector(*(const shorts *)staged, words);
  return (floats)((words)from_minifloat(bits >> 7 & 0x7F, 3, 15) | (bits << 16 & 0x80000000));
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
#ifdef HAS_AVX2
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
  if (p->scale_format == BFLOAT16)
    return (floats)((words)_mm512_cvtepu16_epi32(*(const halves *)(narrow + first)) << 16);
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

// For one input: `x` is the first row's, and `sums` is that row's vector.
INLINE void accumulate(floats wide, const float *x, long inputs, floats *sums, const int rows, const int vectors) {
#pragma GCC unroll 4
  for (int r = 0; r < rows; r++) sums[r * vectors] = vector_fma(wide, broadcast(x[r * inputs]), sums[r * vectors]);
}

// Adds the inputs from `first` to `stop` to [rows][vectors] sums. `tile` may be null.
INLINE void widen_and_multiply(const product *p, const float *x, long column, long first, long stop, floats *kept,
                               floats *restrict tile, const int rows, const int vectors, const int format) {
  const long inputs = p->inputs, blocks = PARTS_OF(inputs, p->block_inputs), panels = PARTS_OF(vectors * LANES, PANEL);
  const long panel_bytes = inputs * PANEL / PER_BYTE(format), ahead = panels * panel_bytes;
  const int run = format == E4M3 ? DEPTH : 8, run_bytes = run * PANEL / PER_BYTE(format);
  // A strip that is narrower than a panel begins inside one.
  const int skipped = vectors * LANES < PANEL ? column % PANEL : 0;
  const char *codes = p->weights + column / PANEL * panel_bytes + first / run * run_bytes;
  floats sums[FIRST_ROWS * VECTORS], scales[MOST_VECTORS];
  memcpy(sums, kept, rows * vectors * sizeof *sums);
  for (long input = first, block = first / p->block_inputs; input < stop; block++) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++)
      scales[v] = scales_of(p, column + v * LANES, block, blocks) * (format == E4M3 ? 256.0f : 1.0f);
#pragma GCC unroll 1
    for (const long end = MIN(stop, (block + 1) * p->block_inputs); input < end; input += run, codes += run_bytes) {
      for (int panel = 0; panel < panels; panel++)
        for (int at = 0; at < run_bytes; at += LINE_BYTES)
          __builtin_prefetch(codes + panel * panel_bytes + at + ahead, 0, 2);
      if (format == E4M3) {
        // Through memory, from where float16s are converted twice as fast as from registers.
        uint16_t staged[ONE_ROW_STRIP / PANEL][DEPTH * PANEL] __attribute__((aligned(64)));
        for (int panel = 0; panel < panels; panel++)
#pragma GCC unroll 16
          for (int at = 0; at < run_bytes; at += 2 * PANEL)
            stage_e4m3(codes + panel * panel_bytes + at, staged[panel] + at);
#pragma GCC unroll 1
        for (int k = 0; k < run; k++)
#pragma GCC unroll 4
          for (int v = 0; v < vectors; v++) {
            const uint16_t *own = staged[v * LANES / PANEL] + k * PANEL + v * LANES % PANEL + skipped;
            const floats wide = scales[v] * from_staged(own);
            if (tile) tile[(input - first + k) * vectors + v] = wide;
            accumulate(wide, x + input + k, inputs, sums + v, rows, vectors);
          }
      } else {
#pragma GCC unroll 8
        for (int k = 0; k < run; k++)
#pragma GCC unroll 4
          for (int v = 0; v < vectors; v++) {
            const char *own = codes + v * LANES / PANEL * panel_bytes + (v * LANES % PANEL + skipped) * 4;
            const floats wide = scales[v] * from_four_bits(own, k, format);
            if (tile) tile[(input - first + k) * vectors + v] = wide;
            accumulate(wide, x + input + k, inputs, sums + v, rows, vectors);
          }
      }
    }
  }
  memcpy(kept, sums, rows * vectors * sizeof *sums);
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

INLINE void multiply_one_row(const product *p, long column, const int format) {
  floats sums[MOST_VECTORS] = {0};
  widen_and_multiply(p, p->x, column, 0, p->inputs, sums, 0, 1, MOST_VECTORS, format);
  store_sums(p, 0, column, sums, 1, MOST_VECTORS);
}

INLINE void multiply_strip(const product *p, long task, const int format) {
  const long strips = PARTS_OF(p->outputs, STRIP), column = task % strips * STRIP, inputs = p->inputs;
  // Even parts, so that none is a single row.
  const long parts = PARTS_OF(p->rows, TASK_ROWS), part = task / strips;
  const long row = part * p->rows / parts, rows = (part + 1) * p->rows / parts - row;
  const float *x = p->x + row * inputs;
  floats sums[TASK_ROWS * VECTORS] __attribute__((aligned(64)));
  floats tile[TILE_INPUTS * VECTORS] __attribute__((aligned(64)));
  memset(sums, 0, rows * VECTORS * sizeof *sums);
  if (rows == 2) widen_and_multiply(p, x, column, 0, inputs, sums, 0, 2, VECTORS, format);
  else if (rows == 3) widen_and_multiply(p, x, column, 0, inputs, sums, 0, 3, VECTORS, format);
  else
    for (long first = 0; first < inputs; first += TILE_INPUTS) {
      const long depth = MIN(TILE_INPUTS, inputs - first);
      widen_and_multiply(p, x, column, first, first + depth, sums, tile, FIRST_ROWS, VECTORS, format);
      multiply_rows(x + FIRST_ROWS * inputs + first, inputs, tile, depth, sums + FIRST_ROWS * VECTORS,
                    rows - FIRST_ROWS);
    }
  store_sums(p, row, column, sums, rows, VECTORS);
}

#define TASKS_FOR(format) \
  static void one_row_##format(const void *p, long task) { multiply_one_row(p, task * ONE_ROW_STRIP, format); } \
  static void strip_##format(const void *p, long task) { multiply_strip(p, task, format); }
TASKS_FOR(E4M3)
TASKS_FOR(INT4)
TASKS_FOR(E2M1)

void linear_quantised(const product *p) {
  static task_function *const one_row[] = {one_row_E4M3, one_row_INT4, one_row_E2M1};
  static task_function *const strip[] = {strip_E4M3, strip_INT4, strip_E2M1};
  if (p->rows == 1) run_tasks(one_row[p->format - E4M3], p, PARTS_OF(p->outputs, ONE_ROW_STRIP));
  else run_tasks(strip[p->format - E4M3], p, PARTS_OF(p->rows, TASK_ROWS) * PARTS_OF(p->outputs, STRIP));
}
