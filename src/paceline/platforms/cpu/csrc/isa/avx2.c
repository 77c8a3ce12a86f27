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
#define BYTE_OFFSET 0
#define NARROW_NIBBLE_SUMS 1
#include "layer.h"

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE bool any(ivec mask) { return _mm256_movemask_ps((vec)mask); }

INLINE vec load_f16(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source));
}

INLINE ivec load_i8(const int8_t *source) {
    return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)source));
}

INLINE void store_low_bytes(int8_t *target, ivec x) {
    ivec packed = (ivec)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
    memcpy(target, (int32_t[]){packed[0], packed[4]}, LANES);
}

/* Keeps a sum in its place in the order: GCC would do all the products first, and spill them. */
INLINE ivec in_order(__m256i sum) {
    __asm__ volatile("" : "+x"(sum));
    return (ivec)sum;
}

INLINE ivec dot_nibbles(ivec sums, ivec weights, ivec x) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    return in_order(_mm256_add_epi16((__m256i)sums, pairs));
}

INLINE ivec widen_sums(ivec sums) {
    return (ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

/* Sums of two products must fit in 16 bits, as they do for weights of up to 128. */
INLINE ivec dot_bytes(ivec sums, ivec weights, ivec x) {
    __m256i w = (__m256i)weights;
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w));
    return in_order((__m256i)(sums + widen_sums((ivec)pairs)));
}

INLINE ivec dot_shorts(ivec sums, ivec weights, int32_t x) {
    return (ivec)((uvec)sums + (uvec)_mm256_madd_epi16((__m256i)weights, _mm256_set1_epi32(x)));
}

#include "../kernels/all.h"
END_TARGET
#endif
