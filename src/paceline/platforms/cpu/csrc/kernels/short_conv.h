/* The op `short_conv`. */
#pragma once

#include "../states.h"
#include "vector.h"

typedef struct {
    float *out;
    const float *x, *conv;
    Recent recent;
    const StateLine *lines;
    int64_t width;
    int64_t run, runs; /* a task's columns, and a sequence's tasks */
} ShortConv;

/* b * u, from a column on. */
INLINE vec gated_input(const ShortConv *a, const StateLine *line, int64_t position, int64_t column,
                       int64_t left) {
    if (position < line->position)
        return load_up_to(recent_row(a->recent, line->source, position) + column, left, 0);
    const float *b = a->x + token_at(line, position) * 3 * a->recent.columns + column;
    return load_up_to(b, left, 0) * load_up_to(b + 2 * a->recent.columns, left, 0);
}

/* A task is alone with its columns, so it can overwrite them in `recent` once it has read them. */
KERNEL(short_conv, ShortConv) { /* a task per sequence and run of columns */
    int64_t channels = a->recent.columns, behind = a->width - 1;
    for (int64_t task = begin; task < end; task++) {
        const StateLine *line = a->lines + task / a->runs;
        int64_t first = task % a->runs * a->run, last = min(first + a->run, channels);
        int64_t stop = line->position + line->count;
        for (int64_t position = line->position; position < stop; position++) {
            int64_t token = token_at(line, position);
            for (int64_t i = first; i < last; i += LANES) {
                int64_t left = last - i;
                vec sum = load_up_to(a->conv + a->width * channels + i, left, 0);
                for (int64_t tap = max(behind - position, 0); tap < a->width; tap++)
                    sum = multiply_add(load_up_to(a->conv + tap * channels + i, left, 0),
                                       gated_input(a, line, position - behind + tap, i, left), sum);
                vec gate = load_up_to(a->x + (3 * token + 1) * channels + i, left, 0);
                store_up_to(a->out + token * channels + i, left, gate * sum);
            }
        }
        for (int64_t position = first_to_keep(line, a->width); position < stop; position++) {
            float *kept = recent_row(a->recent, line->target, position);
            for (int64_t i = first; i < last; i += LANES)
                store_up_to(kept + i, last - i, gated_input(a, line, position, i, last - i));
        }
    }
}
