/* `apply_gates`, as ops/gates.py specifies it. */
#pragma once

#include "functions.h"

typedef enum { GATE_SIGMOID, GATE_SOFTPLUS, GATE_IDENTITY, GATE_GELU_TANH } GateFunction;

typedef struct {
    float *out;
    const float *x, *gates;
    int64_t width, gates_width, start, run, function;
} ApplyGates;

INLINE vec times_gate(vec x, vec gate, GateFunction function) {
    if (function == GATE_SIGMOID) return times_sigmoid(x, gate);
    if (function == GATE_IDENTITY) return x * gate;
    if (function == GATE_GELU_TANH) return x * activate(GELU_TANH, gate);
    /* log(1 + e) = 2 artanh(z), and z is at most 1/3, so seven terms reach float32's precision. */
    vec e = exponential(-magnitude(gate)), z = e / (2.0f + e), series = splat(1.0f / 13);
    UNROLLED for (int power = 11; power > 0; power -= 2) series =
        multiply_add(series, z * z, splat(1.0f / power));
    return x * multiply_add(2.0f * z, series, blend(gate < 0.0f, splat(0), gate));
}

KERNEL(apply_gates, ApplyGates) { /* a task per row */
    int64_t length = a->run == 1 ? a->width : a->run;
    for (int64_t row = begin; row < end; row++) {
        const float *gates = a->gates + row * a->gates_width + a->start;
        for (int64_t at = row * a->width; at < (row + 1) * a->width; at += length, gates++)
            for (int64_t i = 0; i < length; i += LANES) {
                vec gate = a->run == 1 ? load_up_to(gates + i, length - i, 0) : splat(*gates);
                vec x = load_up_to(a->x + at + i, length - i, 0);
                store_up_to(a->out + at + i, length - i, times_gate(x, gate, a->function));
            }
    }
}
