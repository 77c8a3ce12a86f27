/* Writes a matrix in the layout of matrix.h, and reads rows back for embeddings. */
#pragma once

#include "ggml_pack.h"
#include "shorts.h"

typedef struct {
    Matrix matrix; /* all zeros, or an earlier matrix of the same shape */
    /* Row-major. Integers take a byte each, FLOAT4 values a nibble, and zero points are bfloat16. */
    const char *values, *scales, *zeros;
    const char *global_scales; /* float32, for FLOAT4 */
} Pack;

/* One lane's word of an integer format. */
INLINE uint32_t integer_word(Format format, const char *values) {
    uint32_t low, high;
    memcpy(&low, values, 4);
    if (format == INT8) return low ^ BYTE_OFFSET * 0x01010101u;
    memcpy(&high, values + 4, 4);
    return ((low & 0x0F0F0F0F) | (high & 0x0F0F0F0F) << 4) ^ NIBBLE_OFFSET * 0x11111111u;
}

/* Fills one column of `count` consecutive pairs. */
INLINE void pack_column(Format format, char *pairs, int64_t column, const char *source,
                        int64_t count) {
    int64_t size = element_size(format);
    char *target = pairs + place_in_pair(format, column) * size;
    for (int64_t i = 0; i < count; i++, target += pair_size(format)) {
        if (is_integer(format)) {
            uint32_t word = integer_word(format, source + i * pair_inputs(format));
            memcpy(target, &word, sizeof word);
        } else {
            memcpy(target, source + i * size, size);
        }
    }
}

/* Packs `count` inputs from `start`, which lie in one group, of one row. */
INLINE void pack_run(const Pack *a, Format format, char *panel, int64_t column, int64_t row,
                     int64_t start, int64_t count) {
    const Matrix *m = &a->matrix;
    int64_t group = start / m->group_size, within = start % m->group_size;
    char *header = panel + group * group_stride(m);
    char *pairs = header + header_size(m) + within / pair_inputs(format) * pair_size(format);
    int64_t source_bits = is_integer(format) ? 8 : 8 * element_size(format) / pair_inputs(format);
    const char *source = a->values + (row * m->inputs + start) * source_bits / 8;
    pack_column(format, pairs, column, source, count / pair_inputs(format));
    if (!is_quantized(format) || within) return;

    int64_t at = row * (m->inputs / m->group_size) + group;
    pack_column(m->scale_format, header, column, a->scales + at * element_size(m->scale_format), 1);
    if (m->has_zeros)
        pack_column(BFLOAT16, header + pair_size(m->scale_format), column, a->zeros + 2 * at, 1);
    if (format == FLOAT4 && !start)
        pack_column(FLOAT32, panel + groups_size(m), column, a->global_scales + 4 * row, 1);
}

INLINE void pack_panel(const Pack *a, Format format, int64_t panel) {
    enum { RUN = 128 }; /* inputs at a time, so that the target stays in the cache */
    const Matrix *m = &a->matrix;
    char *target = m->panels + panel * panel_size(m);
    for (int64_t start = 0, count; start < m->inputs; start += count) {
        count = min(RUN, m->group_size - start % m->group_size);
        for (int64_t column = 0; column < PANEL; column++) {
            int64_t row = row_in_panel(m, panel, column);
            if (row >= 0) pack_run(a, format, target, column, row, start, count);
        }
    }
}

KERNEL(pack, Pack) { /* a task per panel */
#define PACK(format) pack_panel(a, format, panel)
#define PACK_GGML(format) pack_ggml_panel(&a->matrix, format, a->values, panel)
    for (int64_t panel = begin; panel < end; panel++) {
        WITH_CONSTANT_FORMAT(a->matrix.format, PACK)
        WITH_CONSTANT_GGML_FORMAT(a->matrix.format, PACK_GGML)
    }
#undef PACK
#undef PACK_GGML
}

/* For kernels that round floats as they pack them. */
typedef struct {
    Matrix matrix;
    const char *values; /* row-major */
    int64_t format;     /* of those: FLOAT32 or BFLOAT16 */
} Quantize;

/* A row past the end, which is -1, has zeros. */
INLINE float source_value(const Quantize *a, int64_t row, int64_t input) {
    int64_t at = row * a->matrix.inputs + input;
    uint32_t bits = 0;
    if (row >= 0 && a->format == FLOAT32) memcpy(&bits, a->values + 4 * at, 4);
    else if (row >= 0) bits = (uint32_t)((const uint16_t *)a->values)[at] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

KERNEL(pack_shorts, Quantize) { /* a task per panel */
    const Matrix *m = &a->matrix;
    for (int64_t panel = begin; panel < end; panel++) {
        char *group = m->panels + panel * panel_size(m);
        for (int64_t at = 0; at < m->inputs; at += SHORT_GROUP, group += group_stride(m)) {
            for (int64_t column = 0; column < PANEL; column++) {
                int64_t row = row_in_panel(m, panel, column);
                int64_t count = min(m->inputs - at, SHORT_GROUP);
                float weights[SHORT_GROUP];
                for (int64_t i = 0; i < count; i++) weights[i] = source_value(a, row, at + i);
                pack_short_column(group, column, weights, count);
            }
        }
    }
}

typedef struct {
    float *out;
    Matrix matrix; /* not gated */
    const int32_t *token_ids;
    double scale;
    const float *residual; /* may be NULL */
} Embed;

INLINE float column_of(Pair pair, int64_t column) {
    float columns[PANEL];
    store_pair(columns, pair);
    return columns[column];
}

/* One of a group's values, before its zero point and scale. */
INLINE float stored_value(Format format, const char *pairs, int64_t input, int64_t column) {
    const char *pair = pairs + input / pair_inputs(format) * pair_size(format);
    if (format == FLOAT8) return column_of(load_shrunken_f8(pair), column) * FLOAT8_SHRINKAGE;
    if (format == BFLOAT16_TWINS) /* read as plain bfloat16, the halves are the two inputs */
        return column_of(load_pair(BFLOAT16, pair + column / LANES * sizeof(vec)),
                         input % 2 * LANES + column % LANES);
    if (format == FLOAT4)
        return DOUBLED_FLOAT4[pair[4 * column + input % 8 / 2] >> input % 2 * 4 & 15] * 0.5f;
    if (!is_integer(format)) return column_of(load_pair(format, pair), column);
    uint8_t byte = pair[4 * column + input % 4];
    if (format == INT8) return (int8_t)(byte ^ BYTE_OFFSET);
    return (input & 4 ? byte >> 4 : byte & 15) - NIBBLE_OFFSET;
}

INLINE float group_scale(const Matrix *m, const char *panel, const char *header, int64_t column) {
    if (m->format != FLOAT4)
        return is_quantized(m->format) ? column_of(load_scales(m, header), column) : 1;
    float global = column_of(load_pair(FLOAT32, panel + groups_size(m)), column);
    return column_of(load_float4_scales(m, header), column) * float4_shrinkage(m) * global;
}

INLINE void embed_token(const Embed *a, Format format, int64_t token) {
    const Matrix *m = &a->matrix;
    int64_t column = a->token_ids[token] % PANEL;
    const char *panel = m->panels + a->token_ids[token] / PANEL * panel_size(m), *header = panel;
    for (int64_t start = 0; start < m->inputs; start += m->group_size, header += group_stride(m)) {
        float scale = group_scale(m, panel, header, column);
        float zero = m->has_zeros ? column_of(load_zeros(m, header), column) : 0;
        const char *pairs = header + header_size(m);
        for (int64_t input = 0; input < m->group_size; input++) {
            int64_t at = token * m->inputs + start + input;
            float y = (stored_value(format, pairs, input, column) - zero) * scale * (float)a->scale;
            a->out[at] = a->residual ? a->residual[at] + y : y;
        }
    }
}

static void embed_ggml_token(const Embed *a, int64_t token) {
    const Matrix *m = &a->matrix;
    const char *panel = m->panels + a->token_ids[token] / PANEL * panel_size(m);
    float *out = a->out + token * m->inputs;
    for (int64_t at = 0; at < m->inputs; at += 32) {
        float weights[32];
        const char *group = panel + at / m->group_size * group_stride(m);
        read_ggml_block(weights, m->format, group, at % m->group_size / 32,
                        a->token_ids[token] % PANEL);
        for (int i = 0; i < 32; i++) {
            float y = weights[i] * (float)a->scale;
            out[at + i] = a->residual ? a->residual[token * m->inputs + at + i] + y : y;
        }
    }
}

KERNEL(embed, Embed) { /* a task per token */
#define EMBED(format) embed_token(a, format, token)
    for (int64_t token = begin; token < end; token++) {
        if (is_ggml(a->matrix.format)) embed_ggml_token(a, token);
        WITH_CONSTANT_FORMAT(a->matrix.format, EMBED)
    }
#undef EMBED
}
