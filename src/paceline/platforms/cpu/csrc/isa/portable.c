/* For any little-endian 64-bit processor: the compiler picks the instructions. */
#define ISA portable
#define LANES 4
#define TILE_ROWS 4
#include "layer.h"

EXPORT bool paceline_portable_is_usable(void) { return true; }

INLINE ivec widen(const int16_t *source) {
    int16_t __attribute__((vector_size(2 * LANES))) narrow;
    memcpy(&narrow, source, sizeof narrow);
    return __builtin_convertvector(narrow, ivec);
}

INLINE uvec pick(ivec mask, uvec yes, uvec no) { return ((uvec)mask & yes) | (~(uvec)mask & no); }

INLINE vec splat(float x) { return (vec){x, x, x, x}; }
INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec maximum(vec a, vec b) { return (vec)pick(a > b, (uvec)a, (uvec)b); }
INLINE bool any(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

enum { REBIAS = (127 - 15) << 23 }; /* between the two exponents, in a float's bits */

INLINE vec load_f16(const uint16_t *source) {
    ivec half = widen((const int16_t *)source), magnitude = half & 0x7FFF;
    ivec normal = (magnitude << 13) + REBIAS + ((magnitude >= 0x7C00) & REBIAS);
    vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;
    return (vec)(pick(magnitude < 0x400, (uvec)subnormal, (uvec)normal) | (uvec)half >> 31 << 31);
}

INLINE vec load_i16(const int16_t *source) { return __builtin_convertvector(widen(source), vec); }

#include "../kernels/all.h"
