// Attention that reads keys and values in place in the pool.
#include "native.h"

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

// A vector's lanes are queries, so keys and values need no packing and the softmax no shuffles.
// VECTORS × STRIP sums fill the registers.
enum { VECTORS = LANES == 16 ? 4 : 3, COLUMNS = VECTORS * LANES, STRIP = 4, KEY_BLOCK = 64 };
typedef union __attribute__((aligned(4 * LANES))) { floats vectors[VECTORS]; float at[COLUMNS]; } columns;

INLINE void score_strip(const columns *queries, const float *const *keys, long ahead, columns *scores, long dim) {
  floats sums[STRIP][VECTORS] = {0};
  for (long i = 0; i < dim; i++)
    for (int key = 0; key < STRIP; key++)
      for (int v = 0; v < VECTORS; v++) sums[key][v] += queries[i].vectors[v] * keys[key][i];
  for (int key = 0; key < STRIP; key++) {
    for (int v = 0; v < VECTORS; v++) scores[key].vectors[v] = sums[key][v];
    for (long i = 0; i < dim; i += 16) {
      __builtin_prefetch(keys[key + 2 * STRIP] + i);
      __builtin_prefetch(keys[key] + ahead + i, 0, 2);
    }
  }
}

INLINE void value_strip(const columns *weights, const float *const *keys, long count, long offset, const columns *fade,
                        columns *result, const int width) {
  floats sums[STRIP][VECTORS] = {0};
  for (long key = 0; key < count; key++)
    for (int i = 0; i < width; i++)
      for (int v = 0; v < VECTORS; v++) sums[i][v] += weights[key].vectors[v] * keys[key][offset + i];
  for (int i = 0; i < width; i++)
    for (int v = 0; v < VECTORS; v++) result[i].vectors[v] = result[i].vectors[v] * fade->vectors[v] + sums[i][v];
}

// Zero where the true value is so small that products with it would be subnormal, and slow.
INLINE float weight_of(float x) { return x < -60.0f ? 0.0f : fast_exp(x); }

// The queries of one sequence. Query r attends to slots[first_keys[r]] to slots[key_stops[r] - 1].
void attend_sequence(const float *queries, const float *kv, const int64_t *slots, const int64_t *first_keys,
                     const int64_t *key_stops, float *out, long rows, long heads, long kv_heads, long dim,
                     long slot_stride, float scale) {
  const long group = heads / kv_heads, blocks = (rows * group + COLUMNS - 1) / COLUMNS, to_values = kv_heads * dim;
#pragma omp parallel for schedule(dynamic)
  for (long task = 0; task < kv_heads * blocks; task++) {
    const long kv_head = task / blocks, first_column = (blocks - 1 - task % blocks) * COLUMNS;  // longest first
    columns query[dim], result[dim], weights[KEY_BLOCK], peak, total = {0}, fade;
    int first[COLUMNS], stop[COLUMNS];
    long address[COLUMNS];
    for (long c = 0; c < COLUMNS; c++) {  // spare columns repeat the last
      const long column = MIN(first_column + c, rows * group - 1), row = column / group;
      address[c] = (row * heads + kv_head * group + column % group) * dim;
      first[c] = first_keys[row], stop[c] = key_stops[row], peak.at[c] = -1e30f;
      for (long i = 0; i < dim; i++) query[i].at[c] = queries[address[c] + i] * scale;
    }
    memset(result, 0, sizeof result);
    const long end = stop[COLUMNS - 1];
    for (long start = first[0]; start < end; start += KEY_BLOCK) {
      const long count = MIN(KEY_BLOCK, end - start);
      const float *keys[KEY_BLOCK + 2 * STRIP];
      for (long key = 0; key < KEY_BLOCK + 2 * STRIP; key++)
        keys[key] = kv + slots[MIN(start + key, end - 1)] * slot_stride + kv_head * dim;
      for (long key = 0; key < count; key += STRIP) score_strip(query, keys + key, to_values, weights + key, dim);
      if (start < first[COLUMNS - 1] || start + count > stop[0])
        for (int key = 0, at = start; key < count; key++, at++)
          for (int c = 0; c < COLUMNS; c++)
            weights[key].at[c] = (at < first[c]) | (at >= stop[c]) ? -INFINITY : weights[key].at[c];
      columns before = peak;
      for (long key = 0; key < count; key++)
#pragma omp simd
        for (int c = 0; c < COLUMNS; c++) peak.at[c] = weights[key].at[c] > peak.at[c] ? weights[key].at[c] : peak.at[c];
#pragma omp simd
      for (int c = 0; c < COLUMNS; c++) total.at[c] *= fade.at[c] = weight_of(before.at[c] - peak.at[c]);
      for (long key = 0; key < count; key++)
#pragma omp simd
        for (int c = 0; c < COLUMNS; c++) total.at[c] += weights[key].at[c] = weight_of(weights[key].at[c] - peak.at[c]);
      long i = 0;
      for (; i + STRIP <= dim; i += STRIP) value_strip(weights, keys, count, to_values + i, &fade, result + i, STRIP);
      for (; i < dim; i++) value_strip(weights, keys, count, to_values + i, &fade, result + i, 1);
    }
    for (long c = 0; c < COLUMNS; c++)
      for (long i = 0; i < dim; i++) out[address[c] + i] = result[i].at[c] / total.at[c];
  }
}
