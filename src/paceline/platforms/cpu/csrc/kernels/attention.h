/* Attention through the paged cache.
 *
 * A query's result is its chunks' partials, merged in order. `attend` does that in one task.
 * When there are too few spans to keep the threads busy, `attend_shares` spreads the chunks over
 * tasks and `merge_shares` merges them, with the same arithmetic. */
#pragma once

#include "../tables.h"
#include "attention_chunk.h"

typedef struct {
    float *out;
    const float *qkv;
    int64_t heads;
    double scale, softcap;  /* 0 for no cap */
    int64_t window, causal; /* with no window, INT32_MAX */
    Cache cache;
    Table blocks;
    const Span *spans;
    int64_t num_spans;
    Workspace workspace; /* for each of a span's queries: two partials and the query itself */
    int64_t width;       /* of a row of `qkv` */
    const float *sinks, *query_scales; /* [heads] and [positions]; either may be NULL */
    int64_t value_dim;                 /* a head's part of `out` */
    const int32_t *sees_ahead;         /* [tokens], or NULL */
    /* Only when split, and then every span is one token: */
    void *chunk_partials; /* [spans, kv_heads, max_chunks, group] */
    int64_t max_chunks, shares;
} Attention;

/* One span's queries for one KV head. Query i is token i / group and head i % group. */
typedef struct {
    Span span;
    Context context;
    int64_t group, queries;
    int64_t first_chunk, chunks; /* those that any query sees */
} Job;

INLINE int64_t first_visible(const Attention *a, int64_t position) {
    return max(position + 1 - a->window, 0);
}

/* With causal attention, the position after the last that a span's `token` sees. */
INLINE int64_t causal_end(const Attention *a, Span span, int64_t token) {
    bool sees_ahead = a->sees_ahead && span.count;
    return span.position + token + 1 + (sees_ahead ? a->sees_ahead[span.token + token] : 0);
}

static Job job_of(const Attention *a, int64_t number) {
    /* Later spans have longer contexts, so they go first. */
    Span span = a->spans[a->num_spans - 1 - number / a->cache.kv_heads];
    int64_t group = a->heads / a->cache.kv_heads;
    int64_t length = a->causal ? causal_end(a, span, span.count - 1) : span.length;
    Context context = {
        &a->cache, table_row(a->blocks, span.row), number % a->cache.kv_heads, length, a->softcap,
        true};
    int64_t first_chunk = first_visible(a, span.position) / CHUNK_KEYS;
    return (Job){span,        context,
                 group,       span.count * group,
                 first_chunk, ceil_div(length, CHUNK_KEYS) - first_chunk};
}

INLINE int64_t head_of(const Job *job, int64_t query) {
    return job->context.kv_head * job->group + query % job->group;
}

/* Where a query lies in a matrix with `width` columns, and `dim` for each head. */
INLINE int64_t query_offset(const Job *job, int64_t query, int64_t width, int64_t dim) {
    int64_t token = job->span.token + query / job->group;
    return token * width + head_of(job, query) * dim;
}

static void gather_queries(const Attention *a, const Job *job, float *queries) {
    int64_t dim = a->cache.head_dim;
    for (int64_t query = 0; query < job->queries; query++) {
        const float *source = a->qkv + query_offset(job, query, a->width, dim);
        float scale = a->scale;
        if (a->query_scales) scale *= a->query_scales[job->span.position + query / job->group];
        for (int64_t d = 0; d < dim; d += LANES)
            store_up_to(queries + query * dim + d, dim - d,
                        load_up_to(source + d, dim - d, 0) * scale);
        encode_query(&a->cache, queries + query * dim);
    }
}

INLINE Keys visible_keys(const Attention *a, const Job *job, int64_t query, int64_t start) {
    int64_t position = job->span.position + query / job->group;
    int64_t end = a->causal ? causal_end(a, job->span, query / job->group) : job->context.length;
    return (Keys){min(max(first_visible(a, position) - start, 0), CHUNK_KEYS),
                  min(max(end - start, 0), CHUNK_KEYS)};
}

/* Chunks are counted from the job's first. */
static void attend_job_chunk(const Attention *a, const Job *job, int64_t chunk,
                             const float *queries, void *partials) {
    Context context = job->context;
    const Cache *cache = context.cache;
    int64_t start = (job->first_chunk + chunk) * CHUNK_KEYS;
    for (int64_t query = 0, tiles = ceil_div(job->queries, TILE_ROWS); tiles > 0; tiles--) {
        int rows = ceil_div(job->queries - query, tiles);
        Keys visible[TILE_ROWS];
        for (int r = 0; r < rows; r++) visible[r] = visible_keys(a, job, query + r, start);
        attend_chunk(&context, start, queries + query * cache->head_dim, visible, rows,
                     nth_partial(cache, partials, query));
        query += rows;
        context.is_cold = false;
    }
}

static void merge_job_chunk(const Job *job, void *sums, void *next) {
    const Cache *cache = job->context.cache;
    for (int64_t query = 0; query < job->queries; query++)
        merge_partial(cache, nth_partial(cache, sums, query), nth_partial(cache, next, query));
}

static void finish_job(const Attention *a, const Job *job, void *sums) {
    for (int64_t query = 0; query < job->queries; query++) {
        Partial *sum = nth_partial(&a->cache, sums, query);
        /* A sink far above every score makes the total infinite, and the result 0. */
        if (a->sinks) sum->total += expf(a->sinks[head_of(job, query)] - sum->best);
        float *out = a->out + query_offset(job, query, a->heads * a->value_dim, a->value_dim);
        finish_partial(out, sum, a->value_dim);
    }
}

KERNEL(attend, Attention) { /* a task per span and KV head */
    for (int64_t task = begin; task < end; task++) {
        Job job = job_of(a, task);
        void *sums = workspace_of(a->workspace, thread);
        void *next = nth_partial(&a->cache, sums, job.queries);
        float *queries = (float *)nth_partial(&a->cache, next, job.queries);
        gather_queries(a, &job, queries);
        for (int64_t chunk = 0; chunk < job.chunks; chunk++) {
            attend_job_chunk(a, &job, chunk, queries, chunk ? next : sums);
            if (chunk) merge_job_chunk(&job, sums, next);
        }
        finish_job(a, &job, sums);
    }
}

INLINE void *chunk_partials_of(const Attention *a, const Job *job, int64_t number, int64_t chunk) {
    return nth_partial(&a->cache, a->chunk_partials, (number * a->max_chunks + chunk) * job->group);
}

KERNEL(attend_shares, Attention) { /* a task per span, KV head and share of the chunks */
    for (int64_t task = begin; task < end; task++) {
        int64_t number = task / a->shares, share = task % a->shares;
        Job job = job_of(a, number);
        int64_t first = share * job.chunks / a->shares, last = (share + 1) * job.chunks / a->shares;
        float *queries = workspace_of(a->workspace, thread);
        if (first < last) gather_queries(a, &job, queries);
        for (int64_t chunk = first; chunk < last; chunk++)
            attend_job_chunk(a, &job, chunk, queries, chunk_partials_of(a, &job, number, chunk));
    }
}

KERNEL(merge_shares, Attention) { /* a task per span and KV head */
    for (int64_t task = begin; task < end; task++) {
        Job job = job_of(a, task);
        void *sums = chunk_partials_of(a, &job, task, 0);
        for (int64_t chunk = 1; chunk < job.chunks; chunk++)
            merge_job_chunk(&job, sums, chunk_partials_of(a, &job, task, chunk));
        finish_job(a, &job, sums);
    }
}
