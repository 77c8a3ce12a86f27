/* Activation functions, built on `exponential`. */
#pragma once

#include "vector.h"

typedef enum { IDENTITY, SILU, GELU_TANH, GELU, RELU2, CLAMPED_GATE } Function;

/* See platforms/tensors.py. */
typedef struct {
    double gate_limit, up_limit, slope, offset;
} ClampedGate;

/* x / (1 + e^-t) */
INLINE vec times_sigmoid(vec x, vec t) {
    vec e = exponential(-magnitude(t));
    return blend(t < 0.0f, x * e, x) / (1.0f + e);
}

/* The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun. */
INLINE vec gelu(vec x) {
    vec t = 1.0f / multiply_add(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
    vec series = multiply_add(t, splat(1.061405429f), splat(-1.453152027f));
    series = multiply_add(series, t, splat(1.421413741f));
    series = multiply_add(series, t, splat(-0.284496736f));
    series = multiply_add(series, t, splat(0.254829592f));
    vec tail = 0.5f * t * series * exponential(-0.5f * x * x);
    return x * blend(x < 0.0f, tail, 1.0f - tail);
}

INLINE vec activate(Function function, vec x) {
    switch (function) {
    case SILU: return times_sigmoid(x, x);
    case GELU_TANH: return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
    case GELU: return gelu(x);
    case RELU2: return blend(x < 0.0f, splat(0), x * x);
    default: return x;
    }
}

/* NaN passes through the limits. */
INLINE vec clamped_gate(const ClampedGate *clamps, vec gate, vec up) {
    vec top = splat(clamps->gate_limit), limit = splat(clamps->up_limit);
    gate = blend(gate > top, top, gate);
    up = blend(up > limit, limit, blend(up < -limit, -limit, up));
    return times_sigmoid(gate, (float)clamps->slope * gate) * (up + (float)clamps->offset);
}

/* cap * tanh(x / cap). Near zero, where the exponential form cancels, a series takes over. */
INLINE vec soft_cap(vec x, float cap) {
    vec t = x * (1 / cap), square = t * t, e = exponential(-2.0f * magnitude(t));
    vec far = cap * (1.0f - e) / (1.0f + e);
    vec series = multiply_add(square, splat(-17.0f / 315), splat(2.0f / 15));
    series = multiply_add(series, square, splat(-1.0f / 3));
    series = multiply_add(series, square, splat(1));
    return blend(square < 0.04f, x * series, blend(x < 0.0f, -far, far));
}
