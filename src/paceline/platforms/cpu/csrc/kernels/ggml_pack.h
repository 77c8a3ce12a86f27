/* Turns the blocks of a GGUF file into the panels of ggml.h, and reads rows back for embeddings. */
#pragma once

#include "matrix.h"

enum { MOST_STORED_BYTES = 210 }; /* of a group in a file: Q6_K's */

INLINE int stored_size(Format format) {
    return ggml_group_size(format) / PANEL - (format == IQ4_XS ? 2 : 0);
}

/* A stored group's words start after a lone scale, so that every later field is aligned. */
INLINE int words_start(Format format) { return format == Q5_0 || format == IQ4_NL ? 2 : 0; }

/* Of 32 codes in four words: the first 16 are the low nibbles. */
INLINE uvec split_nibbles(const uvec *words, int quad) {
    return words[quad % 4] >> quad / 4 * 4 & in_each_byte(15);
}

/* One quad of one block. `words` are the stored group's, with a row in each lane. */
INLINE uvec stored_quad(Format format, const uvec *words, int block, int quad) {
    if (format == Q6_K) {
        uvec low = words[block / 4 * 16 + block % 2 * 8 + quad] >> block % 4 / 2 * 4;
        uvec high = words[32 + block / 4 * 8 + quad] >> block % 4 * 2;
        return (low & in_each_byte(15)) | (high & in_each_byte(3)) << 4;
    }
    if (format == Q4_K || format == Q5_K) {
        uvec low = words[(format == Q5_K ? 12 : 4) + block / 2 * 8 + quad] >> block % 2 * 4;
        uvec high = words[4 + quad] >> block & in_each_byte(format == Q5_K);
        return (low & in_each_byte(15)) | high << 4;
    }
    if (format == IQ4_XS) return split_nibbles(words + 2 + 4 * block, quad);
    words += has_minimums(format);
    if (code_bits(format) == 4) return split_nibbles(words, quad);
    uvec high = (words[0] >> 4 * quad & 15) * 0x00204081 & in_each_byte(1); /* a bit to a byte */
    return split_nibbles(words + 1, quad) | high << 4;
}

INLINE uvec stored_subscales(Format format, const uvec *words, int word) {
    if (format != IQ4_XS) return words[(format == Q6_K ? 48 : 1) + word];
    uvec quad = {0};
    for (int byte = 0, i = 4 * word; byte < 4; byte++, i++) {
        uvec raised = (words[1] >> 4 * i & 15) | (words[0] >> (16 + 2 * i) & 3) << 4;
        quad |= ((raised - 32) & 255) << 8 * byte;
    }
    return quad;
}

/* Fills one side of a group, from the stored group of each lane's row. */
INLINE void pack_side(Format format, char *group, int side, const char *const *stored) {
    uvec words[MOST_STORED_BYTES / 4];
    for (int lane = 0; lane < LANES; lane++) {
        char *scale = group + 2 * (side * LANES + lane);
        memcpy(scale, stored[lane] + (format == Q6_K ? stored_size(format) - 2 : 0), 2);
        if (has_minimums(format)) memcpy(scale + minimums_offset(), stored[lane] + 2, 2);
        for (int i = 0; i < (stored_size(format) - words_start(format)) / 4; i++)
            memcpy((char *)&words[i] + 4 * lane, stored[lane] + words_start(format) + 4 * i, 4);
    }
    group += side * sizeof(vec);
    for (int i = 0; i < subscale_words(format); i++) {
        uvec word = stored_subscales(format, words, i);
        memcpy(group + subscales_offset(format) + 4 * PANEL * i, &word, sizeof word);
    }
    for (int block = 0; block < group_inputs(format) / 32; block++) {
        char *codes = group + codes_offset(format) + block * codes_size(format);
        clear_codes(format, codes);
        UNROLLED for (int quad = 0; quad < BLOCK_QUADS; quad++)
            put_quad(format, codes, quad, stored_quad(format, words, block, quad));
    }
}

/* `rows` are row-major, as a file has them. */
INLINE void pack_ggml_panel(const Matrix *m, Format format, const char *rows, int64_t panel) {
    static const char ZEROS[MOST_STORED_BYTES];
    int64_t groups = m->inputs / group_inputs(format);
    char *target = m->panels + panel * panel_size(m);
    for (int64_t group = 0; group < groups; group++, target += ggml_group_size(format)) {
        const char *stored[PANEL];
        for (int column = 0; column < PANEL; column++) {
            int64_t row = row_in_panel(m, panel, column);
            stored[column] = row < 0 ? ZEROS : rows + (row * groups + group) * stored_size(format);
        }
        for (int side = 0; side < 2; side++) pack_side(format, target, side, stored + side * LANES);
    }
}

/* The 32 weights that one `column` of a group has in a block. */
static void read_ggml_block(float *out, Format format, const char *group, int block, int column) {
    int side = column / LANES, lane = column % LANES;
    const char *words = group + side * sizeof(vec);
    const char *codes = words + codes_offset(format) + block * codes_size(format);
    float minimum = has_minimums(format) ? block_minimums(format, group, side, block)[lane] : 0;
    for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        float scale = group_scales(group, side)[lane];
        if (has_subscales(format)) {
            int run = format == Q6_K ? 2 * block + quad / 4 : block;
            uvec subscales = subscale_quad(format, words + subscales_offset(format), run / 4);
            scale *= signed_byte(subscales, run % 4)[lane];
        }
        uint32_t four = quad_at(format, codes, quad)[lane];
        for (int i = 0; i < 4; i++, four >>= 8) {
            int code = four & 255;
            *out++ =
                scale * (has_levels(format) ? LEVELS[code] : code - middle_code(format)) + minimum;
        }
    }
}
