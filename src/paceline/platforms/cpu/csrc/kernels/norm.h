/* RMS normalisation and, with a bias, LayerNorm. */
#pragma once

#include "vector.h"

typedef struct {
    const float *weight, *bias;
    double eps;
} Norm;

static float mean_of(const float *x, int64_t width) {
    vec total = splat(0);
    for (int64_t i = 0; i < width; i += LANES) total += load_up_to(x + i, width - i, 0);
    return sum_lanes(total) / width;
}

/* `out` may be `x`. */
static void normalize(float *out, const float *x, int64_t width, Norm norm) {
    float mean = norm.bias ? mean_of(x, width) : 0;
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = load_up_to(x + i, width - i, mean) - mean;
        squares = multiply_add(value, value, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / width + (float)norm.eps);
    for (int64_t i = 0; i < width; i += LANES) {
        int64_t left = width - i;
        vec y = (load_up_to(x + i, left, 0) - mean) * scale * load_up_to(norm.weight + i, left, 0);
        store_up_to(out + i, left, norm.bias ? y + load_up_to(norm.bias + i, left, 0) : y);
    }
}
