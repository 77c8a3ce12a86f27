/* The layout of one layer's KV cache: [blocks, kv_heads] pages. A page is
 *
 *   keys    [head_dim / n, block_size] words
 *   values  [block_size / n, head_dim] words
 *   scales  float32 [2, block_size], of the keys and then of the values
 *
 * where a 32-bit word holds n = 1 float, or n = 2 integers that go into the same sum. So a vector
 * always runs across independent sums. Values are read in whole panels, and the last read runs
 * harmlessly into the scales.
 *
 * Integers have a scale for each head and token. float16 would spend its bits on range, and round
 * a key's few large channels too coarsely. */
#pragma once

#include "rounding.h"
#include "tile.h"

typedef struct {
    char *pages;
    int64_t format;     /* FLOAT32 or INT16 */
    int64_t block_size; /* a power of two, at least 16 */
    int64_t kv_heads, head_dim;
    int64_t block_bytes; /* from a block to the next; other layers' pages may lie between */
} Cache;

enum { WORD = 4 /* bytes */ };

INLINE int64_t per_word(Format format) { return WORD / element_size(format); }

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
    char *page = cache->pages + block * cache->block_bytes + kv_head * page_size(cache);
    float *scale = (float *)(page + 2 * values_offset(cache)) + offset;
    int64_t half = cache->format == INT16 ? offset & 1 : 0;
    int64_t elements = (offset - half) * cache->head_dim + half;
    char *value = page + values_offset(cache) + elements * element_size(cache->format);
    return (Place){page + offset * WORD, value, scale, scale + cache->block_size};
}

INLINE void scatter(char *target, int64_t stride, const void *source, int64_t count, int size) {
    for (int64_t i = 0; i < count; i++)
        memcpy(target + i * stride, (const char *)source + i * size, size);
}

/* Overwrites `key` and `value`. */
static void store_token(const Cache *cache, int64_t slot, int64_t kv_head, float *key,
                        float *value) {
    int64_t size = cache->block_size, dim = cache->head_dim;
    Place place = place_of(cache, slot / size, kv_head, slot % size);
    if (cache->format == FLOAT32) {
        *place.key_scale = *place.value_scale = 1;
        scatter(place.key, size * WORD, key, dim, WORD);
        memcpy(place.value, value, dim * WORD);
        return;
    }
    *place.key_scale = scale_for_products(key, dim);
    *place.value_scale = largest_magnitude(value, dim) / INT16_MAX;
    store_shorts(key, key, dim, *place.key_scale);
    store_shorts(value, value, dim, *place.value_scale);
    scatter(place.key, size * WORD, key, dim / 2, WORD);
    scatter(place.value, WORD, value, dim, sizeof(int16_t));
}
