/* The register tile of matrix products: up to TILE_ROWS rows of two vectors. */
#pragma once

#include "vector.h"

enum { PANEL = 2 * LANES }; /* a tile's width */

typedef struct {
    vec first, second;
} Pair;

typedef struct {
    ivec first, second;
} IntPair;

INLINE Pair sum(Pair a, Pair b) { return (Pair){a.first + b.first, a.second + b.second}; }
INLINE Pair product(Pair a, Pair b) { return (Pair){a.first * b.first, a.second * b.second}; }
INLINE Pair scaled(Pair a, vec scale) { return product(a, (Pair){scale, scale}); }

/* How numbers are stored. */
typedef enum {
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    INT16,    /* only for the cache */
    FLOAT8,   /* e4m3 */
    EXPONENT, /* e8m0, only for scales */
    INT8,
    INT4,
    FLOAT4, /* e2m1 */
    BFLOAT16_TWINS,
    INT16_TWINS, /* see shorts.h */
    Q4_1, /* from here on, see ggml.h */
    Q5_0,
    Q5_1,
    IQ4_NL,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_XS,
} Format;

/* Of what one lane holds: from INT8 on, a word of several numbers. */
INLINE int64_t element_size(Format format) {
    if (format == FLOAT8 || format == EXPONENT) return 1;
    return format == FLOAT32 || format >= INT8 ? 4 : 2;
}

/* Runs `action(n)`, with n a constant equal to `rows`, which is from 1 to TILE_ROWS. */
// clang-format off
#define ROWS_CASE(n, action) case n: if (n <= TILE_ROWS) { action(n); } break;
#define WITH_CONSTANT_ROWS(rows, action)                                                        \
    switch (rows) {                                                                             \
        ROWS_CASE(1, action) ROWS_CASE(2, action) ROWS_CASE(3, action) ROWS_CASE(4, action)     \
        ROWS_CASE(5, action) ROWS_CASE(6, action) ROWS_CASE(7, action) ROWS_CASE(8, action)     \
        ROWS_CASE(9, action) ROWS_CASE(10, action) ROWS_CASE(11, action) ROWS_CASE(12, action)  \
    }

/* Likewise for the format of a weight. */
#define FORMAT_CASE(format, action) case format: { action(format); } break;
#define WITH_CONSTANT_FORMAT(format, action)                                                    \
    switch (format) {                                                                           \
        FORMAT_CASE(FLOAT32, action) FORMAT_CASE(FLOAT16, action) FORMAT_CASE(BFLOAT16, action) \
        FORMAT_CASE(FLOAT8, action) FORMAT_CASE(INT8, action) FORMAT_CASE(INT4, action)         \
        FORMAT_CASE(FLOAT4, action) FORMAT_CASE(BFLOAT16_TWINS, action)                         \
    }
#define WITH_CONSTANT_GGML_FORMAT(format, action)                                               \
    switch (format) {                                                                           \
        FORMAT_CASE(Q4_1, action) FORMAT_CASE(Q5_0, action) FORMAT_CASE(Q5_1, action)           \
        FORMAT_CASE(IQ4_NL, action) FORMAT_CASE(Q4_K, action) FORMAT_CASE(Q5_K, action)         \
        FORMAT_CASE(Q6_K, action) FORMAT_CASE(IQ4_XS, action)                                   \
    }
// clang-format on

/* sums[r] += x[r * stride] * w */
INLINE void accumulate(Pair *sums, int rows, const float *x, int64_t stride, Pair w) {
    UNROLLED for (int r = 0; r < rows; r++) {
        vec value = splat(x[r * stride]);
        sums[r].first = multiply_add(value, w.first, sums[r].first);
        sums[r].second = multiply_add(value, w.second, sums[r].second);
    }
}

INLINE void store_pair(float *target, Pair pair) {
    store(target, pair.first);
    store(target + LANES, pair.second);
}

/* Into the second-level cache: asking for the first gets less from memory. The address need not be
 * valid, so it is computed as an integer. */
INLINE void prefetch(const void *base, int64_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, 2);
}
