// Matrix products on Intel's tile unit.
#include "matrix.h"

int amx_granted;

#if defined(__AMX_BF16__) && defined(__AVX512F__) && defined(__linux__) && LANES == 16
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { TILE_ROWS = 16, BLOCK_ROWS = 2 * TILE_ROWS, TILE = TILE_ROWS * DEPTH, PARTS = 3, CACHED_BYTES = 1 << 20 };

int has_amx(void) { return amx_granted = syscall(SYS_arch_prctl, 0x1023 /* ask for */, 18 /* tile registers */) == 0; }

// A float32 is exactly the sum of three bfloat16, of 8 significant bits each.
// Writes TILE_ROWS rows as [inputs / DEPTH][PARTS] tiles.
static void split(const float *x, uint16_t *tiles, long rows, long inputs) {
  if (rows < TILE_ROWS) memset(tiles, 0, 2 * PARTS * TILE_ROWS * inputs);
  for (long row = 0; row < MIN(rows, TILE_ROWS); row++)
    for (long k = 0; k < inputs; k += LANES) {
      floats rest = *(const floats *)(x + row * inputs + k);
      for (int part = 0; part < PARTS; part++) {
        uint16_t *to = tiles + (k / DEPTH * PARTS + part) * TILE + row * DEPTH + k % DEPTH;
        _mm256_storeu_si256((__m256i *)to, _mm512_cvtepi32_epi16((__m512i)((words)rest >> 16)));
        rest -= (floats)((words)rest & 0xFFFF0000);
      }
    }
}

// The same with one part, which is all that ROUNDING keeps.
static void round_rows(const float *x, uint16_t *tiles, long rows, long inputs) {
  if (rows < TILE_ROWS) memset(tiles, 0, 2 * TILE_ROWS * inputs);
  for (long row = 0; row < MIN(rows, TILE_ROWS); row++)
    for (long k = 0; k < inputs; k += DEPTH)
      for (int i = 0; i < DEPTH; i++) tiles[k * TILE_ROWS + row * DEPTH + i] = to_bfloat16(x[row * inputs + k + i]);
}

INLINE int parts_of(const product *p) { return p->format == ROUNDING ? 1 : PARTS; }

// The next two panels. Intel fetches only so far ahead within a page, so their lines are taken from STREAMS places.
enum { STREAMS = 4 };
typedef struct { const char *panels; unsigned long stream_bytes, line, pace; } cursor;

INLINE void prefetch(cursor *c) {
  for (const unsigned long stop = c->line + c->pace; c->line < stop; c->line++)
    __builtin_prefetch(c->panels + c->line % STREAMS * c->stream_bytes + c->line / STREAMS * 64, 0, 2);
}

// Up to 32 rows, in this many parts, times two panels.
INLINE void tile_block(const uint16_t *x, const uint32_t *panels, float *out, long rows, long width, long inputs,
                       long outputs, cursor *ahead, const int parts) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (long k = 0; k < inputs; k += DEPTH) {
    _tile_loadd(4, panels + k / 2 * PANEL, 64);
    _tile_loadd(5, panels + (inputs + k) / 2 * PANEL, 64);
    for (int part = 0; part < parts; part++, x += TILE) {
      _tile_stream_loadd(6, x, 64);
      _tile_dpbf16ps(0, 6, 4);
      _tile_dpbf16ps(1, 6, 5);
      prefetch(ahead);
      if (rows <= TILE_ROWS) continue;
      _tile_stream_loadd(7, x + parts * TILE_ROWS * inputs, 64);
      _tile_dpbf16ps(2, 7, 4);
      _tile_dpbf16ps(3, 7, 5);
    }
  }
  float sums[2 * TILE_ROWS][2 * PANEL] __attribute__((aligned(64)));
  _tile_stored(0, &sums[0][0], 128);
  _tile_stored(1, &sums[0][PANEL], 128);
  _tile_stored(2, &sums[TILE_ROWS][0], 128);
  _tile_stored(3, &sums[TILE_ROWS][PANEL], 128);
  for (long row = 0; row < MIN(rows, 2 * TILE_ROWS); row++) {
    if (width >= 2 * PANEL) memcpy(out + row * outputs, sums[row], sizeof sums[row]);
    else memcpy(out + row * outputs, sums[row], 4 * width);
  }
}

// A run of rows stays in cache while the weights pass.
typedef struct { product whole; long run; } tiled_product;

static void split_task(const void *arguments, long task) {
  const product *p = arguments;
  const long row = task * TILE_ROWS;
  uint16_t *tiles = p->scratch + row * parts_of(p) * p->inputs;
  (p->format == ROUNDING ? round_rows : split)(p->x + row * p->inputs, tiles, p->rows - row, p->inputs);
}

INLINE void multiply(const void *arguments, long task, const int parts) {
  const product p = *(const product *)arguments;
  const long run = ((const tiled_product *)arguments)->run;
  const long strips = PARTS_OF(p.outputs, 2 * PANEL), column = task % strips * 2 * PANEL;
  const long first = task / strips * run, stop = MIN(p.rows, first + run);
  const long pace = PARTS_OF(DEPTH, parts * PARTS_OF(stop - first, BLOCK_ROWS));
  const uint32_t *panels = (const uint32_t *)p.weights + column * p.inputs / 2;
  cursor ahead = {(const char *)(panels + PANEL * p.inputs), 4 * PANEL * p.inputs / STREAMS, 0, pace};
  // Tiles of x and of sums are no higher than they must be, since a product takes a cycle for each row.
  const uint8_t high = MIN(TILE_ROWS, p.rows);
  const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
      1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {high, high, high, high, 16, 16, high, high}};
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));  // GCC's intrinsic declares that it reads only eight bytes
  for (long row = first; row < stop; row += BLOCK_ROWS)
    tile_block(p.scratch + row * parts * p.inputs, panels, p.out + row * p.outputs + column, stop - row,
               p.outputs - column, p.inputs, p.outputs, &ahead, parts);
  _tile_release();
  for (long row = first; p.bias && row < stop; row++)
    for (long i = column; i < MIN(p.outputs, column + 2 * PANEL); i++) p.out[row * p.outputs + i] += p.bias[i];
}

static void multiply_split(const void *arguments, long task) { multiply(arguments, task, PARTS); }
static void multiply_rounded(const void *arguments, long task) { multiply(arguments, task, 1); }

// Each partial product is exact, and sums are float32. With three parts, that is a float32 product.
// `scratch` holds the parts: 2 bytes each, with rows padded to TILE_ROWS.
void linear_amx(const product *p) {
  const long blocks = PARTS_OF(p->rows, BLOCK_ROWS);
  const long fitting = CACHED_BYTES / (2 * parts_of(p) * p->inputs * BLOCK_ROWS) + 1;
  const tiled_product tiled = {*p, PARTS_OF(blocks, PARTS_OF(blocks, fitting)) * BLOCK_ROWS};
  const long tasks = PARTS_OF(p->rows, tiled.run) * PARTS_OF(p->outputs, 2 * PANEL);
  run_tasks(split_task, p, PARTS_OF(p->rows, TILE_ROWS));
  run_tasks(p->format == ROUNDING ? multiply_rounded : multiply_split, &tiled, tasks);
}
#else
int has_amx(void) { return 0; }
void linear_amx(const product *p) {}
#endif
