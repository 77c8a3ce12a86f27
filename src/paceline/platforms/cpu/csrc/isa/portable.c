/* For any little-endian 64-bit processor: the compiler picks the instructions. */
#define ISA portable
#define LANES 4
#define TILE_ROWS 4
#define BYTE_OFFSET 0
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

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

INLINE ivec load_i8(const int8_t *source) {
    int8_t __attribute__((vector_size(2 * LANES))) narrow;
    memcpy(&narrow, source, sizeof narrow);
    return (ivec) __builtin_convertvector(narrow, Shorts);
}

INLINE void store_low_bytes(int8_t *target, ivec x) {
    for (int lane = 0; lane < LANES; lane++) target[lane] = x[lane];
}

INLINE ivec look_up(const int8_t table[16], ivec bytes) {
    int8_t each[4 * LANES];
    memcpy(each, &bytes, sizeof each);
    for (int i = 0; i < 4 * LANES; i++) each[i] = table[each[i]];
    memcpy(&bytes, each, sizeof each);
    return bytes;
}

INLINE Shorts even_bytes(ivec x) { return (Shorts)((uvec)x << 8) >> 8; }
INLINE Shorts odd_bytes(ivec x) { return (Shorts)x >> 8; }

INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x) {
    ivec pairs = (ivec)(even_bytes(weights) * even_bytes(x) + odd_bytes(weights) * odd_bytes(x));
    return sums + (pairs >> 16) + ((ivec)((uvec)pairs << 16) >> 16);
}

INLINE ivec dot_nibbles(ivec sums, ivec weights, ivec x) { return dot_bytes(sums, weights, x); }

INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x) {
    ivec low = (ivec)((uvec)weights << 16) >> 16, high = weights >> 16;
    return (ivec)((uvec)sums + (uvec)(low * (int16_t)x) + (uvec)(high * (x >> 16)));
}

#include "../kernels/all.h"
