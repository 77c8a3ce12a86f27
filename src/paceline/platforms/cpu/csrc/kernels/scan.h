/* The ops `delta_rule` and `mamba2`, as three calls with the same arguments: `prepare_scan`, `scan`
 * and `finish_scan`. Every token takes the same arithmetic, whether it is decoded, is part of a
 * prefill, or is folded in a step later. A `group` of heads shares its queries and keys. */
#pragma once

#include "../states.h"
#include "functions.h"
#include "norm.h"

/* Columns of a state that are scanned together: 16 KiB for keys of 128, which stays in L1. */
enum { STRIP_VECTORS = LANES == 16 ? 2 : 4, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    float *out;
    const float *x, *conv, *rates;
    const float *gain; /* without it, Mamba-2 has no norm */
    Recent recent;
    float *states;
    StatePlan plan;
    int64_t tail, width, groups, heads, key_dim, value_dim, is_delta, gate_is_sigmoid;
    double eps, min_step, max_step;
    /* [tokens + sequences * tail, channels + 2 * heads]: a row for each position from COMMITTED on,
     * with the convolution's results, each head's decay, and each head's strength. */
    float *prepared;
    Workspace workspace; /* float32 [key_dim, STRIP] */
} Scan;

INLINE int64_t inner_of(const Scan *a) { return a->heads * a->value_dim; }
INLINE int64_t keys_of(const Scan *a) { return a->groups * a->key_dim; }
INLINE int64_t channels_of(const Scan *a) { return inner_of(a) + 2 * keys_of(a); }

/* Where each part starts among the channels: q | k | v, or for Mamba-2, u | B | C. */
INLINE int64_t first_query(const Scan *a) { return a->is_delta ? 0 : inner_of(a) + keys_of(a); }
INLINE int64_t first_key(const Scan *a) { return a->is_delta ? keys_of(a) : inner_of(a); }
INLINE int64_t first_value(const Scan *a) { return a->is_delta ? 2 * keys_of(a) : 0; }

INLINE const float *x_row(const Scan *a, int64_t token) {
    return a->x + token * (inner_of(a) + a->recent.columns);
}

/* A position's inputs to the convolution, followed by its b | a, or its dt. */
INLINE const float *inputs_at(const Scan *a, const StateLine *line, int64_t position) {
    if (position < line->position) return recent_row(a->recent, line->source, position);
    return x_row(a, token_at(line, position)) + inner_of(a);
}

INLINE float *prepared_row(const Scan *a, const StateLine *line, int64_t position) {
    int64_t row = token_at(line, position) + (line - a->plan.lines + 1) * a->tail;
    return a->prepared + row * (channels_of(a) + 2 * a->heads);
}

static float dot_floats(const float *x, const float *y, int64_t count) {
    vec sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        sum = multiply_add(load_up_to(x + i, count - i, 0), load_up_to(y + i, count - i, 0), sum);
    return sum_lanes(sum);
}

/* The convolution and its SiLU, for `count` channels from `first`. Returns where they are. */
static float *convolve(const Scan *a, const StateLine *line, int64_t position, int64_t first,
                       int64_t count) {
    int64_t channels = channels_of(a), behind = a->width - 1;
    float *out = prepared_row(a, line, position) + first;
    const float *sums = a->conv + a->width * channels + first;
    for (int64_t tap = max(behind - position, 0); tap < a->width; tap++, sums = out) {
        const float *x = inputs_at(a, line, position - behind + tap) + first;
        const float *weights = a->conv + tap * channels + first;
        for (int64_t i = 0; i < count; i += LANES) {
            int64_t left = count - i;
            vec sum = multiply_add(load_up_to(weights + i, left, 0), load_up_to(x + i, left, 0),
                                   load_up_to(sums + i, left, 0));
            store_up_to(out + i, left, tap == behind ? times_sigmoid(sum, sum) : sum);
        }
    }
    return out;
}

static void scale_to_length(float *x, int64_t count, float length) {
    float scale = length / sqrtf(dot_floats(x, x, count) + 1e-6f);
    for (int64_t i = 0; i < count; i += LANES)
        store_up_to(x + i, count - i, load_up_to(x + i, count - i, 0) * scale);
}

static void prepare_group(const Scan *a, const StateLine *line, int64_t position, int64_t group) {
    int64_t dim = a->key_dim, members = a->heads / a->groups, values = members * a->value_dim;
    float *q = convolve(a, line, position, first_query(a) + group * dim, dim);
    float *k = convolve(a, line, position, first_key(a) + group * dim, dim);
    convolve(a, line, position, first_value(a) + group * values, values);
    if (a->is_delta) {
        scale_to_length(q, dim, 1 / sqrtf(dim));
        scale_to_length(k, dim, 1);
    }
    const float *gates = inputs_at(a, line, position) + channels_of(a);
    float *decays = prepared_row(a, line, position) + channels_of(a);
    for (int64_t head = group * members; head < (group + 1) * members; head++) {
        float raw = gates[a->is_delta ? a->heads + head : head] + a->rates[a->heads + head];
        float step = raw > 20 ? raw : log1pf(expf(raw));
        if (!a->is_delta)
            step = step < a->min_step ? a->min_step : step > a->max_step ? a->max_step : step;
        decays[head] = exponential(splat(a->rates[head] * step))[0];
        decays[a->heads + head] = a->is_delta ? 1 / (1 + expf(-gates[head])) : step;
    }
}

/* A sequence's first token also takes the positions that its state still lacks. */
KERNEL(prepare_scan, Scan) { /* a task per token and group */
    const StateLine *line = NULL;
    for (int64_t task = begin; task < end; task++) {
        int64_t token = task / a->groups, group = task % a->groups;
        if (task == begin || group == 0) line = line_of(a->plan, token);
        if (!line) continue;
        int64_t own = line->position + token - line->start;
        for (int64_t at = token == line->start ? line->committed : own; at <= own; at++)
            prepare_group(a, line, at, group);
    }
}

typedef struct {
    vec part[STRIP_VECTORS];
} StripRow;

INLINE StripRow load_strip_row(const float *source, int64_t count) {
    StripRow row = {0};
    UNROLLED for (int i = 0; i < STRIP_VECTORS; i++) {
        if (i * LANES < count) row.part[i] = load_up_to(source + i * LANES, count - i * LANES, 0);
    }
    return row;
}

INLINE void store_strip_row(float *target, int64_t count, StripRow row) {
    UNROLLED for (int i = 0; i < STRIP_VECTORS; i++) {
        if (i * LANES < count) store_up_to(target + i * LANES, count - i * LANES, row.part[i]);
    }
}

static void copy_strip(float *target, int64_t target_stride, const float *source,
                       int64_t source_stride, int64_t rows, int64_t count) {
    for (int64_t row = 0; row < rows; row++, target += target_stride, source += source_stride) {
        if (count == STRIP) store_strip_row(target, STRIP, load_strip_row(source, STRIP));
        else memcpy(target, source, count * sizeof(float));
    }
}

/* What a token does to the state: it decays it, and adds `news` under its key. */
typedef struct {
    const float *key;
    float decay;
    StripRow news;
} Change;

/* One pass over a strip, which makes the last token's change and looks up this token's query and
 * key. Each of the three may be left out, by a constant. Meanwhile a range of the strip's size is
 * fetched from `coming`, if that is given. */
INLINE void sweep(float *strip, int64_t rows, bool changes, const Change *change, const float *q,
                  StripRow *answer, const float *k, StripRow *held, const float *coming) {
    StripRow news = change->news, by_query = {0}, by_key = {0};
    const float *last_key = change->key;
    vec decay = splat(change->decay);
    for (int64_t row = 0; row < rows; row++, strip += STRIP) {
        if (coming) {
            UNROLLED for (int i = 0; i < STRIP; i += CACHE_LINE / 4) {
                __builtin_prefetch(coming + row * STRIP + i, 0, 2);
            }
        }
        vec added = splat(changes ? last_key[row] : 0);
        vec query = splat(answer ? q[row] : 0), key = splat(held ? k[row] : 0);
        UNROLLED for (int i = 0; i < STRIP_VECTORS; i++) {
            vec state = load(strip + i * LANES);
            if (changes) {
                state = multiply_add(added, news.part[i], state * decay);
                store(strip + i * LANES, state);
            }
            if (answer) by_query.part[i] = multiply_add(query, state, by_query.part[i]);
            if (held) by_key.part[i] = multiply_add(key, state, by_key.part[i]);
        }
    }
    if (answer) *answer = by_query;
    if (held) *held = by_key;
}

/* A token's result is worked out from the state before it, so its own change can wait for the next
 * token's sweep. The step's last token, which is never committed, makes none. */
INLINE void scan_strip(const Scan *a, const StateLine *line, int64_t head, int64_t first,
                       float *strip, bool corrects, bool prefetches) {
    int64_t rows = a->key_dim, dim = a->value_dim, count = min(dim - first, STRIP);
    int64_t keys = head / (a->heads / a->groups) * rows, column = head * dim + first;
    const float *source = a->states + (line->source * a->heads + head) * rows * dim;
    float *target = a->states + (line->target * a->heads + head) * rows * dim;
    /* Between them, a head's strips fetch the next head, in the order of its addresses. */
    const float *coming = prefetches ? source + rows * (dim + first) : NULL;
    if (count < STRIP || !line->committed) memset(strip, 0, rows * STRIP * sizeof(float));
    if (line->committed) copy_strip(strip, STRIP, source + first, dim, rows, count);

    Change change = {0};
    int64_t stop = line->position + line->count;
    for (int64_t at = line->committed; at < stop; at++) {
        const float *row = prepared_row(a, line, at), *v = row + first_value(a) + column;
        const float *q = row + first_query(a) + keys, *k = row + first_key(a) + keys;
        if (at + 1 < stop) {
            int64_t next = prepared_row(a, line, at + 1) - row;
            for (int64_t i = 0; i < rows; i += CACHE_LINE / 4) {
                __builtin_prefetch(q + next + i);
                __builtin_prefetch(k + next + i);
            }
            for (int64_t i = 0; i < count; i += CACHE_LINE / 4) __builtin_prefetch(v + next + i);
            __builtin_prefetch(row + next + channels_of(a) + head);
            __builtin_prefetch(row + next + channels_of(a) + a->heads + head);
        }
        StripRow answer = {0}, held = {0}, *wanted = corrects ? &held : NULL;
        bool is_first = at == line->committed, is_new = at >= line->position;
        const float *fetched = at == line->position ? coming : NULL;
        if (is_first && !is_new) {
            if (corrects) sweep(strip, rows, false, &change, q, NULL, k, wanted, NULL);
        } else if (is_first) sweep(strip, rows, false, &change, q, &answer, k, wanted, fetched);
        else if (fetched) sweep(strip, rows, true, &change, q, &answer, k, wanted, fetched);
        else sweep(strip, rows, true, &change, q, &answer, k, wanted, NULL);
        if (at == line->commit) copy_strip(target + first, dim, strip, STRIP, rows, count);

        float decay = row[channels_of(a) + head], strength = row[channels_of(a) + a->heads + head];
        float overlap = is_new ? dot_floats(q, k, rows) : 0;
        StripRow value = load_strip_row(v, count);
        change.key = k, change.decay = decay;
        UNROLLED for (int i = 0; i < STRIP_VECTORS; i++) {
            vec news = strength * (corrects ? value.part[i] - decay * held.part[i] : value.part[i]);
            answer.part[i] = decay * answer.part[i] + overlap * news;
            if (!corrects) answer.part[i] += a->rates[2 * a->heads + head] * value.part[i];
            change.news.part[i] = news;
        }
        if (is_new)
            store_strip_row(a->out + token_at(line, at) * inner_of(a) + column, count, answer);
    }
}

KERNEL(scan, Scan) { /* a task per sequence, head and strip */
    int64_t strips = ceil_div(a->value_dim, STRIP);
    float *strip = workspace_of(a->workspace, thread);
    for (int64_t task = begin; task < end; task++) {
        const StateLine *line = a->plan.lines + task / strips / a->heads;
        if (!line->count) continue;
        int64_t head = task / strips % a->heads, first = task % strips * STRIP;
        bool prefetches = line->committed && head + 1 < a->heads && first + STRIP <= a->value_dim;
        if (a->is_delta) scan_strip(a, line, head, first, strip, true, prefetches);
        else scan_strip(a, line, head, first, strip, false, prefetches);
    }
}

static void apply_gate(float *y, const float *z, int64_t count, bool is_sigmoid) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec gate = load_up_to(z + i, count - i, 0);
        vec factor = times_sigmoid(is_sigmoid ? splat(1) : gate, gate);
        store_up_to(y + i, count - i, load_up_to(y + i, count - i, 0) * factor);
    }
}

/* The norm and the gate. Nothing reads `recent` any more, so it can be written. */
KERNEL(finish_scan, Scan) { /* a task per token and group */
    const StateLine *line = NULL;
    int64_t run = inner_of(a) / a->groups, share = a->recent.columns / a->groups;
    for (int64_t task = begin; task < end; task++) {
        int64_t token = task / a->groups, group = task % a->groups;
        if (task == begin || group == 0) line = line_of(a->plan, token);
        float *y = a->out + token * inner_of(a) + group * run;
        if (!line) {
            memset(y, 0, run * sizeof(float)); /* else it could hold slow subnormal numbers */
            continue;
        }
        for (int64_t i = 0; a->is_delta && i < run; i += a->value_dim)
            normalize(y + i, y + i, a->value_dim, (Norm){a->gain, NULL, a->eps});
        apply_gate(y, x_row(a, token) + group * run, run, a->gate_is_sigmoid);
        if (!a->is_delta && a->gain)
            normalize(y, y, run, (Norm){a->gain + group * run, NULL, a->eps});

        int64_t own = line->position + token - line->start, first = first_to_keep(line, a->width);
        for (int64_t at = token == line->start ? first : max(first, own); at <= own; at++)
            memcpy(recent_row(a->recent, line->target, at) + group * share,
                   inputs_at(a, line, at) + group * share, share * sizeof(float));
    }
}
