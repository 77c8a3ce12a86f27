#include "harness.h"

typedef struct {
    int rotated, window;
    double softcap;
    bool causal, has_sinks;
} Variant;

/* One sequence, whose blocks run backwards through the cache. */
typedef struct {
    int heads, length, width;
    Cache cache;
    Tables tables;
    float *qkv, *rotary;
    Norm norm;
    Variant variant;
    float *sinks;
} Sequence;

static Sequence new_sequence(Cache cache, int heads, int length, Variant variant) {
    int blocks = ceil_div(length, cache.block_size), dim = cache.head_dim;
    int width = (heads + 2 * cache.kv_heads) * dim;
    cache.block_bytes = cache.kv_heads * page_size(&cache);
    cache.pages = garbage(blocks * cache.block_bytes);
    Tables tables = {.tokens = {zeros(4 * length), length},
                     .blocks = {zeros(4 * blocks), blocks},
                     .computed = zeros(4)};
    for (int i = 0; i < blocks; i++) tables.blocks.data[i] = blocks - 1 - i;
    Sequence s = {heads,
                  length,
                  width,
                  cache,
                  tables,
                  random_floats(length * width),
                  random_floats(length * dim),
                  {random_floats(dim), NULL, 0.1},
                  variant,
                  variant.has_sinks ? random_floats(heads) : NULL};
    for (int i = 0; i < length * dim; i++) s.rotary[i] /= 2;
    return s;
}

/* Runs the next `count` tokens, with a line and a token of padding. */
static void run_step(Sequence *s, int count, int shares, float *out) {
    int start = s->tables.computed[0], dim = s->cache.head_dim, kv_heads = s->cache.kv_heads;
    int earlier_allocations = allocation_count;
    int tokens = count + 1, spans = count > 1 ? 3 + tokens / SPAN_TOKENS : 2;
    s->tables.schedule = (ScheduleLine[]){{0, 0, count}, {0, 0, 0}};
    GatherInputs batch = {s->tables,
                          s->cache.block_size,
                          tokens,
                          2,
                          spans,
                          garbage(4 * tokens),
                          garbage(4 * tokens),
                          garbage(4 * tokens),
                          garbage(8),
                          garbage(spans * sizeof(Span)),
                          1,
                          1};
    RUN_PLAIN(gather_inputs, 1, batch);

    float *qkv =
        memcpy(garbage(4 * tokens * s->width), s->qkv + start * s->width, 4 * count * s->width);
    RotateAndStore rotate = {
        qkv,     s->heads, s->cache, s->rotary, s->variant.rotated, batch.positions, batch.slots,
        s->norm, s->norm,  {0},      s->width,  true,               dim,             1};
    RUN(rotate_and_store, tokens * kv_heads, rotate);

    int partial = partial_size(&s->cache), chunks = ceil_div(s->length, CHUNK_KEYS);
    Workspace workspace =
        new_workspace(SPAN_TOKENS * s->heads / kv_heads * (2 * partial + 4 * dim));
    Attention args = {out + start * s->heads * dim,
                      qkv,
                      s->heads,
                      1 / sqrt(dim),
                      s->variant.softcap,
                      s->variant.window,
                      s->variant.causal,
                      s->cache,
                      s->tables.blocks,
                      batch.spans,
                      spans,
                      workspace,
                      s->width,
                      s->sinks,
                      NULL,
                      dim,
                      NULL,
                      garbage(spans * s->heads * chunks * partial),
                      chunks,
                      shares};
    if (shares) {
        RUN(attend_shares, spans * kv_heads * shares, args);
        RUN(merge_shares, spans * kv_heads, args);
    } else {
        RUN(attend, spans * kv_heads, args);
    }
    while (allocation_count > earlier_allocations) free(allocations[--allocation_count]);
}

static void plain_rotate(double *out, const Sequence *s, int position, int head) {
    int dim = s->cache.head_dim, half = s->variant.rotated / 2;
    const float *angles = s->rotary + position * 2 * half;
    double x[dim];
    plain_norm(x, s->qkv + position * s->width + head * dim, dim, s->norm);
    memcpy(out, x, sizeof x);
    for (int i = 0; i < half; i++) {
        out[i] = x[i] * angles[i] - x[half + i] * angles[half + i];
        out[half + i] = x[half + i] * angles[i] + x[i] * angles[half + i];
    }
}

static void check_head(const Sequence *s, int position, int head, const float *actual) {
    int dim = s->cache.head_dim, key_head = s->heads + head / (s->heads / s->cache.kv_heads);
    double query[dim], key[dim], sums[dim], total = s->sinks ? exp(s->sinks[head]) : 0;
    memset(sums, 0, sizeof sums);
    plain_rotate(query, s, position, head);
    int last = s->variant.causal ? position : s->length - 1;
    for (int at = max(position + 1 - s->variant.window, 0); at <= last; at++) {
        const float *value = s->qkv + at * s->width + (key_head + s->cache.kv_heads) * dim;
        plain_rotate(key, s, at, key_head);
        double score = 0;
        for (int d = 0; d < dim; d++) score += query[d] * key[d] / sqrt(dim);
        if (s->variant.softcap) score = s->variant.softcap * tanh(score / s->variant.softcap);
        total += exp(score);
        for (int d = 0; d < dim; d++) sums[d] += exp(score) * value[d];
    }
    for (int d = 0; d < dim; d++)
        CHECK_CLOSE(actual[d], sums[d] / total, s->cache.format == FLOAT32 ? 1e-5 : 3e-4);
}

static void test_attention(Cache cache, int heads, int length, Variant variant) {
    Sequence s = new_sequence(cache, heads, length, variant);
    int size = 4 * length * heads * cache.head_dim;
    float *pieces = garbage(size), *whole = garbage(size);
    for (int left = length; left > 0; left = length - s.tables.computed[0]) {
        int count = left <= 6 ? 1 : 1 + rand() % min(left - 6, 70);
        run_step(&s, count, count == 1 ? left % 4 : 0, pieces);
    }
    s.tables.computed[0] = 0;
    run_step(&s, length, 0, whole);
    CHECK(!variant.causal || memcmp(pieces, whole, size) == 0);
    for (int position = length - 1; position >= 0; position -= 23)
        for (int head = 0; head < heads; head++)
            check_head(&s, position, head, whole + (position * heads + head) * cache.head_dim);
    free_all();
}

/* Every number is the same, so no terms cancel. */
static void test_attention_with_the_largest_sums(Cache cache) {
    Sequence s = new_sequence(cache, cache.kv_heads, CHUNK_KEYS, (Variant){0, INT32_MAX, 0, true, false});
    for (int i = 0; i < s.length * s.width; i++) s.qkv[i] = -2;
    int count = s.length * s.heads * cache.head_dim;
    float *out = garbage(4 * count);
    run_step(&s, s.length, 0, out);
    for (int i = 0; i < count; i++) CHECK_CLOSE(out[i], -2.0, 4e-4);
    free_all();
}
