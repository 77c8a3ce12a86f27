/* Activations as bytes for integer weights, as shorts, or as bfloat16.
 *
 * A row of bytes is a run of blocks. With two terms, each is followed by another that holds what
 * the first lost, so that together they have 16 bits. For FLOAT4 weights, a block holds half
 * as many inputs as shorts, so a row of those is as long as one of two terms. */
#pragma once

#include "vector.h"

enum { BLOCK_INPUTS = 32, BLOCK_SHORTS = BLOCK_INPUTS / 2 };

typedef struct {
    int32_t words[BLOCK_INPUTS / 4]; /* bytes from -127 to 127 */
    float scale;
    union {
        struct {
            float total;   /* of the scaled bytes, for zero points */
            int32_t start; /* what cancels the offset of the weights in a dot product */
        };
        int32_t run_starts[2]; /* for Q6_K, which has a start for each half */
    };
} Block;

/* By the block's scale. `lost` gets what the block does not hold, and may be `x`. */
INLINE void round_block(Block *block, const float *x, float *lost, int32_t weight_offset) {
    vec inverse = splat(1 / block->scale), step = splat(-block->scale), sum = splat(0);
    UNROLLED for (int i = 0; i < BLOCK_INPUTS; i += LANES) {
        vec shifted = multiply_add(load(x + i), inverse, splat(ROUNDER)), whole = shifted - ROUNDER;
        store_low_bytes((int8_t *)block->words + i, (ivec)shifted);
        if (lost) store(lost + i, multiply_add(whole, step, load(x + i)));
        sum += whole;
    }
    float total = sum_lanes(sum);
    block->total = total * block->scale;
    block->start = isnan(total) ? 0 : -weight_offset * (int32_t)total;
}

/* `scratch` holds a row, and may be `x`. Two passes overlap better than one long chain. */
static void round_row(Block *blocks, const float *x, float *scratch, int64_t width, int64_t terms,
                      int32_t weight_offset) {
    for (int64_t term = 0; term < terms; term++, x = scratch) {
        Block *block = blocks + term;
        for (int64_t at = 0; at < width; at += BLOCK_INPUTS, block += terms)
            block->scale = largest_magnitude(x + at, BLOCK_INPUTS) * (1.0f / 127);
        block = blocks + term;
        for (int64_t at = 0; at < width; at += BLOCK_INPUTS, block += terms)
            round_block(block, x + at, term + 1 < terms ? scratch + at : NULL, weight_offset);
    }
}

/* Of each eight inputs, word i holds inputs i and i + 4: the nibbles of a FLOAT4 word that are 16
 * bits apart. */
static void round_to_shorts(Block *blocks, const float *x, int64_t width) {
    for (int64_t i = 0; i < width / BLOCK_SHORTS; i++)
        blocks[i].scale = largest_magnitude(x + i * BLOCK_SHORTS, BLOCK_SHORTS) * (1.0f / INT16_MAX);
    for (Block *block = blocks; block < blocks + width / BLOCK_SHORTS; block++, x += BLOCK_SHORTS) {
        typedef uint32_t Four __attribute__((vector_size(16)));
        Four fours[BLOCK_SHORTS / 4];
        vec inverse = splat(1 / block->scale);
        UNROLLED for (int i = 0; i < BLOCK_SHORTS; i += LANES)
            store((float *)(fours + i / 4), multiply_add(load(x + i), inverse, splat(ROUNDER)));
        Four words[] = {(fours[0] & 0xFFFF) | fours[1] << 16, (fours[2] & 0xFFFF) | fours[3] << 16};
        memcpy(block->words, words, sizeof words);
    }
}

/* With this scale no integer passes 16 bits, nor the vector's length the square root of 2^31. So
 * the dot product of two such vectors cannot overflow. */
INLINE float scale_for_products(const float *x, int64_t count) {
    float largest = largest_magnitude(x, count);
    vec squares = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_up_to(x + i, count - i, 0) * (1 / largest);
        squares = multiply_add(value, value, squares);
    }
    float for_length = sqrtf(sum_lanes(squares)) * (1.0f / 46000);
    return largest * (for_length > 1.0f / INT16_MAX ? for_length : 1.0f / INT16_MAX);
}

/* Rounds x / scale to 16-bit integers. `target` may be `x`. */
INLINE void store_shorts(void *target, const float *x, int64_t count, float scale) {
    typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
    for (int64_t i = 0; i < count; i += LANES) {
        vec sum = multiply_add(load_up_to(x + i, count - i, 0), splat(1 / scale), splat(ROUNDER));
        Shorts rounded = __builtin_convertvector((uvec)sum, Shorts);
        if (count - i >= LANES) memcpy((char *)target + 2 * i, &rounded, sizeof rounded);
        else memcpy((char *)target + 2 * i, &rounded, 2 * (count - i));
    }
}

/* To the nearest, and ties to even. */
static void round_to_bfloat16(uint16_t *out, const float *x, int64_t width) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = load_up_to(x + i, width - i, 0);
        uvec bits = (uvec)blend(value == value, value, splat(NAN)); /* other NaNs could carry */
        Halves halves = __builtin_convertvector((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, Halves);
        if (width - i >= LANES) memcpy(out + i, &halves, sizeof halves);
        else memcpy(out + i, &halves, 2 * (width - i));
    }
}
