/* min_p, top_k and top_p: each raises a floor, and the logits below it are banned. */
#pragma once

#include "../tables.h"
#include "select.h"

typedef struct {
    Logits logits;
    Tables tables;
    Workspace scratch; /* float32 [2, vocab] */
} Truncate;

/* The lowest logit that has `weight`, when the best has 1. */
static float logit_of_weight(double weight, float best, float temperature) {
    double exact = best + temperature * log(weight);
    float rounded = exact;
    return rounded < exact ? nextafterf(rounded, INFINITY) : rounded;
}

/* Tokens lighter than the result cannot together make up `dropped`. A few quick passes that raise
 * it leave far fewer tokens for the exact search. */
static double negligible_weight(const float *weights, int64_t vocab, double dropped) {
    double low = dropped / vocab, high = 1;
    for (int pass = 0; pass < 4; pass++) {
        double middle = sqrt(low * high);
        if (sum_below(middle, weights, vocab) < 0.999 * dropped) low = 0.999 * middle;
        else high = middle;
    }
    return low;
}

static float top_p_floor(const float *x, int64_t vocab, float floor, float best,
                         const FloatSettings *settings, float *scratch) {
    float temperature = settings->temperature, *values = scratch, *weights = scratch + vocab;
    double total = total_weight(x, vocab, floor, best, temperature, weights);
    double negligible = negligible_weight(weights, vocab, (1.0 - settings->top_p) * total);
    floor = fmaxf(floor, fminf(logit_of_weight(negligible, best, temperature), best));
    int64_t count = keep_from(floor, x, vocab, values);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_up_to(values + i, count - i, best);
        store_up_to(weights + i, count - i, exponential((value - best) / temperature));
    }
    return cut_off(values, weights, count, settings->top_p * total);
}

KERNEL(truncate, Truncate) { /* a task per sequence */
    int64_t vocab = a->logits.vocab;
    float *scratch = workspace_of(a->scratch, thread);
    for (int64_t seq = begin; seq < end; seq++) {
        int32_t row = a->tables.schedule[seq].row, top_k = a->tables.ints[row].top_k;
        const FloatSettings *settings = &a->tables.floats[row];
        if (settings->temperature == 0) continue;
        float *x = logits_row(a->logits, seq), best = row_max(x, vocab), floor = -INFINITY;
        if (!isfinite(best)) continue;

        if (settings->min_p > 0)
            floor = logit_of_weight(settings->min_p, best, settings->temperature);
        if (top_k > 0 && top_k < vocab) floor = fmaxf(floor, kth_largest(x, vocab, top_k, scratch));
        if (settings->top_p < 1) floor = top_p_floor(x, vocab, floor, best, settings, scratch);

        for (int64_t i = 0; i < vocab; i += LANES) {
            vec value = load_up_to(x + i, vocab - i, 0);
            store_up_to(x + i, vocab - i, blend(value < floor, splat(-INFINITY), value));
        }
    }
}
