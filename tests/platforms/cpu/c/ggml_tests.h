/* tests/gguf_models checks the weights that are read back against the gguf library's. */
#pragma once

#include "harness.h"

static Matrix new_ggml(Format format, int outputs) {
    Matrix m = {NULL, format, 2 * group_inputs(format), outputs, false, group_inputs(format), 0, 0};
    m.panels = garbage(panel_count(&m) * panel_size(&m));
    return m;
}

static float *read_back(Matrix m) {
    int32_t *ids = zeros(4 * m.outputs);
    for (int i = 0; i < m.outputs; i++) ids[i] = i;
    Embed args = {garbage(4 * m.outputs * m.inputs), m, ids, 1, NULL};
    RUN(embed, m.outputs, args);
    return args.out;
}

/* Activations are whole and reach 127, so rounding loses nothing. With `is_extreme`, rows of
 * weights are all zeros or all ones in their bits, and every activation is 127 or -127. */
static void test_ggml(Format format, int rows, bool is_extreme) {
    Matrix m = new_ggml(format, (rows > 4 ? 1 : 5) * PANEL + 3);
    int size = stored_size(format), scale_at = format == Q6_K ? size - 2 : 0;
    char *stored = zeros(2 * m.outputs * size);
    for (int group = 0; group < 2 * m.outputs; group++) {
        char *own = stored + group * size;
        for (int i = 0; i < size; i++) own[i] = is_extreme ? -(group / 2 % 2) : rand();
        if (is_extreme && format == Q6_K) memset(own + 192, 0x80, 16);
        for (int i = 0; i <= has_minimums(format); i++)
            memcpy(own + scale_at + 2 * i, &(uint16_t){(rand() & 0x83FF) | 0x2000}, 2);
    }
    Pack pack = {m, stored, NULL, NULL, NULL};
    RUN(pack, panel_count(&m), pack);
    float *weights = read_back(m), *x = zeros(4 * rows * m.inputs);
    for (int i = 0; i < rows * m.inputs; i++) {
        x[i] = is_extreme ? (i < m.inputs ? 127 : -127) : i % 32 ? rand() % 255 - 127 : 127;
        if (i / m.group_size % 2) x[i] /= 4;
    }
    RoundRows round = {garbage(rows * m.inputs / 32 * sizeof(Block)),
                       x,
                       m.inputs,
                       format,
                       1,
                       {0},
                       new_workspace(4 * m.inputs)};
    RUN(round_rows, rows, round);
    Linear args = {.out = garbage(4 * rows * m.outputs),
                   .x = round.out,
                   .terms = 1,
                   .rows = rows,
                   .num_runs = 1,
                   .matrix = m};
    SYMBOL(linear)(&args, 0, panel_count(&m), 0); /* one range, so that panels are streamed */
    for (int at = 0; at < rows * m.outputs; at++) {
        double exact = 0, size = 0;
        for (int i = 0; i < m.inputs; i++) {
            double term = x[at / m.outputs * m.inputs + i] * weights[at % m.outputs * m.inputs + i];
            exact += term, size += fabs(term);
        }
        CHECK(fabs(args.out[at] - exact) <= 2e-6 * size);
    }
    free_all();
}

/* Row 0 is zeros, and row 1 has a NaN. The others are nearly normal. */
static void test_quantize(Format format, double most_error) {
    Matrix m = new_ggml(format, PANEL + 3);
    float *values = zeros(4 * m.outputs * m.inputs);
    for (int i = m.inputs; i < m.outputs * m.inputs; i++)
        for (int term = 0; term < 8; term++) values[i] += (rand() % 2001 - 1000) * 1e-5f;
    values[m.inputs] = NAN;
    Quantize args = {m, (char *)values, FLOAT32};
    RUN(quantize, panel_count(&m), args);
    float *rounded = read_back(m);
    double errors = 0, squares = 0;
    for (int i = 0; i < m.inputs; i++) CHECK(rounded[i] == 0);
    CHECK(isnan(rounded[m.inputs]));
    for (int i = 2 * m.inputs; i < m.outputs * m.inputs; i++)
        errors += pow(rounded[i] - values[i], 2), squares += pow(values[i], 2);
    CHECK(sqrt(errors / squares) < most_error);
    free_all();
}
