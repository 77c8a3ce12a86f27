/* INT16_TWINS: 16-bit floats, multiplied as 16-bit integers. An instruction then makes twice as
 * many products as with float32, and rounding loses about as much as float16's would.
 *
 * Weights and activations alike have a scale for each group of a row's inputs, from
 * `scale_for_products`, so a group's sum fits in 32 bits. The last group is padded with zeros. */
#pragma once

#include "products.h"

enum { GROUP_WORDS = SHORT_GROUP / 2 };

/* A row of activations is a run of these. */
typedef struct {
    int32_t words[GROUP_WORDS];
    float scale;
} ShortGroup;

/* `count` is what is left of the row. */
INLINE void round_short_group(ShortGroup *group, const float *x, int64_t count) {
    if (count < SHORT_GROUP) memset(group->words, 0, sizeof group->words);
    group->scale = scale_for_products(x, min(count, SHORT_GROUP));
    store_shorts(group->words, x, min(count, SHORT_GROUP), group->scale);
}

static void round_to_short_groups(ShortGroup *groups, const float *x, int64_t width) {
    for (int64_t at = 0; at < width; at += SHORT_GROUP)
        round_short_group(groups++, x + at, width - at);
}

/* Fills a `column` of a panel's group, whose first pair holds the scales. */
INLINE void pack_short_column(char *pairs, int64_t column, const float *weights, int64_t count) {
    ShortGroup group;
    round_short_group(&group, weights, count);
    uint32_t *words = (uint32_t *)pairs + column;
    memcpy(words, &group.scale, sizeof group.scale);
    for (int i = 0; i < GROUP_WORDS; i++) words[(1 + i) * PANEL] = group.words[i];
}

INLINE void multiply_shorts(float *out, Tile tile, int rows) {
    int64_t stride = group_count(tile.matrix), ahead = tile.ahead;
    const char *pair = tile.panel;
    memset(out, 0, rows * PANEL * sizeof(float));
    for (const ShortGroup *x = tile.x, *end = x + stride; x < end; x++) {
        Pair scales = load_pair(FLOAT32, pair);
        pair += pair_size(FLOAT32);
        IntPair dots[TILE_ROWS] = {0};
        UNROLL_BY(2) for (int word = 0; word < GROUP_WORDS; word++) {
            prefetch(tile.panel, ahead);
            ivec first = load_ints(pair), second = load_ints(pair + sizeof(vec));
            UNROLLED for (int r = 0; r < rows; r++) {
                int32_t twins = x[r * stride].words[word];
                dots[r].first = in_order(dot_shorts(dots[r].first, first, twins));
                dots[r].second = in_order(dot_shorts(dots[r].second, second, twins));
            }
            pair += pair_size(INT16_TWINS);
            ahead += tile.step;
        }
        UNROLLED for (int r = 0; r < rows; r++) { /* no registers are left for these sums */
            Pair both = scaled(scales, splat(x[r * stride].scale));
            float *sums = out + r * PANEL;
            store(sums, multiply_add(to_floats(dots[r].first), both.first, load(sums)));
            sums += LANES;
            store(sums, multiply_add(to_floats(dots[r].second), both.second, load(sums)));
        }
    }
}

/* Encoders have many rows, so several panels just take turns. */
NOINLINE void multiply_short_panels(float *out, Tile tile, int rows, bool is_streamed) {
    for (int s = 0; s < (is_streamed ? streams_for(rows) : 1); s++, tile.panel += tile.gap) {
#define MULTIPLY(n) multiply_shorts(out + s * n * PANEL, tile, n)
        WITH_CONSTANT_ROWS(rows, MULTIPLY);
#undef MULTIPLY
    }
}
