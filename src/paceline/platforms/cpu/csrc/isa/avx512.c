#include "target.h"

#if defined(__x86_64__)
#include <immintrin.h>

EXPORT bool paceline_avx512_is_usable(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
}

#if defined(__clang__) || __GNUC__ >= 10
/* Only BFLOAT16_TWINS weights reach the instruction, so the other kernels run without it. */
EXPORT bool paceline_avx512_has_bfloat16_dot(void) { return __builtin_cpu_supports("avx512bf16"); }
#define NATIVE_BFLOAT16_DOT
BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vnni,avx512bf16,fma")
#else
BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vnni,fma")
#endif
#define ISA avx512
#define BYTE_OFFSET 128
#include "avx512.h"

INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
}

INLINE ivec dot_nibbles(ivec sums, ivec weights, ivec x) { return dot_bytes(sums, weights, x); }

INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x) {
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(x));
}

#ifdef NATIVE_BFLOAT16_DOT
INLINE vec dot_bfloat16s(vec sums, uvec weights, uvec x) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)x);
}
#endif

#include "../kernels/all.h"
END_TARGET
#endif
