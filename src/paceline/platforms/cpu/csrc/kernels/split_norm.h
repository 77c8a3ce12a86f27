/* The halves of RMS norms whose columns are spread over ranks. See platforms/split_ops.py. */
#pragma once

#include "vector.h"

typedef struct {
    const float *gains;
    int64_t size, divisor;
} NormedRun;

typedef struct {
    float *x; /* [rows, width]: the runs, then other columns */
    int64_t width;
    float *means; /* [rows, count] */
    double eps;
    int64_t count;
    NormedRun runs[2];
} SplitNorms;

KERNEL(mean_squares, SplitNorms) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        const float *x = a->x + row * a->width;
        float *means = a->means + row * a->count;
        for (const NormedRun *run = a->runs; run < a->runs + a->count; x += run++->size) {
            vec squares = splat(0);
            for (int64_t i = 0; i < run->size; i += LANES) {
                vec value = load_up_to(x + i, run->size - i, 0);
                squares = multiply_add(value, value, squares);
            }
            *means++ = sum_lanes(squares) / run->divisor;
        }
    }
}

KERNEL(normalize_by, SplitNorms) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        float *x = a->x + row * a->width;
        const float *means = a->means + row * a->count;
        for (const NormedRun *run = a->runs; run < a->runs + a->count; x += run++->size) {
            float scale = 1 / sqrtf(*means++ + (float)a->eps);
            for (int64_t i = 0; i < run->size; i += LANES) {
                int64_t left = run->size - i;
                vec gain = load_up_to(run->gains + i, left, 0);
                store_up_to(x + i, left, load_up_to(x + i, left, 0) * scale * gain);
            }
        }
    }
}
