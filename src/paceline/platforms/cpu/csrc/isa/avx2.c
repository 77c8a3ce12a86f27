#include "target.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

EXPORT bool paceline_avx2_is_usable(void) {
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

BEGIN_TARGET("avx2,fma,f16c")
#define ISA avx2
#define LANES 8
#define TILE_ROWS 6
#include "layer.h"

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE bool any(ivec mask) { return _mm256_movemask_ps((vec)mask); }

INLINE vec load_f16(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source));
}

INLINE vec load_i16(const int16_t *source) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128((const void *)source)));
}

#include "../kernels/all.h"
END_TARGET
#endif
