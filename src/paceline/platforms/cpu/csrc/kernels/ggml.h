/* The block formats of GGUF files, in panels. They take as many bytes here as there, but for two
 * more in a group of IQ4_XS.
 *
 *           bits  group  a weight, from its code q
 *   Q4_1      4     32   scale * q + minimum
 *   Q5_0      5     32   scale * (q - 16)
 *   Q5_1      5     32   scale * q + minimum
 *   IQ4_NL    4     32   scale * LEVELS[q]
 *   Q4_K      4    256   scale * sub-scale * q - minimum * sub-minimum, with one of each for 32
 *   Q5_K      5    256   the same
 *   Q6_K      6    256   scale * sub-scale * (q - 32), with a sub-scale for 16
 *   IQ4_XS    4    256   scale * sub-scale * LEVELS[q], with a sub-scale for 32
 *
 * A group is a float16 pair of scales, one of minimums if it has them, pairs of words with the
 * sub-scales, and then `bits` pairs of words for each block of 32 codes. A quad is a word with
 * four numbers, a byte each. */
#pragma once

#include "tile.h"

enum { SUPER_GROUP = 256, BLOCK_QUADS = 8 };

#define LEVELS_PLUS(n)                                                                             \
    {n - 127, n - 104, n - 83, n - 65, n - 49, n - 35, n - 22, n - 10,                             \
     n + 1,   n + 13,  n + 25, n + 38, n + 53, n + 69, n + 89, n + 113}
static const int8_t LEVELS[16] = LEVELS_PLUS(0);

INLINE bool is_ggml(Format format) { return format >= Q4_1; }
INLINE bool has_subscales(Format format) { return format >= Q4_K; }
INLINE bool has_levels(Format format) { return format == IQ4_NL || format == IQ4_XS; }
INLINE bool has_minimums(Format format) {
    return format == Q4_1 || format == Q5_1 || format == Q4_K || format == Q5_K;
}

INLINE int code_bits(Format format) {
    return format == Q6_K ? 6 : format == Q5_0 || format == Q5_1 || format == Q5_K ? 5 : 4;
}

/* The code that stands for 0. */
INLINE int middle_code(Format format) { return format == Q6_K ? 32 : format == Q5_0 ? 16 : 0; }
INLINE int group_inputs(Format format) { return has_subscales(format) ? SUPER_GROUP : 32; }

INLINE int subscale_words(Format format) {
    return !has_subscales(format) ? 0 : format == Q6_K ? 4 : format == IQ4_XS ? 2 : 3;
}

/* Where each part of a group begins. */
INLINE int64_t minimums_offset(void) { return 2 * PANEL; }
INLINE int64_t subscales_offset(Format format) { return 2 * PANEL * (1 + has_minimums(format)); }
INLINE int64_t codes_offset(Format format) {
    return subscales_offset(format) + 4 * PANEL * subscale_words(format);
}

INLINE int64_t codes_size(Format format) { return 4 * PANEL * code_bits(format); } /* a block's */
INLINE int64_t ggml_group_size(Format format) {
    return codes_offset(format) + group_inputs(format) / 32 * codes_size(format);
}

/* One side of a pair of words. `words` points into the first pair, at that side. */
INLINE uvec word_at(const char *words, int index) { return (uvec)load(words + 4 * PANEL * index); }

INLINE uint32_t in_each_byte(uint32_t bits) { return bits * 0x01010101u; }

/* A quad is up to three of its block's words, each shifted down, joined by XOR, and masked. With
 * 5 or 6 bits, most quads are just the low bits of one word, and the others are made of the bits
 * to spare. Their terms need no masks of their own, since the packer cancels whatever else the
 * shifts bring along: each term has `free` bits for that, which no earlier quad reads. */
typedef struct {
    uint8_t word, shift, free;
} Term;

// clang-format off
static const Term QUAD_TERMS[3][BLOCK_QUADS][3] = {
    {{{0, 0, 15}}, {{0, 4, 15}}, {{1, 0, 15}}, {{1, 4, 15}},
     {{2, 0, 15}}, {{2, 4, 15}}, {{3, 0, 15}}, {{3, 4, 15}}},
    {{{0, 0, 31}}, {{1, 0, 31}}, {{2, 0, 31}}, {{3, 0, 31}}, {{4, 0, 31}},
     {{0, 3, 28}, {1, 6, 3}}, {{2, 3, 28}, {3, 6, 3}}, {{4, 3, 28}, {1, 4, 2}, {3, 5, 1}}},
    {{{0, 0, 63}}, {{1, 0, 63}}, {{2, 0, 63}}, {{0, 2, 48}, {1, 4, 12}, {2, 6, 3}},
     {{3, 0, 63}}, {{4, 0, 63}}, {{5, 0, 63}}, {{3, 2, 48}, {4, 4, 12}, {5, 6, 3}}},
};
// clang-format on

INLINE uvec quad_at(Format format, const char *words, int quad) {
    const Term *terms = QUAD_TERMS[code_bits(format) - 4][quad];
    uvec codes = {0};
    UNROLLED for (int i = 0; i < 3; i++) if (terms[i].free) codes ^=
        word_at(words, terms[i].word) >> terms[i].shift;
    return codes & in_each_byte((1 << code_bits(format)) - 1);
}

INLINE void clear_codes(Format format, char *words) {
    for (int i = 0; i < code_bits(format); i++) memset(words + 4 * PANEL * i, 0, sizeof(vec));
}

/* The words start cleared, and get their quads in order. */
INLINE void put_quad(Format format, char *words, int quad, uvec codes) {
    const Term *terms = QUAD_TERMS[code_bits(format) - 4][quad];
    uvec missing = codes ^ quad_at(format, words, quad);
    UNROLLED for (int i = 0; i < 3; i++) {
        if (!terms[i].free) continue;
        uvec word = word_at(words, terms[i].word);
        word |= (missing & in_each_byte(terms[i].free)) << terms[i].shift;
        memcpy(words + 4 * PANEL * terms[i].word, &word, sizeof word);
    }
}

/* Q4_K and Q5_K keep sixteen 6-bit numbers in three words, as in the file. Quads 0 and 1 are the
 * sub-scales, and 2 and 3 the sub-minimums. The other formats have signed bytes. */
INLINE uvec subscale_quad(Format format, const char *words, int quad) {
    if (!has_minimums(format)) return word_at(words, quad);
    uvec first = word_at(words, quad / 2);
    if (quad % 2 == 0) return first & in_each_byte(63);
    return (word_at(words, 2) >> quad / 2 * 4 & in_each_byte(15)) | (first >> 2 & in_each_byte(48));
}

INLINE ivec signed_byte(uvec quad, int byte) { return (ivec)(quad << (24 - 8 * byte)) >> 24; }

/* `side` is 0 for the first vector of each pair, and 1 for the second. */
INLINE vec group_scales(const char *group, int side) {
    return load_f16((const uint16_t *)group + side * LANES);
}

/* What is added to each weight of one of the group's blocks. */
INLINE vec block_minimums(Format format, const char *group, int side, int block) {
    vec minimums = group_scales(group + minimums_offset(), side);
    if (!has_subscales(format)) return minimums;
    const char *words = group + subscales_offset(format) + side * sizeof(vec);
    return -minimums *
           to_floats(signed_byte(subscale_quad(format, words, 2 + block / 4), block % 4));
}
