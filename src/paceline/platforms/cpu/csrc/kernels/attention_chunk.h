/* A tile of queries against one chunk of the context.
 *
 * Chunks begin at multiples of CHUNK_KEYS, sums run in a fixed order, and a hidden key adds
 * exactly zero. So a query's result does not depend on the others in its tile. */
#pragma once

#include "cache.h"

enum { CHUNK_KEYS = 256 };

/* One query's attention over part of its context, not yet divided by `total`. */
typedef struct {
    float best;  /* the highest score */
    float total; /* the sum of e^(score - best) */
    float unused[PANEL - 2];
    float values[]; /* the values under those weights: head_dim, padded to whole panels */
} Partial;

INLINE int64_t partial_size(const Cache *cache) {
    return sizeof(Partial) + sizeof(float) * round_up(cache->head_dim, PANEL);
}

INLINE Partial *nth_partial(const Cache *cache, void *partials, int64_t n) {
    return (Partial *)((char *)partials + n * partial_size(cache));
}

/* One KV head of one sequence. */
typedef struct {
    const Cache *cache;
    const int32_t *blocks;
    int64_t kv_head, length;
} Context;

INLINE const char *page_at(const Context *context, int64_t position) {
    int shift = __builtin_ctzll(context->cache->block_size);
    return page_of(context->cache, context->blocks[position >> shift], context->kv_head);
}

/* The first element of the key at `position`, or at the last whole vector that has any keys. */
INLINE const char *keys_at(const Context *context, Format format, int64_t position) {
    position = min(position, (context->length - 1) & -LANES);
    int64_t offset = position & (context->cache->block_size - 1);
    return page_at(context, position) + offset * element_size(format);
}

typedef float Scores[CHUNK_KEYS];

INLINE void score_keys(const Context *context, Format format, int64_t start, int64_t keys,
                       const float *queries, int rows, Scores *scores) {
    const Cache *cache = context->cache;
    int64_t dim = cache->head_dim, stride = cache->block_size * element_size(format);
    for (int64_t key = 0; key < keys; key += PANEL) {
        const char *first = keys_at(context, format, start + key);
        const char *second = keys_at(context, format, start + key + LANES);
        const char *later = keys_at(context, format, start + key + 2 * PANEL);
        Pair sums[TILE_ROWS] = {0};
        for (int64_t d = 0; d < dim; d++) {
            prefetch(later, d * stride);
            prefetch(first, half_page(cache) + d * stride);
            Pair w = {load_cached(format, first + d * stride),
                      load_cached(format, second + d * stride)};
            accumulate(sums, rows, queries + d, dim, w);
        }
        UNROLLED for (int r = 0; r < rows; r++) store_pair(scores[r] + key, sums[r]);
    }
}

/* Turns the first `visible` of `keys` scores into weights, and the others into zeros. */
NOINLINE void weigh_scores(float *scores, int64_t visible, int64_t keys, Partial *partial) {
    int64_t padded = round_up(keys, LANES);
    for (int64_t key = visible; key < padded; key++) scores[key] = -INFINITY;
    vec highest = load(scores), total = splat(0);
    for (int64_t key = LANES; key < padded; key += LANES)
        highest = maximum(highest, load(scores + key));
    float best = max_lane(highest);
    for (int64_t key = 0; key < padded; key += LANES) {
        vec weight = exponential(load(scores + key) - best);
        store(scores + key, weight);
        total += weight;
    }
    partial->best = best;
    partial->total = sum_lanes(total);
}

INLINE void mix_values(const Context *context, Format format, int64_t start, int64_t keys,
                       Scores *weights, int rows, void *partials) {
    const Cache *cache = context->cache;
    int64_t size = element_size(format), dim = cache->head_dim;
    for (int64_t d = 0; d < dim; d += PANEL) {
        Pair sums[TILE_ROWS] = {0};
        for (int64_t key = 0; key < keys;) {
            const char *value = page_at(context, start + key) + half_page(cache) + d * size;
            for (int64_t stop = min(key + cache->block_size, keys); key < stop; key++) {
                Pair w = {load_cached(format, value), load_cached(format, value + LANES * size)};
                accumulate(sums, rows, (const float *)weights + key, CHUNK_KEYS, w);
                value += dim * size;
            }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            store_pair(nth_partial(cache, partials, r)->values + d, sums[r]);
    }
}

INLINE void attend_tile(const Context *context, Format format, int64_t start, const float *queries,
                        const int64_t *visible, int rows, Scores *scores, void *partials) {
    int64_t keys = visible[rows - 1];
    score_keys(context, format, start, keys, queries, rows, scores);
    for (int r = 0; r < rows; r++)
        weigh_scores(scores[r], visible[r], keys, nth_partial(context->cache, partials, r));
    mix_values(context, format, start, keys, scores, rows, partials);
}

/* Query r sees `visible[r]` keys from `start`: at least one, and no fewer than query r - 1. */
NOINLINE void attend_chunk(const Context *context, int64_t start, const float *queries,
                           const int64_t *visible, int rows, void *partials) {
    _Alignas(CACHE_LINE) Scores scores[TILE_ROWS];
#define ATTEND(n) attend_tile(context, format, start, queries, visible, n, scores, partials)
    if (context->cache->format == FLOAT32) {
        const Format format = FLOAT32;
        WITH_CONSTANT_ROWS(rows, ATTEND)
    } else {
        const Format format = FLOAT16;
        WITH_CONSTANT_ROWS(rows, ATTEND)
    }
#undef ATTEND
}

/* Extends `sum` by the chunk that follows it. */
static void merge_partial(const Cache *cache, Partial *sum, const Partial *next) {
    bool is_higher = next->best > sum->best;
    vec decay = exponential(splat(-fabsf(next->best - sum->best)));
    vec old_share = is_higher ? decay : splat(1), new_share = is_higher ? splat(1) : decay;
    sum->best = is_higher ? next->best : sum->best;
    sum->total = sum->total * old_share[0] + next->total * new_share[0];
    for (int64_t d = 0; d < cache->head_dim; d += LANES)
        store(sum->values + d,
              load(sum->values + d) * old_share + load(next->values + d) * new_share);
}

static void finish_partial(const Cache *cache, float *out, const Partial *sum) {
    for (int64_t d = 0; d < cache->head_dim; d += LANES)
        store_up_to(out + d, cache->head_dim - d, load(sum->values + d) / sum->total);
}
