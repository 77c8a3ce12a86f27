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
#define LANES 16
#define TILE_ROWS 8 /* more would fit the vector registers, but not their rows' addresses */
#define BYTE_OFFSET 128
#include "layer.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE bool any(ivec mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

INLINE vec load_f16(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)source));
}

INLINE ivec load_i8(const int8_t *source) {
    return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)source));
}

INLINE void store_low_bytes(int8_t *target, ivec x) {
    _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)x));
}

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
