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

INLINE ivec look_up(const int8_t table[16], ivec bytes) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (ivec)_mm256_shuffle_epi8(twice, (__m256i)bytes);
}

typedef __m256i Register;
#define MM(name) _mm256_##name
INLINE Register with_signs(Register x, Register w) { return _mm256_sign_epi8(x, w); }
#include "without_vnni.h"

#include "../kernels/all.h"
END_TARGET
#endif
