/* RMS normalisation. */
#pragma once

#include "vector.h"

typedef struct {
    const float *weight;
    double eps;
} Norm;

/* `out` may be `x`. */
static void normalize(float *out, const float *x, int64_t width, Norm norm) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = load_up_to(x + i, width - i, 0);
        squares = multiply_add(value, value, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / width + (float)norm.eps);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = load_up_to(x + i, width - i, 0) * scale;
        store_up_to(out + i, width - i, value * load_up_to(norm.weight + i, width - i, 0));
    }
}

typedef struct {
    float *out;
    const float *x;
    int64_t width;
    Norm norm;
} NormalizeRows;

KERNEL(normalize_rows, NormalizeRows) { /* a task per row */
    for (int64_t row = begin; row < end; row++)
        normalize(a->out + row * a->width, a->x + row * a->width, a->width, a->norm);
}
