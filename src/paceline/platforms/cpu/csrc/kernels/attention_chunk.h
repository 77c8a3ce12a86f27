/* A tile of queries against one chunk of the context.
 *
 * Chunks begin at multiples of CHUNK_KEYS, sums run in a fixed order, and a hidden key adds
 * exactly zero. So a query's result does not depend on the others in its tile. */
#pragma once

#include <float.h>

#include "cache.h"
#include "functions.h"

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
    float softcap; /* 0 for none */
} Context;

/* Keys of a chunk, counted from its start. There may be none. */
typedef struct {
    int64_t begin, end;
} Keys;

/* The vector of tokens around `position`, or the last one if the context ends sooner. */
INLINE Place place_at(const Context *context, int64_t position) {
    int64_t size = context->cache->block_size;
    position = min(position, context->length - 1) & -LANES;
    int64_t block = context->blocks[position >> __builtin_ctzll(size)];
    return place_of(context->cache, block, context->kv_head, position & (size - 1));
}

/* What a tile keeps for each key of a chunk. */
typedef struct {
    _Alignas(CACHE_LINE) float scores[TILE_ROWS][CHUNK_KEYS];
    float value_scales[CHUNK_KEYS];
} PerKey;

INLINE void score_keys(const Context *context, Format format, int64_t start, Keys keys,
                       const float *queries, int rows, PerKey *per_key) {
    const Cache *cache = context->cache;
    int64_t dim = cache->head_dim, stride = cache->block_size * element_size(format);
    for (int64_t key = keys.begin & -PANEL; key < keys.end; key += PANEL) {
        Place first = place_at(context, start + key),
              second = place_at(context, start + key + LANES);
        Place later = place_at(context, start + key + 2 * PANEL);
        prefetch(later.key_scale, 0);
        prefetch(later.value_scale, 0);
        Pair sums[TILE_ROWS] = {0};
        UNROLL_BY(2) for (int64_t d = 0; d < dim; d++) {
            prefetch(later.key, d * stride);
            prefetch(first.value, d * PANEL * element_size(format));
            Pair w = {load_cached(format, first.key + d * stride),
                      load_cached(format, second.key + d * stride)};
            accumulate(sums, rows, queries + d, dim, w);
        }
        Pair scale = {load(first.key_scale), load(second.key_scale)};
        UNROLLED for (int r = 0; r < rows; r++)
            store_pair(per_key->scores[r] + key, product(sums[r], scale));
        store_pair(per_key->value_scales + key,
                   (Pair){load(first.value_scale), load(second.value_scale)});
    }
}

/* Turns the `visible` scores into weights for the stored values, and the rest of `keys` into
 * zeros. With none visible, the partial is one that changes nothing in a merge. */
NOINLINE void weigh_scores(float *scores, const float *value_scales, Keys visible, Keys keys,
                           float softcap, Partial *partial) {
    int64_t begin = keys.begin & -LANES, end = round_up(keys.end, LANES);
    for (int64_t key = begin; softcap && key < end; key += LANES)
        store(scores + key, soft_cap(load(scores + key), softcap));
    for (int64_t key = begin; key < visible.begin; key++) scores[key] = -INFINITY;
    for (int64_t key = visible.end; key < end; key++) scores[key] = -INFINITY;
    vec highest = splat(-FLT_MAX), total = splat(0);
    for (int64_t key = begin; key < end; key += LANES)
        highest = maximum(highest, load(scores + key));
    float best = max_lane(highest);
    for (int64_t key = begin; key < end; key += LANES) {
        vec weight = exponential(load(scores + key) - best);
        store(scores + key, weight * load(value_scales + key));
        total += weight;
    }
    partial->best = best;
    partial->total = sum_lanes(total);
}

INLINE void mix_values(const Context *context, Format format, int64_t start, Keys keys,
                       const float *weights, int rows, void *partials) {
    const Cache *cache = context->cache;
    int64_t size = element_size(format), dim = cache->head_dim;
    for (int64_t d = 0; d < dim; d += PANEL) {
        Pair sums[TILE_ROWS] = {0};
        for (int64_t key = keys.begin; key < keys.end;) {
            const char *value = place_at(context, start + key).value + d * size;
            value += key % LANES * dim * size;
            int64_t stop = min((key | (cache->block_size - 1)) + 1, keys.end);
            UNROLL_BY(2) for (; key < stop; key++) {
                Pair w = {load_cached(format, value), load_cached(format, value + LANES * size)};
                accumulate(sums, rows, weights + key, CHUNK_KEYS, w);
                value += dim * size;
            }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            store_pair(nth_partial(cache, partials, r)->values + d, sums[r]);
    }
}

INLINE void attend_tile(const Context *context, Format format, int64_t start, const float *queries,
                        const Keys *visible, int rows, PerKey *per_key, void *partials) {
    Keys keys = {visible[0].begin, visible[rows - 1].end};
    score_keys(context, format, start, keys, queries, rows, per_key);
    for (int r = 0; r < rows; r++)
        weigh_scores(per_key->scores[r], per_key->value_scales, visible[r], keys, context->softcap,
                     nth_partial(context->cache, partials, r));
    mix_values(context, format, start, keys, (const float *)per_key->scores, rows, partials);
}

/* Query r sees `visible[r]` of the chunk at `start`, which neither begin nor end sooner than those
 * of query r - 1. */
NOINLINE void attend_chunk(const Context *context, int64_t start, const float *queries,
                           const Keys *visible, int rows, void *partials) {
    PerKey per_key;
#define ATTEND(n) attend_tile(context, format, start, queries, visible, n, &per_key, partials)
    if (context->cache->format == FLOAT32) {
        const Format format = FLOAT32;
        WITH_CONSTANT_ROWS(rows, ATTEND)
    } else {
        const Format format = INT16;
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
