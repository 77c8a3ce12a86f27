/* Log-probabilities, ranks and the best tokens. */
#pragma once

#include "../tables.h"
#include "select.h"

typedef struct {
    float *values;
    int32_t *ranks, *top_ids;
    float *top_values;
    Logits logits;
    const int32_t *chosen, *extra_ids;
    const float *temperatures;
    int64_t extras, top_n, normalize;
    Workspace scratch; /* 8 bytes for each token */
} Score;

static int32_t rank_of(float logit, const float *x, int64_t vocab) {
    ivec greater = {0};
    for (int64_t i = 0; i < vocab; i += LANES)
        greater -= load_up_to(x + i, vocab - i, -INFINITY) > logit;
    int32_t rank = 1;
    for (int lane = 0; lane < LANES; lane++) rank += greater[lane];
    return rank;
}

static int compare_entries(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static void find_top(int32_t *ids, int64_t n, const float *x, int64_t vocab, void *scratch) {
    uint32_t last = order_key(kth_largest(x, vocab, n, scratch));
    uint64_t *entries = scratch; /* they sort by falling logit, then by rising id */
    int64_t found = 0, ties = 0;
    for (int64_t id = 0; id < vocab; id++) {
        uint32_t key = order_key(x[id]);
        if (key > last || (key == last && ties++ < n)) entries[found++] = (uint64_t)~key << 32 | id;
    }
    qsort(entries, found, sizeof *entries, compare_entries);
    for (int64_t i = 0; i < n; i++) ids[i] = (uint32_t)entries[i];
}

KERNEL(score, Score) { /* a task per row of logits */
    int64_t vocab = a->logits.vocab, width = 1 + a->extras;
    for (int64_t seq = begin; seq < end; seq++) {
        const float *x = logits_row(a->logits, seq);
        float temperature = a->temperatures[seq], best = 0, log_total = 0;
        if (a->normalize) {
            best = row_max(x, vocab);
            log_total = log(total_weight(x, vocab, -INFINITY, best, temperature, NULL));
        }
        for (int64_t i = 0; i < width; i++) {
            float logit = x[i ? a->extra_ids[seq * a->extras + i - 1] : max(a->chosen[seq], 0)];
            a->values[seq * width + i] = (logit - best) / temperature - log_total;
            a->ranks[seq * width + i] = rank_of(logit, x, vocab);
        }
        if (a->top_n == 0) continue;
        int32_t *ids = a->top_ids + seq * a->top_n;
        find_top(ids, a->top_n, x, vocab, workspace_of(a->scratch, thread));
        for (int64_t i = 0; i < a->top_n; i++)
            a->top_values[seq * a->top_n + i] = (x[ids[i]] - best) / temperature - log_total;
    }
}
