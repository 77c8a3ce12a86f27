/* AVX-512 without VNNI, as on Skylake servers. */
#include "target.h"

#if defined(__x86_64__)
#include <immintrin.h>

EXPORT bool paceline_avx512bw_is_usable(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw");
}

BEGIN_TARGET("avx512f,avx512dq,avx512bw,fma")
#define ISA avx512bw
#define BYTE_OFFSET 0
#define NARROW_NIBBLE_SUMS 1
#include "avx512.h"

/* Keeps a sum in its place in the order: GCC would do all the products first, and spill them. */
INLINE ivec in_order(__m512i sum) {
#ifndef SIMDE_NO_NATIVE /* an emulated vector fits no register */
    __asm__ volatile("" : "+v"(sum));
#endif
    return (ivec)sum;
}

INLINE ivec dot_nibbles(ivec sums, ivec weights, ivec x) {
    __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
    return in_order(_mm512_add_epi16((__m512i)sums, pairs));
}

INLINE ivec widen_sums(ivec sums) {
    return (ivec)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

/* The weights' signs move to `x`. Sums of two products then fit in 16 bits. */
INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x) {
    __m512i w = (__m512i)weights, bytes = (__m512i)x;
    bytes = _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(w), _mm512_setzero_si512(), bytes);
    __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), bytes);
    return in_order((__m512i)(sums + widen_sums((ivec)pairs)));
}

INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x) {
    return (ivec)((uvec)sums + (uvec)_mm512_madd_epi16((__m512i)weights, _mm512_set1_epi32(x)));
}

#include "../kernels/all.h"
END_TARGET
#endif
