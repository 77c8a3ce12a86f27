/* The layout of one layer's KV cache: [blocks, kv_heads] pages. A page is
 *
 *   keys    [head_dim, block_size]
 *   values  [block_size, head_dim]
 *   scales  float32 [2, block_size], of the keys and then of the values
 *
 * so that a vector always runs across independent sums. Values are read in whole panels, and the
 * last read runs harmlessly into the scales.
 *
 * 16-bit elements are integers, scaled so that a head's largest is 32767. float16 would spend
 * its bits on range, and round a key's few large channels too coarsely. */
#pragma once

#include "tile.h"

typedef struct {
    char *pages;
    int64_t format;     /* FLOAT32 or INT16 */
    int64_t block_size; /* a power of two, at least 16 */
    int64_t kv_heads, head_dim;
} Cache;

INLINE int64_t values_offset(const Cache *cache) {
    return cache->block_size * cache->head_dim * element_size(cache->format);
}

INLINE int64_t page_size(const Cache *cache) {
    return 2 * (values_offset(cache) + cache->block_size * sizeof(float));
}

/* Where one token's parts begin. */
typedef struct {
    char *key, *value;
    float *key_scale, *value_scale;
} Place;

INLINE Place place_of(const Cache *cache, int64_t block, int64_t kv_head, int64_t offset) {
    char *page = cache->pages + (block * cache->kv_heads + kv_head) * page_size(cache);
    float *scale = (float *)(page + 2 * values_offset(cache)) + offset;
    int64_t size = element_size(cache->format);
    char *value = page + values_offset(cache) + offset * cache->head_dim * size;
    return (Place){page + offset * size, value, scale, scale + cache->block_size};
}

INLINE vec load_cached(Format format, const char *source) {
    return format == FLOAT32 ? load(source) : load_i16((const int16_t *)source);
}

/* Stores `count` numbers `stride` elements apart, and returns their scale. */
INLINE float store_cached(Format format, char *target, int64_t stride, const float *x,
                          int64_t count) {
    if (format == FLOAT32) {
        for (int64_t i = 0; i < count; i++) ((float *)target)[i * stride] = x[i];
        return 1;
    }
    float scale = largest_magnitude(x, count) / INT16_MAX;
    for (int64_t i = 0; i < count; i += LANES) {
        uint32_t rounded[LANES];
        vec sum = load_up_to(x + i, count - i, 0) / scale + ROUNDER;
        memcpy(rounded, &sum, sizeof sum);
        for (int64_t lane = 0; lane < min(LANES, count - i); lane++)
            ((uint16_t *)target)[(i + lane) * stride] = rounded[lane];
    }
    return scale;
}

static void store_token(const Cache *cache, int64_t slot, int64_t kv_head, const float *key,
                        const float *value) {
    int64_t size = cache->block_size, dim = cache->head_dim;
    Place place = place_of(cache, slot / size, kv_head, slot % size);
    *place.key_scale = store_cached(cache->format, place.key, size, key, dim);
    *place.value_scale = store_cached(cache->format, place.value, 1, value, dim);
}
