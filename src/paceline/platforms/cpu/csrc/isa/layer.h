/* The vector layer. A file in this folder defines
 *
 *   ISA          its name, which goes into every kernel's symbol
 *   LANES        floats in a vector, at most 16
 *   TILE_ROWS    rows of two vectors that fit in registers as accumulators, at most 12
 *   BYTE_OFFSET  128 if `dot_bytes` takes unsigned weights, and 0 if signed
 *   NARROW_NIBBLE_SUMS   1, only if its `dot_nibbles` sums in 16 bits
 *   NATIVE_BFLOAT16_DOT  only if it has a `dot_bfloat16s` of its own
 *
 * includes this file, defines the functions declared below, and includes kernels/all.h.
 * All other arithmetic is the compiler's vector extension. */
#pragma once

#include "../call.h"

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES))); /* also a comparison's result */
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE vec splat(float x);
INLINE vec multiply_add(vec a, vec b, vec c); /* a * b + c */
INLINE vec maximum(vec a, vec b);             /* either one, where one is NaN */
INLINE bool any(ivec mask);
INLINE vec load_f16(const uint16_t *source);
INLINE ivec load_i8(const int8_t *source); /* 2 * LANES of them, widened to 16 bits */
INLINE void store_low_bytes(int8_t *target, ivec x);

/* Replaces each byte, which is from 0 to 15, with that entry of the table. */
INLINE ivec look_up(const int8_t table[16], ivec bytes);

/* Each lane of `sums`, plus the products of that lane's four bytes in `weights` and in `x`. The
 * bytes of `x` are signed, and never -128. For `dot_nibbles`, the weights are from 0 to 63. */
INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x);
INLINE ivec dot_nibbles(ivec sums, ivec weights, ivec x);

/* Narrow sums are two halves in each lane, of its first two bytes and of its last two. They wrap
 * around, and have room for eight calls with weights up to 15. `widen_sums` makes them whole, and
 * `scale_sums` also multiplies them by what `spread_byte` makes of one signed byte of each lane. */
#ifdef NARROW_NIBBLE_SUMS
INLINE ivec widen_sums(ivec sums);
INLINE ivec spread_byte(uvec words, int byte);
INLINE ivec scale_sums(ivec sums, ivec factors);
#else
#define NARROW_NIBBLE_SUMS 0
INLINE ivec widen_sums(ivec sums) { return sums; }
INLINE ivec spread_byte(uvec words, int byte) { return (ivec)(words << (24 - 8 * byte)) >> 24; }
INLINE ivec scale_sums(ivec sums, ivec factors) { return sums * factors; }
#endif

/* Likewise for two signed 16-bit halves, with one `x` for all lanes. Sums wrap around. */
INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x);

/* Likewise for two bfloat16 halves. */
#ifdef NATIVE_BFLOAT16_DOT
INLINE vec dot_bfloat16s(vec sums, uvec weights, uvec x);
#else
INLINE vec dot_bfloat16s(vec sums, uvec weights, uvec x) {
    sums = multiply_add((vec)(weights & 0xFFFF0000), (vec)(x & 0xFFFF0000), sums);
    return multiply_add((vec)(weights << 16), (vec)(x << 16), sums);
}
#endif

/* Keeps a sum in its place in the order: GCC would do all the products first, and spill them. */
INLINE ivec in_order(ivec sum) {
#if defined(__x86_64__) && LANES > 4 &&                                                            \
    !defined(SIMDE_NO_NATIVE) /* emulated, it fits no register */
    __asm__ volatile("" : "+v"(sum));
#endif
    return sum;
}
