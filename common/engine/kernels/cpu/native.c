// CPU kernels where torch's operators leave the most on the table. native.py compiles and calls them.
// All arithmetic is float32; weights are read as the bfloat16 that checkpoints hold.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#ifdef __AVX512F__
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

// Weights are [outputs / PANEL][inputs / 2][PANEL] words, each the weights of two neighbouring inputs.
// Outputs are padded to two panels, and inputs are a multiple of DEPTH.
enum { PANEL = 16, DEPTH = 32, ROW_BLOCK = 4, PREFETCH_WORDS = 1024 };
// Below this many elements, waking a second thread costs more than it saves.
enum { PARALLEL_ELEMENTS = 1 << 15 };

// exp(x) for x <= 88, within two units of the last place. Unlike expf, it vectorises.
INLINE float fast_exp(float x) {
  x = x < -87.0f ? -87.0f : x;
  union { float value; uint32_t bits; } rounded = {x * 1.44269504f + 12582912.0f};  // 1.5 * 2^23
  float n = rounded.value - 12582912.0f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1.0f / 5040;
  series = (((series * r + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
  rounded.bits = (rounded.bits + 127) << 23;
  return (((series * r + 0.5f) * r + 1.0f) * r + 1.0f) * rounded.value;
}

INLINE float dot(const float *a, const float *b, long count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (long i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

INLINE void panel_rows(const float *x, const uint32_t *panel, float *out, long inputs, long outputs, long width,
                       const int rows) {
  for (long lane = 0; lane < width; lane += LANES) {
    floats even[ROW_BLOCK] = {0}, odd[ROW_BLOCK] = {0};
    for (long pair = 0; pair < inputs / 2; pair++) {
      const uint32_t *at = panel + pair * PANEL + lane;
      __builtin_prefetch(at + PREFETCH_WORDS, 0, 2);
      words both = *(const words *)at;
      for (int row = 0; row < rows; row++) {
        even[row] += (floats)(both << 16) * x[row * inputs + 2 * pair];
        odd[row] += (floats)(both & 0xFFFF0000) * x[row * inputs + 2 * pair + 1];
      }
    }
    for (int row = 0; row < rows; row++) {
      floats sum = even[row] + odd[row];
      memcpy(out + row * outputs + lane, &sum, 4 * MIN(LANES, width - lane));
    }
  }
}

// Reads each weight from memory once, which is all that a product with few rows waits for.
void linear_vectors(const float *x, const uint32_t *weights, float *out, long rows, long inputs, long outputs) {
#pragma omp parallel for schedule(guided, 2)
  for (long column = 0; column < outputs; column += PANEL) {
    const uint32_t *panel = weights + column * inputs / 2;
    long width = MIN(PANEL, outputs - column), row = 0;
    for (; row + ROW_BLOCK <= rows; row += ROW_BLOCK)
      panel_rows(x + row * inputs, panel, out + row * outputs + column, inputs, outputs, width, ROW_BLOCK);
    for (; row < rows; row++)
      panel_rows(x + row * inputs, panel, out + row * outputs + column, inputs, outputs, width, 1);
  }
}

#if defined(__AMX_BF16__) && defined(__linux__)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { TILE_ROWS = 16, TILE = TILE_ROWS * DEPTH, PARTS = 3, CACHED_BYTES = 1 << 20 };

int has_tiles(void) { return syscall(SYS_arch_prctl, 0x1023 /* ask for */, 18 /* tile registers */) == 0; }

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

// Up to 32 rows times two panels. It prefetches `ahead`, a part of the next two panels.
static void tile_block(const uint16_t *x, const uint32_t *panels, float *out, long rows, long width, long inputs,
                       long outputs, const char *ahead, long ahead_lines) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (long k = 0; k < inputs; k += DEPTH) {
    _tile_loadd(4, panels + k / 2 * PANEL, 64);
    _tile_loadd(5, panels + (inputs + k) / 2 * PANEL, 64);
    for (int part = 0; part < PARTS; part++, x += TILE) {
      _tile_stream_loadd(6, x, 64);
      _tile_dpbf16ps(0, 6, 4);
      _tile_dpbf16ps(1, 6, 5);
      if (rows <= TILE_ROWS) continue;
      _tile_stream_loadd(7, x + PARTS * TILE_ROWS * inputs, 64);
      _tile_dpbf16ps(2, 7, 4);
      _tile_dpbf16ps(3, 7, 5);
    }
    for (long line = 0; line < ahead_lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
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

// A float32 product on the bfloat16 matrix unit: each partial product is exact, and sums are float32.
// `scratch` holds the split rows: 6 bytes an element, with rows padded to TILE_ROWS.
void linear_tiles(const float *x, const uint32_t *weights, float *out, long rows, long inputs, long outputs,
                  uint16_t *scratch) {
  static const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
      1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  const long block = 2 * TILE_ROWS, blocks = (rows + block - 1) / block;
  const long fitting = CACHED_BYTES / (2 * PARTS * inputs * block) + 1, runs = (blocks + fitting - 1) / fitting;
  const long run = (blocks + runs - 1) / runs * block;  // rows that stay in cache while the weights pass
#pragma omp parallel
  {
    _tile_loadconfig(&shapes);
#pragma omp for
    for (long row = 0; row < rows; row += TILE_ROWS)
      split(x + row * inputs, scratch + row * PARTS * inputs, rows - row, inputs);
    for (long first = 0; first < rows; first += run) {
      const long stop = MIN(rows, first + run), count = (stop - first + block - 1) / block;
      const long lines = (DEPTH + count - 1) / count;
#pragma omp for schedule(guided) nowait
      for (long column = 0; column < outputs; column += 2 * PANEL) {
        const uint32_t *panels = weights + column * inputs / 2;
        const char *ahead = (const char *)(panels + PANEL * inputs);
        for (long row = first; row < stop; row += block, ahead += 64 * lines * inputs / DEPTH)
          tile_block(scratch + row * PARTS * inputs, panels, out + row * outputs + column, stop - row,
                     outputs - column, inputs, outputs, ahead, lines);
      }
    }
    _tile_release();
  }
}
#else
int has_tiles(void) { return 0; }
#endif

INLINE void rms_norm(const float *x, const float *weight, float *out, long size, float eps) {
  float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
  for (long i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

void add_norm(float *residual, const float *delta, const float *weight, float *out, long rows, long size, float eps) {
#pragma omp parallel for if (rows * size > PARALLEL_ELEMENTS)
  for (long at = 0; at < rows * size; at += size) {
    if (delta)
      for (long i = at; i < at + size; i++) residual[i] += delta[i];
    rms_norm(residual + at, weight, out + at, size, eps);
  }
}

void gate(const float *gate_up, float *out, long rows, long size) {
#pragma omp parallel for if (rows * size > PARALLEL_ELEMENTS)
  for (long row = 0; row < rows; row++) {
    const float *g = gate_up + 2 * row * size;
#pragma omp simd
    for (long i = 0; i < size; i++)
      out[row * size + i] = g[i] / (1 + fast_exp(g[i] < -87.0f ? 87.0f : -g[i])) * g[size + i];
  }
}

void rotate_and_store(float *qkv, const float *rotation, const float *norm_weight, float *kv, const int64_t *slots,
                      float *queries, long rows, long heads, long kv_heads, long dim, long slot_stride, float eps) {
#pragma omp parallel for if (rows * heads * dim > PARALLEL_ELEMENTS)
  for (long row = 0; row < rows; row++) {
    float *from = qkv + row * (heads + 2 * kv_heads) * dim, *stored = kv + slots[row] * slot_stride;
    const float *turn = rotation + row * dim;
    for (long head = 0; head < heads + kv_heads; head++, from += dim) {
      float *restrict to = head < heads ? queries + (row * heads + head) * dim : stored + (head - heads) * dim;
      if (norm_weight) rms_norm(from, norm_weight + head * dim, from, dim, eps);
      for (long i = 0; i < dim; i += 2) {
        to[i] = from[i] * turn[i] - from[i + 1] * turn[i + 1];
        to[i + 1] = from[i] * turn[i + 1] + from[i + 1] * turn[i];
      }
    }
    memcpy(stored + kv_heads * dim, from, 4 * kv_heads * dim);
  }
}

// Query r attends to slots[starts[r]] to slots[starts[r + 1] - 1], in place in the pool.
// `scores` has room for `heads` floats for each of those slots.
void attend_each(const float *queries, const float *kv, const int64_t *slots, const int64_t *starts, float *scores,
                 float *out, long rows, long heads, long kv_heads, long dim, long slot_stride, float scale) {
  const long group = heads / kv_heads;
#pragma omp parallel for schedule(dynamic)
  for (long task = 0; task < rows * kv_heads; task++) {
    const long row = task / kv_heads, kv_head = task % kv_heads, count = starts[row + 1] - starts[row];
    const int64_t *seen = slots + starts[row];
    const float *query = queries + task * group * dim, *keys = kv + kv_head * dim, *values = keys + kv_heads * dim;
    float *weights = scores + starts[row] * heads + kv_head * group * count;
    float *restrict result = out + task * group * dim;
    for (long key = 0; key < count; key++) {
      for (long i = 0; i < dim; i += 16) {
        __builtin_prefetch(keys + seen[MIN(key + 8, count - 1)] * slot_stride + i);
        __builtin_prefetch(values + seen[key] * slot_stride + i, 0, 2);
      }
      for (long head = 0; head < group; head++)
        weights[head * count + key] = scale * dot(query + head * dim, keys + seen[key] * slot_stride, dim);
    }
    for (float *w = weights; w < weights + group * count; w += count) {
      float peak = -INFINITY, total = 0;
      for (long key = 0; key < count; key++) peak = w[key] > peak ? w[key] : peak;
#pragma omp simd reduction(+ : total)
      for (long key = 0; key < count; key++) total += w[key] = fast_exp(w[key] - peak);
      for (long key = 0; key < count; key++) w[key] /= total;
    }
    memset(result, 0, 4 * group * dim);
    for (long key = 0; key < count; key++)
      for (long head = 0; head < group; head++) {
        const float weight = weights[head * count + key], *value = values + seen[key] * slot_stride;
#pragma omp simd
        for (long i = 0; i < dim; i++) result[head * dim + i] += weight * value[i];
      }
  }
}
