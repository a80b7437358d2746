// Paged attention. Its two kernels give the same bits, because both compute exactly this:
//
// 1. Keys come in blocks that start at multiples of KEY_BLOCK. A score is one chain of multiply-adds over the
//    components of the scaled query. The scale makes it a power of two, which is cheaper than a power of e.
// 2. A block has a softmax of its own: weights relative to its peak, and their sums in the order of the keys.
// 3. Blocks are merged in order. One that a query cannot see changes nothing. A head's sink comes before them all.
#include "native.h"

enum { KEY_BLOCK = 64 };
#define NO_PEAK -1e30f

// The arrays are a Visibility's. A slot has its keys first, and its values `to_values` further on.
// `sinks` may be null.
typedef struct {
  const float *queries, *kv, *sinks;
  float *out;
  const int64_t *first_keys, *key_stops, *table_starts, *pages;
  long rows, page_tokens, heads, kv_heads, dim, slot_stride, to_values;
  double scale, cap;
} attention;

// Returns 0, having done nothing, if the heads' size does not suit it or memory is short.
int attend_one_query(const attention *p);

// 2^x for x <= 0, within two units of the last place. Zero where products with it would be subnormal, and slow.
INLINE float power_of_two(float x) {
  const word rounded = {x + 12582912.0f};  // 1.5 * 2^23
  const float r = x - (rounded.value - 12582912.0f);
  const float tail = FMA(FMA(0.00132647273f, r, 0.00967151299f), r, 0.0555073358f);
  word power = {FMA(FMA(FMA(tail, r, 0.240222424f), r, 0.693147004f), r, 1.0f)};
  power.bits += (uint32_t)rounded.bits << 23;
  return x < -86.0f ? 0.0f : power.value;
}

// A query's softmax before its first block. A sink is a key with a fixed score, and a value of zero.
INLINE void begin_softmax(float *peak, float *total, const float *sinks, long head) {
  *peak = sinks ? sinks[head] * (float)M_LOG2E : NO_PEAK, *total = sinks ? 1 : 0;
}

// Takes a block into a query's softmax. The sums so far must then be scaled by `fade`, and the block's by `gain`.
INLINE void merge_block(float *peak, float *total, float block_peak, float block_total, float *fade, float *gain) {
  const float higher = MAX(block_peak, *peak);
  *fade = power_of_two(*peak - higher), *gain = power_of_two(block_peak - higher);
  *total = FMA(*total, *fade, block_total * *gain), *peak = higher;
}

#define FOUR_LANES(f, size, i) f(size, i), f(size, i + 1), f(size, i + 2), f(size, i + 3)
#if LANES == 4
#define EACH_LANE(f, size) FOUR_LANES(f, size, 0)
#elif LANES == 8
#define EACH_LANE(f, size) FOUR_LANES(f, size, 0), FOUR_LANES(f, size, 4)
#else
#define EACH_LANE(f, size) \
  FOUR_LANES(f, size, 0), FOUR_LANES(f, size, 4), FOUR_LANES(f, size, 8), FOUR_LANES(f, size, 12)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif
#define UPPER_ROW(size, i) ((i) & (size) ? LANES + (i) - (size) : (i))
#define LOWER_ROW(size, i) ((i) & (size) ? LANES + (i) : (i) + (size))
// In each square of 2 × `size` lanes and rows, swaps the two quarters that are off the diagonal.
#define SWAP_QUARTERS(square, size) \
  _Pragma("GCC unroll 16") for (int row = 0; row < LANES; row++) if (!(row & size)) { \
    const floats a = square[row], b = square[row + size]; \
    square[row] = SHUFFLE(a, b, EACH_LANE(UPPER_ROW, size)); \
    square[row + size] = SHUFFLE(a, b, EACH_LANE(LOWER_ROW, size)); \
  }

INLINE void transpose(floats square[LANES]) {
#if LANES > 8
  SWAP_QUARTERS(square, 8)
#endif
#if LANES > 4
  SWAP_QUARTERS(square, 4)
#endif
  SWAP_QUARTERS(square, 2)
  SWAP_QUARTERS(square, 1)
}
