/* See ops/timestamps.py. */
#pragma once

#include "../tables.h"
#include "select.h"

typedef struct {
    Logits logits;
    const int32_t *seqs;
    int64_t first;
} PreferTimestamps;

KERNEL(prefer_timestamps, PreferTimestamps) { /* a task per listed sequence */
    int64_t count = a->logits.vocab - a->first;
    for (int64_t i = begin; i < end; i++) {
        float *x = logits_row(a->logits, a->seqs[i]), best = row_max(x + a->first, count);
        if (!isfinite(best)) continue;
        double total = total_weight(x + a->first, count, -INFINITY, best, 1, NULL);
        if (best + log(total) > row_max(x, a->first))
            for (int64_t id = 0; id < a->first; id++) x[id] = -INFINITY;
    }
}
