/* The halves of two RMS norms whose columns are spread over ranks. See platforms/split_ops.py. */
#pragma once

#include "vector.h"

typedef struct {
    float *x; /* [rows, width]: the first run, then the second, then other columns */
    int64_t width;
    float *means; /* [rows, 2] */
    const float *gains[2];
    int64_t sizes[2], divisors[2];
    double eps;
} SplitNorms;

KERNEL(mean_squares, SplitNorms) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        const float *x = a->x + row * a->width;
        for (int run = 0; run < 2; x += a->sizes[run++]) {
            vec squares = splat(0);
            for (int64_t i = 0; i < a->sizes[run]; i += LANES) {
                vec value = load_up_to(x + i, a->sizes[run] - i, 0);
                squares = multiply_add(value, value, squares);
            }
            a->means[2 * row + run] = sum_lanes(squares) / a->divisors[run];
        }
    }
}

KERNEL(normalize_by, SplitNorms) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        float *x = a->x + row * a->width;
        for (int run = 0; run < 2; x += a->sizes[run++]) {
            float scale = 1 / sqrtf(a->means[2 * row + run] + (float)a->eps);
            for (int64_t i = 0, left; (left = a->sizes[run] - i) > 0; i += LANES) {
                vec gain = load_up_to(a->gains[run] + i, left, 0);
                store_up_to(x + i, left, load_up_to(x + i, left, 0) * scale * gain);
            }
        }
    }
}
