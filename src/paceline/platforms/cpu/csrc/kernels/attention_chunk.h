/* A tile of queries against one chunk of the context.
 *
 * Chunks begin at multiples of CHUNK_KEYS, sums run in a fixed order, and a hidden key adds
 * exactly zero. So a query's result does not depend on the others in its tile. */
#pragma once

#include <float.h>

#include "cache.h"
#include "functions.h"

/* Values are summed as integers over a run of keys, and the runs as floats. */
enum { CHUNK_KEYS = 256, RUN_KEYS = 64 };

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
    bool is_cold;  /* whether no earlier tile has read the chunk */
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

/* A query takes head_dim words. In INT16 its integers fill half, and the last is their scale. */
INLINE void encode_query(const Cache *cache, float *query) {
    if (cache->format == FLOAT32) return;
    float scale = scale_for_products(query, cache->head_dim);
    store_shorts(query, query, cache->head_dim, scale);
    query[cache->head_dim - 1] = scale;
}

/* A tile's sums: floats in FLOAT32, and integers in INT16. */
typedef struct {
    Pair floats[TILE_ROWS];
    IntPair ints[TILE_ROWS];
} Sums;

/* `accumulate` for words of the cache's format. */
INLINE void accumulate_cached(Sums *sums, Format format, int rows, const float *x, int64_t stride,
                              const char *first, const char *second) {
    if (format == FLOAT32) {
        accumulate(sums->floats, rows, x, stride, (Pair){load(first), load(second)});
        return;
    }
    IntPair w = {load_ints(first), load_ints(second)};
    UNROLLED for (int r = 0; r < rows; r++) {
        int32_t word;
        memcpy(&word, x + r * stride, WORD);
        sums->ints[r].first = dot_shorts(sums->ints[r].first, w.first, word);
        sums->ints[r].second = dot_shorts(sums->ints[r].second, w.second, word);
    }
}

/* `scale` is for integers. */
INLINE Pair row_of_sums(const Sums *sums, Format format, int r, float scale) {
    if (format == FLOAT32) return sums->floats[r];
    return scaled((Pair){to_floats(sums->ints[r].first), to_floats(sums->ints[r].second)},
                  splat(scale));
}

/* What a tile keeps for each key of a chunk. */
typedef struct {
    _Alignas(CACHE_LINE) float scores[TILE_ROWS][CHUNK_KEYS]; /* and then the weights, as words */
    float value_scales[CHUNK_KEYS];
    float weight_scales[TILE_ROWS];
} PerKey;

/* Takes a panel of keys at a time, and fetches their values and the keys that come next. */
INLINE void score_keys(const Context *context, Format format, int64_t start, Keys keys,
                       const float *queries, int rows, PerKey *per_key) {
    int64_t dim = context->cache->head_dim, stride = context->cache->block_size * WORD;
    int64_t key = keys.begin & -PANEL;
    Place first = place_at(context, start + key), second = place_at(context, start + key + LANES);
    for (; key < keys.end; key += PANEL) {
        Place third = place_at(context, start + key + PANEL);
        Place fourth = place_at(context, start + key + PANEL + LANES);
        prefetch(first.value_scale, 0);
        prefetch(second.value_scale, 0);
        prefetch(third.key_scale, 0);
        prefetch(fourth.key_scale, 0);
        Sums sums = {0};
        for (int64_t d = 0; d < dim / per_word(format); d++) {
            if (context->is_cold) {
                prefetch(first.value, d * sizeof(vec));
                prefetch(second.value, d * sizeof(vec));
                prefetch(third.key, d * stride);
                prefetch(fourth.key, d * stride);
            }
            accumulate_cached(&sums, format, rows, queries + d, dim, first.key + d * stride,
                              second.key + d * stride);
        }
        Pair scales = {load(first.key_scale), load(second.key_scale)};
        UNROLLED for (int r = 0; r < rows; r++)
            store_pair(per_key->scores[r] + key,
                       product(row_of_sums(&sums, format, r, queries[(r + 1) * dim - 1]), scales));
        store_pair(per_key->value_scales + key,
                   (Pair){load(first.value_scale), load(second.value_scale)});
        first = third;
        second = fourth;
    }
}

/* Caps the `visible` scores and hides the rest of `padded`. Returns the highest. */
INLINE float mask_scores(float *scores, Keys visible, Keys padded, float softcap) {
    ivec lanes;
    UNROLLED for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    vec highest = splat(-FLT_MAX);
    for (int64_t key = padded.begin; key < padded.end; key += LANES) {
        vec score = load(scores + key);
        if (softcap) store(scores + key, score = soft_cap(score, softcap));
        if (key < visible.begin || key + LANES > visible.end) {
            ivec at = lanes + (int32_t)key;
            ivec is_visible = (at >= (int32_t)visible.begin) & (at < (int32_t)visible.end);
            store(scores + key, score = blend(is_visible, score, splat(-INFINITY)));
        }
        highest = maximum(highest, score);
    }
    return max_lane(highest);
}

/* Turns row r's scores into weights for the stored values, which are zero for hidden keys. With
 * none visible, the partial is one that changes nothing in a merge. */
NOINLINE void weigh_scores(const Context *context, PerKey *per_key, int r, Keys visible, Keys keys,
                           Partial *partial) {
    float *scores = per_key->scores[r];
    Keys padded = {keys.begin & -LANES, round_up(keys.end, LANES)};
    float best = partial->best = mask_scores(scores, visible, padded, context->softcap);
    vec total = splat(0), all = splat(0), run = splat(0);
    vec heaviest = splat(1e-30f), heaviest_run = splat(0);
    for (int64_t key = padded.begin; key < padded.end; key += LANES) {
        vec weight = exponential(load(scores + key) - best);
        total += weight;
        weight = blend(weight == 0.0f, weight, weight * load(per_key->value_scales + key));
        store(scores + key, weight);
        run = key % RUN_KEYS ? run + weight : weight;
        heaviest = maximum(heaviest, weight);
        heaviest_run = maximum(heaviest_run, run);
        all += weight;
    }
    partial->total = sum_lanes(total + (all - all)); /* keeps a NaN, which a maximum may lose */
    if (context->cache->format == FLOAT32) return;

    /* A run's weights add up to less than 2^16, so its sums of values cannot overflow. */
    float for_runs = sum_lanes(heaviest_run) * (1.0f / 65000);
    float scale = max_lane(maximum(heaviest * (1.0f / INT16_MAX), splat(for_runs)));
    per_key->weight_scales[r] = scale;
    store_shorts(scores + padded.begin / 2, scores + padded.begin, padded.end - padded.begin,
                 scale);
}

/* Adds one run of keys to the partials' panel of values at `d`. */
INLINE void mix_run(const Context *context, Format format, int64_t start, Keys run, int64_t d,
                    const PerKey *per_key, int rows, void *partials) {
    const Cache *cache = context->cache;
    const int64_t n = per_word(format), stride = cache->head_dim * WORD;
    Sums sums = {0};
    for (int64_t key = run.begin & -n; key < run.end;) {
        const char *value = place_at(context, start + key).value + d * WORD;
        value += key % LANES / n * stride;
        const float *weights = (const float *)per_key->scores + key / n;
        int64_t stop = min((key | (cache->block_size - 1)) + 1, run.end);
        for (; key < stop; key += n, value += stride)
            accumulate_cached(&sums, format, rows, weights++, CHUNK_KEYS, value,
                              value + sizeof(vec));
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        float *values = nth_partial(cache, partials, r)->values + d;
        Pair before = {load(values), load(values + LANES)};
        store_pair(values, sum(before, row_of_sums(&sums, format, r, per_key->weight_scales[r])));
    }
}

INLINE void attend_tile(const Context *context, Format format, int64_t start, const float *queries,
                        const Keys *visible, int rows, PerKey *per_key, void *partials) {
    int64_t dim = context->cache->head_dim;
    Keys keys = {visible[0].begin, visible[rows - 1].end};
    score_keys(context, format, start, keys, queries, rows, per_key);
    for (int r = 0; r < rows; r++) {
        Partial *partial = nth_partial(context->cache, partials, r);
        weigh_scores(context, per_key, r, visible[r], keys, partial);
        for (int64_t d = 0; d < dim; d += PANEL) store_pair(partial->values + d, (Pair){0});
    }
    for (Keys run = {keys.begin, 0}; run.begin < keys.end; run.begin = run.end) {
        run.end = min((run.begin | (RUN_KEYS - 1)) + 1, keys.end);
        for (int64_t d = 0; d < dim; d += PANEL)
            mix_run(context, format, start, run, d, per_key, rows, partials);
    }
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

static void finish_partial(float *out, const Partial *sum, int64_t dim) {
    for (int64_t d = 0; d < dim; d += LANES)
        store_up_to(out + d, dim - d, load(sum->values + d) / sum->total);
}
