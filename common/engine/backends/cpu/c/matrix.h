// Weight matrices, as gemm.py packs them.
#include "native.h"

// A matrix is [outputs / PANEL][inputs][PANEL], with zeros that pad outputs to four panels and inputs to DEPTH.
// In bfloat16 it is [outputs / PANEL][inputs / 2][PANEL][2], as AMX wants it: a word holds two neighbouring inputs.
enum { PANEL = 16, DEPTH = 32 };
// Quantised codes lie likewise, with two inputs together in E4M3 and eight in the formats of four bits.
// Their scales are [outputs / PANEL][inputs / block_inputs][PANEL / block_outputs], in a float's format or E8M0.
// ROUNDING is BFLOAT16, in a product that first rounds x to bfloat16 too. Its element is a word: a pair of inputs.
enum { BFLOAT16, FLOAT16, FLOAT32, E4M3, INT4, E2M1, E8M0, ROUNDING };
#define ELEMENT_BYTES(format) ((format) == FLOAT32 || (format) == ROUNDING ? 4 : 2)

// out = x · weightsᵀ + bias. The bias may be null. `scratch` is given only for AMX and for ROUNDING.
typedef struct {
  const float *x;
  const char *weights;
  const float *bias;
  float *out;
  uint16_t *scratch;
  long format, rows, inputs, outputs;
  const char *scales;  // null unless it is quantised
  long scale_format, block_outputs, block_inputs;
} product;

// Set once `has_amx` has said yes.
extern int amx_granted;
void linear_amx(const product *p);
void linear_quantised(const product *p);
// Writes [rows][vectors] sums, plus their biases, but none past the last column.
void store_sums(const product *p, long row, long column, const floats *sums, long rows, long vectors);

// To the nearest bfloat16, or the even one of two. Adding to a NaN could carry into its sign, and leave a zero.
INLINE uint16_t to_bfloat16(float x) {
  const uint32_t bits = (word){x}.bits;
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

INLINE float from_float16(uint16_t half) {
  const word magnitude = {.bits = (half & 0x7FFF) << 13};
  const float value = (half & 0x7C00) == 0x7C00 ? (half & 0x3FF ? NAN : INFINITY) : magnitude.value * 0x1p112f;
  return half & 0x8000 ? -value : value;
}

INLINE floats from_float16s(const uint16_t *from) {
#ifdef X86
  return X86(cvtph_ps)(*(const halves *)from);
#else
  floats wide;
  for (int i = 0; i < LANES; i++) wide[i] = from_float16(from[i]);
  return wide;
#endif
}

// `column` is the first of a panel, or lies in the first panel of a strip.
INLINE const char *weights_of(const product *p, long column, const int format) {
  return p->weights + column / PANEL * PANEL * p->inputs * ELEMENT_BYTES(format) +
         column % PANEL * (format == FLOAT16 ? 2 : 4);
}

// A block of DEPTH inputs is taken in two halves. In bfloat16 those are its even inputs and its odd ones.
INLINE long input_at(int half, long k, const int format) {
  return format == BFLOAT16 ? 2 * k + half : DEPTH / 2 * half + k;
}

INLINE floats widen(const char *block, int half, long k, const int format) {
  if (ELEMENT_BYTES(format) == 4) return *(const floats *)(block + input_at(half, k, format) * 4 * PANEL);
  if (format == FLOAT16) return from_float16s((const uint16_t *)block + input_at(half, k, format) * PANEL);
  const words pairs = *(const words *)(block + k * 4 * PANEL);
  return (floats)(half ? pairs & 0xFFFF0000 : pairs << 16);
}
