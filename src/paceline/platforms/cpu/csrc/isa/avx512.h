/* What the two AVX-512 layers share: all but the integer products. */
#pragma once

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

INLINE ivec load_i8(const int8_t *source) {
    return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)source));
}

INLINE void store_low_bytes(int8_t *target, ivec x) {
    _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE ivec look_up(const int8_t table[16], ivec bytes) {
    __m512i four_times = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (ivec)_mm512_shuffle_epi8(four_times, (__m512i)bytes);
}
