/* For any little-endian 64-bit processor: the compiler picks the instructions. */
#define ISA portable
#define LANES 4
#define TILE_ROWS 4
#include "layer.h"

EXPORT bool paceline_portable_is_usable(void) { return true; }

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE uvec pick(ivec mask, uvec yes, uvec no) { return ((uvec)mask & yes) | (~(uvec)mask & no); }

INLINE vec splat(float x) { return (vec){x, x, x, x}; }
INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec maximum(vec a, vec b) { return (vec)pick(a > b, (uvec)a, (uvec)b); }
INLINE bool any(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

enum { REBIAS = (127 - 15) << 23 }; /* between the two exponents, in a float's bits */

INLINE vec load_f16(const uint16_t *source) {
    halves stored;
    memcpy(&stored, source, sizeof stored);
    ivec half = __builtin_convertvector(stored, ivec), magnitude = half & 0x7FFF;
    ivec normal = (magnitude << 13) + REBIAS + ((magnitude >= 0x7C00) & REBIAS);
    vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;
    return (vec)(pick(magnitude < 0x400, (uvec)subnormal, (uvec)normal) | (uvec)half >> 15 << 31);
}

INLINE void store_f16(uint16_t *target, vec x) {
    uvec bits = (uvec)x & 0x7FFFFFFF;
    uvec normal = (bits - REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13;
    uvec subnormal = (uvec)((vec)bits + 0.5f) - (uvec)splat(0.5f); /* 0.5's last bit is 2^-24 */
    uvec half = pick((vec)bits < 0x1p-14f, subnormal, normal) | (uvec)x >> 31 << 15;
    halves stored = __builtin_convertvector(half | ((uvec)(x != x) & 0x7E00), halves);
    memcpy(target, &stored, sizeof stored);
}

#include "../kernels/all.h"
