#include "target.h"

#if defined(__x86_64__)
#include <immintrin.h>

EXPORT bool paceline_avx512_is_usable(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
}

BEGIN_TARGET("avx512f,avx512dq,fma")
#define ISA avx512
#define LANES 16
#define TILE_ROWS 8 /* more would fit the vector registers, but not their rows' addresses */
#include "layer.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE bool any(ivec mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

INLINE vec load_f16(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)source));
}

INLINE vec load_i16(const int16_t *source) {
    __m512i wide = _mm512_cvtepi16_epi32(_mm256_loadu_si256((const void *)source));
    return __builtin_convertvector((ivec)wide, vec);
}

#include "../kernels/all.h"
END_TARGET
#endif
