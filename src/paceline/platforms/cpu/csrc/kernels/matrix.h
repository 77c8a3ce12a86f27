/* The layout of a packed weight.
 *
 * A matrix is a run of panels. A panel holds PANEL of its rows, transposed into pairs of vectors
 * with a lane for each row. In a gated matrix the first vector is LANES gate rows and the second
 * their up rows. Rows past the end are zeros. A bias is a float32 matrix with one input.
 *
 * Most float formats have a pair for each input. The others have a 32-bit word in each lane:
 *
 *   INT8  four inputs, each plus BYTE_OFFSET
 *   INT4  eight inputs, each plus NIBBLE_OFFSET: four in the low nibbles, then four in the high
 *   FLOAT4  eight inputs, in order from the lowest nibble
 *   BFLOAT16_TWINS  two inputs, for activations that are rounded to bfloat16 too
 *   INT16_TWINS  two inputs, for activations that are rounded to shorts too
 *
 * In a quantized panel, each group of inputs begins with a header: a pair of scales and then,
 * if there are zero points, a bfloat16 pair of those. A FLOAT4 panel ends with a float32 pair,
 * of its rows' global scales. ggml.h has the groups of its own formats. */
#pragma once

#include "ggml.h"

enum { NIBBLE_OFFSET = 8, SHORT_GROUP = 128 /* the inputs in a group of INT16_TWINS */ };

typedef struct {
    char *panels;
    int64_t format, inputs;
    int64_t outputs; /* after the gate, if any */
    int64_t gated;
    int64_t group_size; /* all the inputs, unless quantized */
    int64_t scale_format, has_zeros;
} Matrix;

INLINE bool is_integer(Format format) { return format == INT8 || format == INT4; }
INLINE bool takes_blocks(Format format) {
    return is_integer(format) || format == FLOAT4 || is_ggml(format);
}
INLINE bool is_quantized(Format format) {
    return takes_blocks(format) || format == FLOAT8 || format == INT16_TWINS;
}
INLINE int64_t integer_offset(Format format) {
    return format == INT4 ? NIBBLE_OFFSET : BYTE_OFFSET;
}

INLINE int64_t pair_inputs(Format format) {
    if (format == INT4 || format == FLOAT4) return 8;
    return format == INT8 ? 4 : format == BFLOAT16_TWINS || format == INT16_TWINS ? 2 : 1;
}

INLINE int64_t pair_size(Format format) { return PANEL * element_size(format); }

INLINE int64_t header_size(const Matrix *m) {
    if (!is_quantized(m->format)) return 0;
    return pair_size(m->scale_format) + (m->has_zeros ? pair_size(BFLOAT16) : 0);
}

INLINE int64_t group_stride(const Matrix *m) {
    if (is_ggml(m->format)) return ggml_group_size(m->format);
    return header_size(m) + m->group_size / pair_inputs(m->format) * pair_size(m->format);
}

INLINE int64_t group_count(const Matrix *m) { return ceil_div(m->inputs, m->group_size); }
INLINE int64_t groups_size(const Matrix *m) { return group_count(m) * group_stride(m); }

INLINE int64_t panel_size(const Matrix *m) {
    return groups_size(m) + (m->format == FLOAT4 ? pair_size(FLOAT32) : 0);
}

INLINE int64_t panel_outputs(const Matrix *m) { return m->gated ? LANES : PANEL; }
INLINE int64_t panel_count(const Matrix *m) { return ceil_div(m->outputs, panel_outputs(m)); }

/* The row of the unpacked matrix that a panel has in a column, or -1 past the end. */
INLINE int64_t row_in_panel(const Matrix *m, int64_t panel, int64_t column) {
    int64_t output = panel * panel_outputs(m) + column % panel_outputs(m);
    return output < m->outputs ? output + column / panel_outputs(m) * m->outputs : -1;
}

/* Where a pair keeps its `column`. bfloat16 interleaves the vectors, so that a shift widens one
 * and a mask the other. Exponents are widened to bfloat16 first. */
INLINE int64_t place_in_pair(Format format, int64_t column) {
    bool is_interleaved = format == BFLOAT16 || format == EXPONENT;
    return is_interleaved ? column % LANES * 2 + column / LANES : column;
}

/* A float8's bits, moved to their places in a float16, make a number this much smaller. */
#define FLOAT8_SHRINKAGE 256.0f

INLINE Pair load_shrunken_f8(const char *pair) {
    typedef int16_t Halves __attribute__((vector_size(2 * PANEL)));
    Halves widened = (Halves)load_i8((const int8_t *)pair) * 128 & ~0x4000;
    uint16_t halves[PANEL];
    memcpy(halves, &widened, sizeof halves);
    return (Pair){load_f16(halves), load_f16(halves + LANES)};
}

/* For formats that are not quantized. */
INLINE Pair load_pair(Format format, const char *pair) {
    const uint16_t *halves = (const uint16_t *)pair;
    if (format == FLOAT16) return (Pair){load_f16(halves), load_f16(halves + LANES)};
    if (format == FLOAT32) return (Pair){load(pair), load(pair + sizeof(vec))};
    uvec both = (uvec)load(pair);
    return (Pair){(vec)(both << 16), (vec)(both & 0xFFFF0000)};
}

INLINE Pair load_scales(const Matrix *m, const char *header) {
    return load_pair(m->scale_format, header);
}

/* Twice the value of each e2m1 code, which is a whole number. */
static const int8_t DOUBLED_FLOAT4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* The scales of a FLOAT4 group, divided by `float4_shrinkage`. The least exponent reads as 0. */
INLINE Pair load_float4_scales(const Matrix *m, const char *header) {
    if (m->scale_format == FLOAT8) return load_shrunken_f8(header);
    uvec both = (uvec)load_i8((const int8_t *)header);
    return (Pair){(vec)(both << 23 & 0x7F800000), (vec)(both << 7 & 0x7F800000)};
}

INLINE float float4_shrinkage(const Matrix *m) {
    return m->scale_format == FLOAT8 ? FLOAT8_SHRINKAGE : 1;
}

INLINE Pair load_zeros(const Matrix *m, const char *header) {
    return load_pair(BFLOAT16, header + pair_size(m->scale_format));
}
