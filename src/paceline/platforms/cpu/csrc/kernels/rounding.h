/* Activations as bytes, for products with integer weights.
 *
 * A row is a run of blocks. With two terms, each block is followed by another that holds what
 * the first lost, so that together they have 16 bits. */
#pragma once

#include "vector.h"

enum { BLOCK_INPUTS = 32 };

typedef struct {
    int32_t words[BLOCK_INPUTS / 4]; /* bytes from -127 to 127 */
    float scale;
    float total;   /* of the scaled bytes, for zero points */
    int32_t start; /* what cancels the offset of the weights in a dot product */
} Block;

/* Takes from `x` what it puts in the block. */
INLINE void round_block(Block *block, vec *x, int32_t weight_offset) {
    float scale = largest_magnitude((const float *)x, BLOCK_INPUTS) * (1.0f / 127);
    vec inverse = splat(1 / scale), sum = splat(0);
    UNROLLED for (int i = 0; i < BLOCK_INPUTS / LANES; i++) {
        vec shifted = multiply_add(x[i], inverse, splat(ROUNDER)), whole = shifted - ROUNDER;
        store_low_bytes((int8_t *)block->words + i * LANES, (ivec)shifted);
        x[i] = multiply_add(whole, splat(-scale), x[i]);
        sum += whole;
    }
    float total = sum_lanes(sum);
    block->scale = scale;
    block->total = total * scale;
    block->start = isnan(total) ? 0 : -weight_offset * (int32_t)total;
}

static void round_row(Block *blocks, const float *x, int64_t width, int64_t terms,
                      int32_t weight_offset) {
    for (int64_t start = 0; start < width; start += BLOCK_INPUTS) {
        vec left[BLOCK_INPUTS / LANES];
        memcpy(left, x + start, sizeof left);
        for (int64_t term = 0; term < terms; term++) round_block(blocks++, left, weight_offset);
    }
}
