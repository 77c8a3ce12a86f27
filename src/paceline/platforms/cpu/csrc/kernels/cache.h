/* The layout of one layer's KV cache: [blocks, kv_heads] pages.
 *
 * A page is its keys, as [head_dim, block_size], and then its values, as [block_size, head_dim].
 * Either way a vector runs across independent sums. A row of values is read in whole panels, so
 * the cache has a panel of slack at its end. */
#pragma once

#include "tile.h"

typedef struct {
    char *pages;
    int64_t format;     /* FLOAT32 or FLOAT16 */
    int64_t block_size; /* a power of two, and a multiple of LANES */
    int64_t kv_heads, head_dim;
} Cache;

/* The size of a page's keys, which is also where its values begin. */
INLINE int64_t half_page(const Cache *cache) {
    return cache->block_size * cache->head_dim * element_size(cache->format);
}

INLINE char *page_of(const Cache *cache, int64_t block, int64_t kv_head) {
    return cache->pages + (block * cache->kv_heads + kv_head) * 2 * half_page(cache);
}

INLINE vec load_cached(Format format, const char *source) {
    return format == FLOAT32 ? load(source) : load_f16((const uint16_t *)source);
}

/* Stores `count` values `stride` elements apart. float16 saturates, and never overflows. */
INLINE void store_cached(Format format, char *target, int64_t stride, const float *x,
                         int64_t count) {
    if (format == FLOAT32) {
        for (int64_t i = 0; i < count; i++) ((float *)target)[i * stride] = x[i];
        return;
    }
    vec limit = splat(65504);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_up_to(x + i, count - i, 0);
        uint16_t halves[LANES];
        store_f16(halves, blend(value > limit, limit, blend(value < -limit, -limit, value)));
        for (int64_t lane = 0; lane < min(LANES, count - i); lane++)
            ((uint16_t *)target)[(i + lane) * stride] = halves[lane];
    }
}

static void store_token(const Cache *cache, int64_t slot, int64_t kv_head, const float *key,
                        const float *value) {
    char *page = page_of(cache, slot / cache->block_size, kv_head);
    int64_t offset = slot % cache->block_size * element_size(cache->format), dim = cache->head_dim;
    store_cached(cache->format, page + offset, cache->block_size, key, dim);
    store_cached(cache->format, page + half_page(cache) + offset * dim, 1, value, dim);
}
