#include "harness.h"

static Matrix pack(const float *values, Format format, int inputs, int outputs, bool gated) {
    int count = inputs * outputs * (1 + gated);
    char *source = zeros(count * element_size(format));
    for (int i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, 4);
        if (format == BFLOAT16) bits >>= 16;
        if (format == FLOAT16 && bits)
            bits = bits >> 31 << 15 | (((bits >> 13) - (112 << 10)) & 0x7FFF);
        memcpy(source + i * element_size(format), &bits, element_size(format));
    }
    Pack args = {{NULL, format, inputs, outputs, gated}, source};
    args.matrix.panels = zeros(panel_count(&args.matrix) * panel_size(&args.matrix));
    RUN(pack, panel_count(&args.matrix), args);
    return args.matrix;
}

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static void test_linear(Format format, int rows, int inputs, int outputs, bool gated) {
    float *weight = random_floats(2 * outputs * inputs), *bias = random_floats(2 * outputs);
    float *x = random_floats(rows * inputs), *residual = random_floats(rows * outputs);
    Linear args = {
        .out = garbage(4 * rows * outputs),
        .x = x,
        .rows = rows,
        .row_blocks = 1 + rows / 20,
        .matrix = pack(weight, format, inputs, outputs, gated),
        .bias = (float *)pack(bias, FLOAT32, 1, outputs, gated).panels,
        .residual = residual,
    };
    RUN(linear, args.row_blocks * panel_count(&args.matrix), args);
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < outputs; i++) {
            double y = dot(x + row * inputs, weight + i * inputs, inputs) + bias[i];
            double up = dot(x + row * inputs, weight + (outputs + i) * inputs, inputs);
            if (gated) y = y / (1 + exp(-y)) * (up + bias[outputs + i]);
            CHECK_CLOSE(args.out[row * outputs + i], y + residual[row * outputs + i], 1e-6);
        }
    free_all();
}

static void test_embed_and_norm(Format format, int width, int vocab) {
    float *weight = random_floats(vocab * width);
    int32_t ids[] = {vocab - 1, 0, vocab / 2};
    Embed embed = {garbage(4 * COUNT(ids) * width), pack(weight, format, width, vocab, false), ids};
    RUN(embed, COUNT(ids), embed);
    NormalizeRows rows = {
        garbage(4 * COUNT(ids) * width), embed.out, width, {random_floats(width), 0.1}};
    RUN(normalize_rows, COUNT(ids), rows);
    for (int token = 0; token < COUNT(ids); token++) {
        CHECK(memcmp(embed.out + token * width, weight + ids[token] * width, 4 * width) == 0);
        double expected[width];
        plain_norm(expected, embed.out + token * width, width, rows.norm);
        for (int i = 0; i < width; i++) CHECK_CLOSE(rows.out[token * width + i], expected[i], 1e-6);
    }
    free_all();
}
