#pragma once

#include "harness.h"

/* A packed matrix, and the same numbers as plain floats. */
typedef struct {
    Matrix matrix;
    float *plain;
} Weight;

static char *encode(const float *values, Format format, int count) {
    char *bytes = zeros(count * element_size(format));
    for (int i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, 4);
        if (format == BFLOAT16) bits >>= 16;
        if (format == FLOAT16 && bits)
            bits = bits >> 31 << 15 | (((bits >> 13) - (112 << 10)) & 0x7FFF);
        memcpy(bytes + i * element_size(format), &bits, element_size(format));
    }
    return bytes;
}

static float plain_f8(uint8_t bits) {
    int exponent = bits >> 3 & 15, fraction = bits & 7;
    float size = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
    return bits >> 7 ? -size : size;
}

/* Draws every value that the format has, with scales that keep the weights near 1. */
static Pack random_quantized(Matrix m, int count, float *plain) {
    int groups = count / m.group_size, limit = m.format == INT4 ? 8 : 128;
    float *scales = random_floats(groups), *points = zeros(4 * groups);
    char *values = zeros(count);
    for (int g = 0; g < groups; g++) {
        scales[g] /= limit;
        points[g] = m.has_zeros ? rand() % (2 * limit) - limit : 0;
    }
    for (int i = 0; i < count; i++) {
        int value = rand() % (2 * limit) - limit, g = i / m.group_size;
        if (m.format == FLOAT8 && (value & 127) == 127) value = 0; /* NaN */
        values[i] = value;
        plain[i] = scales[g] * (m.format == FLOAT8 ? plain_f8(value) : value - points[g]);
    }
    return (Pack){m, values, encode(scales, m.scale_format, groups),
                  encode(points, BFLOAT16, groups), NULL};
}

static Pack random_float4s(Matrix m, int count, float *plain) {
    static const float sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    int groups = count / m.group_size;
    uint8_t *values = zeros(count / 2), *scales = zeros(groups);
    float *globals = random_floats(count / m.inputs);
    for (int row = 0; row < count / m.inputs; row++) globals[row] /= 1024;
    for (int g = 0; g < groups; g++)
        scales[g] = m.scale_format == FLOAT8 ? rand() % 127 + rand() % 2 * 128 : 128 + rand() % 7;
    for (int i = 0; i < count; i++) {
        int code = rand() % 16, bits = scales[i / m.group_size];
        float scale = m.scale_format == FLOAT8 ? plain_f8(bits) : ldexpf(1, bits - 127);
        values[i / 2] |= code << i % 2 * 4;
        plain[i] = (code & 8 ? -1 : 1) * sizes[code & 7] * scale * globals[i / m.inputs];
    }
    return (Pack){m, (char *)values, (char *)scales, NULL, (char *)globals};
}

static Weight random_weight(Matrix m) {
    int count = m.inputs * m.outputs << m.gated;
    if (!m.group_size) m.group_size = m.inputs;
    m.panels = zeros(panel_count(&m) * panel_size(&m));
    float *plain = random_floats(count);
    Format source = m.format == BFLOAT16_TWINS ? BFLOAT16 : m.format;
    Pack args = m.format == FLOAT4       ? random_float4s(m, count, plain)
                : is_quantized(m.format) ? random_quantized(m, count, plain)
                                         : (Pack){m, encode(plain, source, count), 0, 0, 0};
    RUN(pack, panel_count(&m), args);
    return (Weight){m, plain};
}

/* Any shape and format of header that `format` allows. */
static Matrix odd_matrix(Format format, int outputs, bool gated) {
    Matrix m = {.format = format, .inputs = 1 + rand() % 40, .outputs = outputs, .gated = gated};
    if (format == BFLOAT16_TWINS) m.inputs *= 2;
    if (!is_quantized(format)) return m;
    if (format == FLOAT4) {
        m.scale_format = rand() % 2 ? FLOAT8 : EXPONENT;
        m.group_size = m.scale_format == FLOAT8 ? 16 : 32;
        m.inputs = BLOCK_INPUTS * (1 + rand() % 5);
        return m;
    }
    m.group_size = BLOCK_INPUTS * (int[]){1, 1, 2, 5}[rand() % 4];
    m.inputs = m.group_size * (1 + rand() % 3);
    m.scale_format = rand() % (BFLOAT16 + 1);
    m.has_zeros = is_integer(format) && rand() % 2;
    return m;
}

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

/* Rounds `x` for a matrix that takes blocks, and overwrites it with what the blocks hold. */
static const char *prepare(float *x, int rows, const Matrix *m, int terms) {
    int count = rows * m->inputs;
    if (m->format == BFLOAT16_TWINS) { /* which holds these values exactly */
        RoundRows args = {garbage(2 * count), x, m->inputs, m->format, 1, {0}, new_workspace(8)};
        RUN(round_rows, rows, args);
        return args.out;
    }
    if (!takes_blocks(m->format)) return (char *)x;
    RoundRows args = {garbage(count / BLOCK_INPUTS * terms * sizeof(Block)),
                      x,
                      m->inputs,
                      m->format,
                      terms,
                      {0},
                      new_workspace(4 * m->inputs)};
    RUN(round_rows, rows, args);
    for (int i = 0; i < count; i++) {
        double held = 0;
        if (m->format == FLOAT4) {
            const Block *block = (Block *)args.out + i / BLOCK_SHORTS;
            int32_t word = block->words[i % BLOCK_SHORTS / 8 * 4 + i % 4];
            held = (double)block->scale * (int16_t)(word >> (i & 4) * 4);
        }
        for (int term = 0; term < terms && m->format != FLOAT4; term++) {
            const Block *block = (Block *)args.out + i / BLOCK_INPUTS * terms + term;
            held += (double)block->scale * ((int8_t *)block->words)[i % BLOCK_INPUTS];
        }
        CHECK(fabs(held - x[i]) <= 2.01 / pow(254, terms));
        x[i] = held;
    }
    return (char *)args.out;
}

static void test_linear(Format format, int rows, int outputs, bool gated) {
    Weight weight = random_weight(odd_matrix(format, outputs, gated));
    Weight bias = random_weight((Matrix){.inputs = 1, .outputs = outputs, .gated = gated});
    int inputs = weight.matrix.inputs, width = outputs << gated;
    int terms = format == FLOAT4 ? 2 : 1 + rand() % 2;
    float *x = random_floats(rows * inputs), *residual = random_floats(rows * width);
    Linear args = {
        .out = garbage(4 * rows * outputs),
        .x = prepare(x, rows, &weight.matrix, terms),
        .terms = terms,
        .rows = rows,
        .num_runs = 1 + rows / 20,
        .matrix = weight.matrix,
        .bias = (float *)bias.matrix.panels,
        .residual = residual,
        .function = rand() % (GELU + 1),
    };
    RUN(linear, args.num_runs * panel_count(&args.matrix), args);
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < outputs; i++) {
            double y[2] = {0, 1};
            for (int half = 0, at = i; half <= gated; half++, at += outputs)
                y[half] = dot(x + row * inputs, weight.plain + at * inputs, inputs) +
                          bias.plain[at] + residual[row * width + at];
            double error = args.out[row * outputs + i] - plain_function(args.function, y[0]) * y[1];
            double tolerance = is_quantized(format) ? 1e-4 : 1e-6; /* other sums are exact */
            CHECK(fabs(error) <= tolerance * (1 + fabs(y[0])) * (1 + fabs(y[1])));
        }

    Linear alone = args;
    alone.out = garbage(4 * outputs);
    alone.rows = alone.num_runs = 1;
    RUN(linear, panel_count(&args.matrix), alone);
    CHECK(memcmp(alone.out, args.out, 4 * outputs) == 0);
    free_all();
}

/* The largest weights times the largest shorts, all of one sign. */
static void test_float4_sums_do_not_overflow(void) {
    enum { INPUTS = 64 };
    Matrix m = {.format = FLOAT4, .inputs = INPUTS, .outputs = 1, .group_size = 32};
    m.scale_format = EXPONENT;
    m.panels = zeros(panel_size(&m));
    char values[INPUTS / 2], scales[] = {127, 0};
    float x[INPUTS], global = 0.5, out;
    memset(values, 0xFF, sizeof values);
    for (int i = 0; i < INPUTS; i++) x[i] = -1;
    RUN(pack, 1, ((Pack){m, values, scales, NULL, (char *)&global}));
    Linear args = {.out = &out, .x = prepare(x, 1, &m, 2), .terms = 2, .rows = 1, .num_runs = 1};
    args.matrix = m;
    RUN(linear, 1, args);
    CHECK_CLOSE(out, 32 * 6 * global, 1e-6);
    free_all();
}

/* Row 0 of the activations is row 0 of the weights, which gives the largest sums there can be. */
static void test_shorts(int rows, int inputs, int outputs, Format source) {
    Matrix m = {NULL, INT16_TWINS, inputs, outputs, false, SHORT_GROUP, FLOAT32, false};
    m.panels = garbage(panel_count(&m) * panel_size(&m));
    float *weights = random_floats(outputs * inputs), *x = random_floats(rows * inputs);
    memcpy(x, weights, 4 * inputs);
    Quantize pack = {m, encode(weights, source, outputs * inputs), source};
    RUN(pack_shorts, panel_count(&m), pack);
    void *groups = garbage(rows * group_count(&m) * sizeof(ShortGroup));
    RoundRows round = {groups, x, inputs, INT16_TWINS, 1, {0}, new_workspace(8)};
    RUN(round_rows, rows, round);
    Linear args = {garbage(4 * rows * outputs), groups, 1, rows, 1, .matrix = m};
    SYMBOL(linear)(&args, 0, panel_count(&m), 0); /* one range, so that panels are streamed */
    for (int at = 0; at < rows * outputs; at++) {
        const float *a = x + at / outputs * inputs, *b = weights + at % outputs * inputs;
        double lengths = sqrt(dot(a, a, inputs) * dot(b, b, inputs));
        CHECK(fabs(args.out[at] - dot(a, b, inputs)) <= 1e-4 * lengths);
    }
    Linear alone = args;
    alone.out = garbage(4 * outputs);
    alone.rows = 1;
    RUN(linear, panel_count(&m), alone);
    CHECK(memcmp(alone.out, args.out, 4 * outputs) == 0);
    free_all();
}

static void test_embed(Format format, int vocab) {
    Weight weight = random_weight(odd_matrix(format, vocab, false));
    int32_t ids[] = {vocab - 1, 0, vocab / 2}, width = weight.matrix.inputs;
    int count = COUNT(ids) * width;
    Embed args = {garbage(4 * count), weight.matrix, ids, 3, random_floats(count)};
    RUN(embed, COUNT(ids), args);
    for (int i = 0; i < count; i++)
        CHECK(args.out[i] ==
              args.residual[i] + 3 * weight.plain[ids[i / width] * width + i % width]);
    free_all();
}

static void test_normalize(int width, int start, int count, bool centred) {
    enum { ROWS = 3 };
    Norm norm = {random_floats(count), centred ? random_floats(count) : NULL, 0.1};
    NormalizeRows args = {garbage(4 * ROWS * width),
                          random_floats(ROWS * width),
                          random_floats(ROWS * width),
                          width,
                          start,
                          count,
                          norm};
    RUN(normalize_rows, ROWS, args);
    for (int at = 0; at < ROWS * width; at += width) {
        double expected[width];
        for (int i = 0; i < width; i++) expected[i] = args.x[at + i];
        plain_norm(expected + start, args.x + at + start, count, norm);
        for (int i = 0; i < width; i++)
            CHECK_CLOSE(args.out[at + i], expected[i] + args.residual[at + i], 1e-6);
    }
    free_all();
}

static void test_keep_columns(void) {
    int32_t choices[] = {-1, 0, 2, 3};
    uint32_t *x = (uint32_t *)random_floats(4 * 7);
    KeepColumns args = {garbage(4 * 4 * 7), x, choices, 7, 3};
    RUN_PLAIN(keep_columns, 4, args);
    for (int i = 0; i < 4 * 7; i++) CHECK(args.out[i] == (i % 7 / 3 == choices[i / 7] ? x[i] : 0));
    free_all();
}
