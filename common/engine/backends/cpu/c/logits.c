// Reduces rows of logits, each while it is in a core's cache.
#include "native.h"

enum { ID_GROUP = 64, SUM_BLOCK = 1024 };

INLINE int rank_of(const float *x, long target, long size) {
  const float own = x[target];
  int ahead = 0;
  for (long i = 0; i < target; i++) ahead += x[i] >= own;
  for (long i = target; i < size; i++) ahead += x[i] > own;
  return ahead + 1;
}

typedef struct { float *logits; long rows, size; double cap; } capping;

static void cap_row(const void *arguments, long row) {
  const capping p = *(const capping *)arguments;
#pragma omp simd
  for (long i = row * p.size; i < (row + 1) * p.size; i++) p.logits[i] = soft_cap(p.logits[i], p.cap);
}

void cap_logits(const capping *p) { run_tasks(cap_row, p, p->rows); }

// The results are those of a RowSummary. `ranks` may be null.
typedef struct {
  const float *logits;
  const int64_t *targets;
  float *peaks, *log_sums, *group_peaks, *entropies;
  int32_t *ranks;
  long rows, size;
} summary;

static void summarise_row(const void *arguments, long row) {
  const summary p = *(const summary *)arguments;
  const long size = p.size, groups = PARTS_OF(size, ID_GROUP), whole = size / ID_GROUP;
  const float *x = p.logits + row * size;
  float *of_group = p.group_peaks + row * groups;
  for (long group = 0; group < whole; group++) of_group[group] = peak_of(x + group * ID_GROUP, ID_GROUP);
  if (whole < groups) of_group[whole] = peak_of(x + whole * ID_GROUP, size % ID_GROUP);
  const float peak = p.peaks[row] = peak_of(of_group, groups);
  double total = 0, weighted = 0;  // in one float32, many small terms would vanish beside the peak's 1
  for (long first = 0; first < size; first += SUM_BLOCK) {
    float sum = 0, weighted_sum = 0;
#pragma omp simd reduction(+ : sum, weighted_sum)
    for (long i = first; i < MIN(size, first + SUM_BLOCK); i++) {
      const float shifted = x[i] - peak < -60.0f ? -60.0f : x[i] - peak, weight = fast_exp(shifted);
      sum += weight, weighted_sum += weight * shifted;
    }
    total += sum, weighted += weighted_sum;
  }
  p.log_sums[row] = log(total), p.entropies[row] = log(total) - weighted / total;
  if (p.ranks) p.ranks[row] = rank_of(x, p.targets[row], size);
}

void summarise(const summary *p) { run_tasks(summarise_row, p, p->rows); }

// Sorts by value, and then by falling id. Adding zero makes -0.0 equal 0.0.
INLINE int64_t order_of(float value, long id) { return ordered((word){value + 0.0f}.bits) * (1LL << 32) - id; }

// Puts `order` in place of the heap's smallest, which is at its root.
static void replace_root(int64_t *heap, long size, int64_t order) {
  long at = 0;
  for (long child = 1; child < size; at = child, child = 2 * at + 1) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (order <= heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = order;
}

typedef struct { const float *logits, *group_peaks; int64_t *ids; long rows, size, k; } selection;

static void select_in_row(const void *arguments, long row) {
  const selection p = *(const selection *)arguments;
  const float *x = p.logits + row * p.size, *of_group = p.group_peaks + row * PARTS_OF(p.size, ID_GROUP);
  int64_t *heap = p.ids + row * p.k;
  for (long at = 0; at < p.k; at++) heap[at] = INT64_MIN;
  for (long first = 0; first < p.size; first += ID_GROUP) {
    if (first >= p.k && order_of(of_group[first / ID_GROUP], first) < heap[0]) continue;
    for (long id = first; id < MIN(p.size, first + ID_GROUP); id++)
      if (order_of(x[id], id) > heap[0]) replace_root(heap, p.k, order_of(x[id], id));
  }
  for (long last = p.k - 1; last >= 0; last--) {
    const int64_t smallest = heap[0];
    replace_root(heap, last, heap[last]);
    heap[last] = (uint32_t)(0 - (uint64_t)smallest) % p.size;  // even a row of NaN gets ids that exist
  }
}

void top_ids(const selection *p) { run_tasks(select_in_row, p, p->rows); }

typedef struct { float *logits; const float *weights; const double *shares; long rows, size; } truncation;

// As the reference's `masses`. NaN has none.
INLINE int64_t mass_of(float weight) { return weight <= 1 ? (int64_t)(weight * 0x1p40f) : 0; }
// The best logit has the lowest key.
INLINE uint32_t key_of(float value) { return ordered((word){value + 0.0f}.bits) ^ 0x7FFFFFFF; }

// Finds the key of the last logit that stays, a digit at a time, from the mass under each value of that digit.
static void keep_share_of_row(const void *arguments, long row) {
  enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };
  const truncation p = *(const truncation *)arguments;
  if (p.shares[row] > 1) return;
  float *x = p.logits + row * p.size;
  const float *weights = p.weights + row * p.size;
  uint64_t last = 0;
  int64_t needed = 0;
  for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    int64_t histogram[DIGITS] = {0}, total = 0;
    last <<= DIGIT_BITS;
    for (long id = 0; id < p.size; id++) {
      const uint64_t digit = (key_of(x[id]) >> shift) - last;
      if (digit < DIGITS) histogram[digit] += mass_of(weights[id]), total += mass_of(weights[id]);
    }
    if (shift == 2 * DIGIT_BITS) needed = ceil(p.shares[row] * total);
    for (long digit = 0; digit < DIGITS - 1 && histogram[digit] < needed; last++) needed -= histogram[digit++];
  }
  for (long id = 0; id < p.size; id++)
    if (key_of(x[id]) == last) {
      if (needed <= 0) x[id] = -INFINITY;
      needed -= mass_of(weights[id]);
    }
  for (long id = 0; id < p.size; id++) x[id] = key_of(x[id]) > (uint32_t)last ? -INFINITY : x[id];
}

void keep_share(const truncation *p) { run_tasks(keep_share_of_row, p, p->rows); }
