/* Latent attention with absorbed weights, as platforms/latent_ops.py specifies it.
 *
 * All of a token's heads read the same rows of the cache, so a vector's lanes are heads. A token's
 * context is cut into parts by its own length alone, and the parts are merged in order. So its
 * result depends neither on its batch, nor on whether the parts go to different threads. */
#pragma once

#include <float.h>

#include "../tables.h"
#include "rotary.h"

/* A block has a row for each position: the latent, then the shared key. In INT16, a row ends with
 * a float32 scale for each of the two. */
typedef struct {
    char *rows;
    int64_t format; /* FLOAT32 or INT16 */
    int64_t block_size, block_bytes, row_bytes;
    int64_t rank, rope_dim;
} LatentCache;

/* LATENT_KEYS rows are widened to floats at a time. */
enum { LATENT_KEYS = 48, LATENT_PARTS = 16, LEAST_PART_KEYS = 4 * LATENT_KEYS };
_Static_assert(LATENT_KEYS % TILE_ROWS == 0, "keys are scored in whole tiles");

INLINE char *latent_row(const LatentCache *cache, int64_t block, int64_t offset) {
    return cache->rows + block * cache->block_bytes + offset * cache->row_bytes;
}

static void write_latent_row(const LatentCache *cache, char *row, const float *x) {
    int64_t rank = cache->rank, width = rank + cache->rope_dim;
    if (cache->format == FLOAT32) {
        memcpy(row, x, width * sizeof(float));
        return;
    }
    float scales[2] = {largest_magnitude(x, rank) / INT16_MAX,
                       largest_magnitude(x + rank, cache->rope_dim) / INT16_MAX};
    store_shorts(row, x, rank, scales[0]);
    store_shorts(row + 2 * rank, x + rank, cache->rope_dim, scales[1]);
    memcpy(row + 2 * width, scales, sizeof scales);
}

INLINE void widen_shorts(float *out, const int16_t *x, int64_t count, float scale) {
    typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
    int64_t i = 0;
    for (Shorts shorts; i + LANES <= count; i += LANES) {
        memcpy(&shorts, x + i, sizeof shorts);
        store(out + i, to_floats(__builtin_convertvector(shorts, ivec)) * scale);
    }
    for (; i < count; i++) out[i] = x[i] * scale;
}

static void read_latent_row(const LatentCache *cache, const char *row, float *out) {
    int64_t rank = cache->rank, width = rank + cache->rope_dim;
    if (cache->format == FLOAT32) {
        memcpy(out, row, width * sizeof(float));
        return;
    }
    float scales[2];
    memcpy(scales, row + 2 * width, sizeof scales);
    widen_shorts(out, (const int16_t *)row, rank, scales[0]);
    widen_shorts(out + rank, (const int16_t *)row + rank, cache->rope_dim, scales[1]);
}

typedef struct {
    float *queries; /* [tokens, start], if there is a query norm */
    const float *x;
    int64_t width, start;
    LatentCache cache;
    const float *rotary; /* [positions, rope_dim], or NULL */
    const int32_t *positions, *slots;
    Norm norm, query_norm; /* the second's weight may be NULL */
} StoreLatents;

KERNEL(store_latents, StoreLatents) { /* a task per token */
    const LatentCache *cache = &a->cache;
    float row[cache->rank + cache->rope_dim], *key = row + cache->rank;
    for (int64_t token = begin; token < end; token++) {
        const float *x = a->x + token * a->width;
        int64_t slot = a->slots[token], size = cache->block_size;
        if (a->query_norm.weight)
            normalize(a->queries + token * a->start, x, a->start, a->query_norm);
        if (slot < 0) continue;
        normalize(row, x + a->start, cache->rank, a->norm);
        memcpy(key, x + a->start + cache->rank, cache->rope_dim * sizeof(float));
        if (a->rotary)
            rotate(key, a->rotary + a->positions[token] * cache->rope_dim, cache->rope_dim);
        write_latent_row(cache, latent_row(cache, slot / size, slot % size), row);
    }
}

typedef struct {
    float *mixed;          /* [tokens, heads, rank], as are the absorbed queries */
    const float *absorbed;
    const float *queries;  /* of which only each head's last rope_dim columns are read */
    int64_t width, heads, nope_dim;
    double scale;
    LatentCache cache;
    const float *rotary, *query_scales; /* either may be NULL */
    Table blocks, chosen;               /* the second's data may be NULL */
    const Span *spans;
    int64_t span_tokens; /* the most that any span has */
    Workspace workspace; /* see `latent_scratch` */
    Pair *partials;      /* only when split: [tokens, LATENT_PARTS] sums */
} AttendLatents;

/* The sums of a panel of heads are a run of pairs: the highest score, the sum of e^(score - that),
 * and the latents under those weights, padded to whole tiles. A token has a run for each panel. */
enum { SUM_BEST, SUM_TOTAL, SUM_VALUES };

INLINE int64_t head_panels(const AttendLatents *a) { return ceil_div(a->heads, PANEL); }
INLINE int64_t latent_width(const AttendLatents *a) { return a->cache.rank + a->cache.rope_dim; }
INLINE int64_t key_stride(const AttendLatents *a) { return latent_width(a) + TILE_ROWS; }
INLINE int64_t sum_pairs(const AttendLatents *a) { return SUM_VALUES + a->cache.rank + TILE_ROWS; }
INLINE int64_t token_pairs(const AttendLatents *a) { return head_panels(a) * sum_pairs(a); }

typedef struct {
    Pair *queries; /* [panels, rank + rope_dim] */
    Pair *sums, *next;
    float *keys; /* [LATENT_KEYS, key_stride] */
} LatentScratch;

INLINE LatentScratch latent_scratch(const AttendLatents *a, int thread) {
    Pair *queries = workspace_of(a->workspace, thread);
    Pair *sums = queries + head_panels(a) * latent_width(a), *next = sums + token_pairs(a);
    return (LatentScratch){queries, sums, next, (float *)(next + token_pairs(a))};
}

typedef struct {
    int64_t token, row, position;
    int64_t length, parts; /* of what it reads; no parts if the task has no token */
} LatentJob;

static LatentJob latent_job(const AttendLatents *a, int64_t number) {
    Span span = a->spans[number / a->span_tokens];
    int64_t index = number % a->span_tokens, position = span.position + index;
    int64_t length = a->chosen.data ? min(position + 1, a->chosen.width) : position + 1;
    int64_t parts = index < span.count ? min(ceil_div(length, LEAST_PART_KEYS), LATENT_PARTS) : 0;
    return (LatentJob){span.token + index, span.row, position, length, parts};
}

/* Scales, rotates and transposes the token's queries. It also clears the padding of `keys`. */
static void prepare_latent_job(const AttendLatents *a, LatentJob job, LatentScratch scratch) {
    int64_t rank = a->cache.rank, rope_dim = a->cache.rope_dim, width = latent_width(a);
    float query[width], scale = a->scale;
    if (a->query_scales) scale *= a->query_scales[job.position];
    memset(scratch.queries, 0, head_panels(a) * width * sizeof(Pair));
    for (int64_t head = 0; head < a->heads; head++) {
        const float *own = a->queries + job.token * a->width + head * (a->nope_dim + rope_dim);
        memcpy(query, a->absorbed + (job.token * a->heads + head) * rank, rank * sizeof(float));
        memcpy(query + rank, own + a->nope_dim, rope_dim * sizeof(float));
        if (a->rotary) rotate(query + rank, a->rotary + job.position * rope_dim, rope_dim);
        float *lane = (float *)(scratch.queries + head / PANEL * width) + head % PANEL;
        for (int64_t d = 0; d < width; d++) lane[d * PANEL] = query[d] * scale;
    }
    for (int key = 0; key < LATENT_KEYS; key++)
        memset(scratch.keys + key * key_stride(a) + width, 0, TILE_ROWS * sizeof(float));
}

/* Widens the entries [first, last) of what the token reads, and returns how many there are. */
static int read_latent_keys(const AttendLatents *a, LatentJob job, int64_t first, int64_t last,
                            float *keys) {
    const int32_t *blocks = table_row(a->blocks, job.row);
    const char *rows[LATENT_KEYS];
    int64_t size = a->cache.block_size, stride = key_stride(a);
    int count = 0;
    for (int64_t entry = first; entry < last; entry++) {
        int64_t at = a->chosen.data ? table_row(a->chosen, job.token)[entry] : entry;
        if (at >= 0) rows[count++] = latent_row(&a->cache, blocks[at / size], at % size);
    }
    for (int key = 0; key < count; key++) {
        for (int64_t at = 0; key + 2 < count && at < a->cache.row_bytes; at += CACHE_LINE)
            prefetch(rows[key + 2], at);
        read_latent_row(&a->cache, rows[key], keys + key * stride);
    }
    memset(keys + count * stride, 0, (round_up(count, TILE_ROWS) - count) * stride * sizeof(float));
    return count;
}

INLINE Pair higher(Pair a, Pair b) {
    return (Pair){maximum(a.first, b.first), maximum(a.second, b.second)};
}

/* e^(score - best) */
INLINE Pair weight_of(Pair score, Pair best) {
    return (Pair){exponential(score.first - best.first), exponential(score.second - best.second)};
}

/* Folds `count` keys into the sums of one panel of heads. */
NOINLINE void fold_latent_keys(const AttendLatents *a, const Pair *queries, const float *keys,
                               int count, Pair *sums) {
    int64_t width = latent_width(a), stride = key_stride(a);
    Pair scores[LATENT_KEYS], best = sums[SUM_BEST];
    for (int key = 0; key < count; key += TILE_ROWS) {
        Pair tile[TILE_ROWS] = {0};
        for (int64_t d = 0; d < width; d++)
            accumulate(tile, TILE_ROWS, keys + key * stride + d, stride, queries[d]);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) scores[key + r] = tile[r];
    }
    for (int key = 0; key < count; key++) best = higher(best, scores[key]);
    Pair decay = weight_of(sums[SUM_BEST], best), total = product(sums[SUM_TOTAL], decay);
    for (int key = 0; key < count; key++)
        total = sum(total, scores[key] = weight_of(scores[key], best));
    sums[SUM_BEST] = best;
    sums[SUM_TOTAL] = total;
    for (int64_t d = 0; d < a->cache.rank; d += TILE_ROWS) {
        Pair tile[TILE_ROWS], *values = sums + SUM_VALUES + d;
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) tile[r] = product(values[r], decay);
        for (int key = 0; key < count; key++)
            accumulate(tile, TILE_ROWS, keys + key * stride + d, 1, scores[key]);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) values[r] = tile[r];
    }
}

static void attend_latent_part(const AttendLatents *a, LatentJob job, int64_t part,
                               LatentScratch scratch, Pair *sums) {
    int64_t first = part * job.length / job.parts, last = (part + 1) * job.length / job.parts;
    memset(sums, 0, token_pairs(a) * sizeof(Pair));
    for (int64_t panel = 0; panel < head_panels(a); panel++)
        sums[panel * sum_pairs(a) + SUM_BEST] = (Pair){splat(-FLT_MAX), splat(-FLT_MAX)};
    for (; first < last; first += LATENT_KEYS) {
        int count = read_latent_keys(a, job, first, min(first + LATENT_KEYS, last), scratch.keys);
        for (int64_t panel = 0; panel < head_panels(a); panel++)
            fold_latent_keys(a, scratch.queries + panel * latent_width(a), scratch.keys, count,
                             sums + panel * sum_pairs(a));
    }
}

/* Extends a token's `sums` by the part that follows them. */
static void merge_latent_part(const AttendLatents *a, Pair *sums, const Pair *next) {
    for (int64_t at = 0; at < token_pairs(a); at += sum_pairs(a)) {
        Pair best = higher(sums[at + SUM_BEST], next[at + SUM_BEST]);
        Pair old_share = weight_of(sums[at + SUM_BEST], best);
        Pair new_share = weight_of(next[at + SUM_BEST], best);
        sums[at + SUM_BEST] = best;
        for (int64_t i = at + SUM_TOTAL; i < at + SUM_VALUES + a->cache.rank; i++)
            sums[i] = sum(product(sums[i], old_share), product(next[i], new_share));
    }
}

static void finish_latent_job(const AttendLatents *a, LatentJob job, const Pair *sums) {
    for (int64_t head = 0; head < a->heads; head++) {
        const float *lane = (const float *)(sums + head / PANEL * sum_pairs(a)) + head % PANEL;
        float *out = a->mixed + (job.token * a->heads + head) * a->cache.rank;
        float share = 1 / lane[SUM_TOTAL * PANEL];
        for (int64_t d = 0; d < a->cache.rank; d++) out[d] = lane[(SUM_VALUES + d) * PANEL] * share;
    }
}

KERNEL(attend_latents, AttendLatents) { /* a task per span and place in it */
    LatentScratch scratch = latent_scratch(a, thread);
    for (int64_t task = begin; task < end; task++) {
        LatentJob job = latent_job(a, task);
        if (!job.parts) continue;
        prepare_latent_job(a, job, scratch);
        for (int64_t part = 0; part < job.parts; part++) {
            attend_latent_part(a, job, part, scratch, part ? scratch.next : scratch.sums);
            if (part) merge_latent_part(a, scratch.sums, scratch.next);
        }
        finish_latent_job(a, job, scratch.sums);
    }
}

INLINE Pair *latent_partial(const AttendLatents *a, LatentJob job, int64_t part) {
    return a->partials + (job.token * LATENT_PARTS + part) * token_pairs(a);
}

KERNEL(attend_latent_parts, AttendLatents) { /* a task per span, place in it and part */
    LatentScratch scratch = latent_scratch(a, thread);
    for (int64_t task = begin; task < end; task++) {
        LatentJob job = latent_job(a, task / LATENT_PARTS);
        int64_t part = task % LATENT_PARTS;
        if (part >= job.parts) continue;
        prepare_latent_job(a, job, scratch);
        attend_latent_part(a, job, part, scratch, latent_partial(a, job, part));
    }
}

KERNEL(merge_latent_parts, AttendLatents) { /* a task per span and place in it */
    for (int64_t task = begin; task < end; task++) {
        LatentJob job = latent_job(a, task);
        if (!job.parts) continue;
        Pair *sums = latent_partial(a, job, 0);
        for (int64_t part = 1; part < job.parts; part++)
            merge_latent_part(a, sums, latent_partial(a, job, part));
        finish_latent_job(a, job, sums);
    }
}
