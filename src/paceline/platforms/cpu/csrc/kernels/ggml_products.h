/* The inner loop of `linear` for the formats of ggml.h.
 *
 * Codes and sub-scales multiply the activations as integers, exactly. Each block's result then
 * becomes a float, since its activations have a scale of their own. One scale for a whole group
 * would save a twentieth of the instructions, but let an outlier blur eight times as many inputs.
 */
#pragma once

#include "products.h"

INLINE bool has_narrow_sums(Format format) { return NARROW_NIBBLE_SUMS && !has_levels(format); }

/* A run is the quads that are summed before a sub-scale is applied. Its narrow sums fit in 16 bits
 * at the end, if not on the way: 16 products of 15 or of -16 with 127, or 8 of 31 or of -32. */
INLINE int run_quads(Format format) { return code_bits(format) == 4 || format == Q5_0 ? 8 : 4; }

/* What cancels the middle code in the product with these words of activations. */
INLINE int32_t run_start(Format format, const int32_t *words) {
    uint32_t halves = 0; /* the sums of bytes 0 and 1, and of 2 and 3, with 128 added to each */
    UNROLLED for (int i = 0; i < run_quads(format); i++) {
        uint32_t raised = (uint32_t)words[i] ^ in_each_byte(128);
        halves += (raised & 0x00FF00FF) + (raised >> 8 & 0x00FF00FF);
    }
    int32_t low = -middle_code(format) * ((int32_t)(halves & 0xFFFF) - 256 * run_quads(format));
    int32_t high = -middle_code(format) * ((int32_t)(halves >> 16) - 256 * run_quads(format));
    return NARROW_NIBBLE_SUMS ? (int32_t)((uint16_t)low | (uint32_t)high << 16) : low + high;
}

static void round_for_ggml(Block *blocks, const float *x, int64_t width, Format format) {
    round_row(blocks, x, NULL, width, 1, BYTE_OFFSET);
    if (!middle_code(format)) return;
    for (Block *block = blocks; block < blocks + width / BLOCK_INPUTS; block++) {
        if (format == Q5_0) block->start = run_start(Q5_0, block->words);
        for (int run = 0; format == Q6_K && run < 2; run++)
            block->run_starts[run] = run_start(Q6_K, block->words + 4 * run);
    }
}

INLINE int32_t start_of_run(Format format, const Block *x, int run) {
    if (format == Q6_K) return x->run_starts[run];
    return format == Q5_0 || (has_levels(format) && BYTE_OFFSET) ? x->start : 0;
}

/* dots[r] = one run of x[r * stride], times the codes of one block of a panel. */
INLINE void dot_run(IntPair *dots, Format format, int rows, const Block *x, int64_t stride,
                    const char *codes, int run) {
    static const uint8_t RAISED_LEVELS[16] = LEVELS_PLUS(128);
    const int8_t *levels = BYTE_OFFSET ? (const int8_t *)RAISED_LEVELS : LEVELS;
    UNROLLED for (int r = 0; r < rows; r++) dots[r].first = dots[r].second =
        (ivec){0} + start_of_run(format, x + r * stride, run);
    UNROLLED for (int i = 0; i < run_quads(format); i++) {
        int quad = run * run_quads(format) + i;
        /* Or GCC would keep the words that later quads need too, and spill sums for them. */
        if (rows > 3) __asm__ volatile("" : "+r"(codes));
        IntPair w = {(ivec)quad_at(format, codes, quad),
                     (ivec)quad_at(format, codes + sizeof(vec), quad)};
        if (has_levels(format)) w = (IntPair){look_up(levels, w.first), look_up(levels, w.second)};
        accumulate_word(dots, has_levels(format) ? INT8 : INT4, rows, x, stride, quad, w);
    }
}

/* The sub-scales of a group, in the form that `scale_run` takes. */
INLINE void expand_subscales(IntPair *expanded, Format format, const char *group) {
    const char *words = group + subscales_offset(format);
    const int count = format == Q6_K ? 16 : 8;
    UNROLLED for (int i = 0; i < count; i++) {
        uvec first = subscale_quad(format, words, i / 4);
        uvec second = subscale_quad(format, words + sizeof(vec), i / 4);
        expanded[i] = has_narrow_sums(format)
                          ? (IntPair){spread_byte(first, i % 4), spread_byte(second, i % 4)}
                          : (IntPair){signed_byte(first, i % 4), signed_byte(second, i % 4)};
    }
}

INLINE ivec scale_run(Format format, ivec dots, const ivec *subscales) {
    if (!has_subscales(format)) return has_narrow_sums(format) ? widen_sums(dots) : dots;
    return has_narrow_sums(format) ? scale_sums(dots, *subscales) : dots * *subscales;
}

/* totals[r] += one block of x[r * stride], times that block of a group. A group that has several
 * leaves its scales to `finish_group`. */
INLINE void add_block(Pair *totals, Format format, int rows, const Block *x, int64_t stride,
                      const char *group, int block, const IntPair *subscales) {
    const char *codes = group + codes_offset(format) + block * codes_size(format);
    IntPair whole[TILE_ROWS], dots[TILE_ROWS];
    const int runs = BLOCK_QUADS / run_quads(format);
    UNROLLED for (int run = 0; run < runs; run++) {
        const IntPair *factors = subscales + (format == Q6_K ? 2 * block + run : block);
        dot_run(dots, format, rows, x, stride, codes, run);
        UNROLLED for (int r = 0; r < rows; r++) {
            if (!run) whole[r] = (IntPair){0};
            whole[r].first += scale_run(format, dots[r].first, &factors->first);
            whole[r].second += scale_run(format, dots[r].second, &factors->second);
        }
    }
    Pair scales = {splat(1), splat(1)};
    if (!has_subscales(format)) scales = (Pair){group_scales(group, 0), group_scales(group, 1)};
    add_scaled_dots(totals, whole, rows, x, stride, scales);
}

/* Adds to the sums what the group's blocks have not. `x` is its first block. */
INLINE void finish_group(Pair *sums, const Pair *totals, Format format, int rows, const Block *x,
                         int64_t stride, const char *group) {
    UNROLLED for (int r = 0; r < rows; r++) {
        if (!has_subscales(format)) continue;
        sums[r].first = multiply_add(totals[r].first, group_scales(group, 0), sums[r].first);
        sums[r].second = multiply_add(totals[r].second, group_scales(group, 1), sums[r].second);
    }
    if (!has_minimums(format)) return;
    const int blocks = group_inputs(format) / BLOCK_INPUTS;
    UNROLLED for (int block = 0; block < blocks; block++) {
        Pair minimums = {block_minimums(format, group, 0, block),
                         block_minimums(format, group, 1, block)};
        accumulate(sums, rows, &x[block].total, stride * (sizeof(Block) / sizeof(float)), minimums);
    }
}

/* `out` is [rows, PANEL]. */
INLINE void multiply_ggml(float *out, Tile tile, Format format, int rows) {
    const int blocks = group_inputs(format) / BLOCK_INPUTS;
    int64_t stride = tile.matrix->inputs / BLOCK_INPUTS, ahead = tile.ahead;
    const char *group = tile.panel;
    Pair sums[TILE_ROWS] = {0};
    for (const Block *x = tile.x, *end = x + stride; x < end; x += blocks) {
        Pair totals[TILE_ROWS], *target = has_subscales(format) ? totals : sums;
        IntPair subscales[16];
        UNROLLED for (int r = 0; r < rows; r++) totals[r] = (Pair){0};
        if (has_subscales(format)) expand_subscales(subscales, format, group);
        UNROLL_BY(1) for (int block = 0; block < blocks; block++, ahead += tile.step) {
            prefetch_step(&tile, ahead, 1);
            add_block(target, format, rows, x + block, stride, group, block, subscales);
        }
        finish_group(sums, totals, format, rows, x, stride, group);
        group += ggml_group_size(format);
    }
    UNROLLED for (int r = 0; r < rows; r++) store_pair(out + r * PANEL, sums[r]);
}

NOINLINE void multiply_ggml_panel(float *out, const Tile *tile, int rows) {
#define IN_FORMAT(format) multiply_ggml(out, *tile, format, height)
#define MULTIPLY(n)                                                                                \
    const int height = n;                                                                          \
    WITH_CONSTANT_GGML_FORMAT(tile->matrix->format, IN_FORMAT)
    WITH_CONSTANT_ROWS(rows, MULTIPLY);
#undef IN_FORMAT
#undef MULTIPLY
}
