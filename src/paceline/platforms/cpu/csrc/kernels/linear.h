/* out = residual + activation(x @ matrix.T + bias)
 *
 * Every output is one chain of multiply-adds over the inputs in order, whatever the tile's
 * shape. That is why a row's result does not depend on the other rows. */
#pragma once

#include "matrix.h"

typedef struct {
    float *out;
    const float *x;
    int64_t rows;
    int64_t row_blocks; /* equal runs of rows, each small enough to stay in the cache */
    Matrix matrix;
    const float *bias, *residual; /* either may be NULL */
} Linear;

enum { STREAM_AHEAD = 1024 }; /* bytes */

/* What a tile fetches while it works: from `start`, `step` bytes further for each input. */
typedef struct {
    const char *start;
    int64_t step;
} Lookahead;

INLINE vec silu(vec x) {
    ivec negative = x < 0.0f;
    vec e = exponential(blend(negative, x, -x));
    return blend(negative, x * e, x) / (1.0f + e);
}

INLINE void store_outputs(const Linear *a, int64_t row, int64_t output, vec y) {
    int64_t left = a->matrix.outputs - output, at = row * a->matrix.outputs + output;
    if (left <= 0) return;
    if (a->residual) y += load_up_to(a->residual + at, left, 0);
    store_up_to(a->out + at, left, y);
}

NOINLINE void finish_tile(const Linear *a, int64_t row, int rows, int64_t panel, const Pair *sums) {
    for (int r = 0; r < rows; r++) {
        Pair y = sums[r];
        if (a->bias) {
            y.first += load(a->bias + panel * PANEL);
            y.second += load(a->bias + panel * PANEL + LANES);
        }
        if (a->matrix.gated) {
            store_outputs(a, row + r, panel * LANES, silu(y.first) * y.second);
        } else {
            store_outputs(a, row + r, panel * PANEL, y.first);
            store_outputs(a, row + r, panel * PANEL + LANES, y.second);
        }
    }
}

/* Multiplies `rows` rows by `streams` panels that lie `gap` panels apart. */
INLINE void multiply_tile(const Linear *a, Format format, int64_t row, int rows, int64_t panel,
                          int streams, int64_t gap, Lookahead ahead) {
    int64_t inputs = a->matrix.inputs, gap_size = gap * panel_size(&a->matrix);
    const char *weights = a->matrix.panels + panel * panel_size(&a->matrix);
    const float *x = a->x + row * inputs;
    Pair sums[TILE_ROWS];
    UNROLLED for (int i = 0; i < rows * streams; i++) sums[i] = (Pair){splat(0), splat(0)};

    for (int64_t input = 0; input < inputs; input++) {
        UNROLLED for (int s = 0; s < streams; s++) {
            prefetch(ahead.start, s * gap_size + input * ahead.step);
            Pair w = load_pair(format, weights + s * gap_size + input * pair_size(format));
            UNROLLED for (int r = 0; r < rows; r++) {
                vec value = splat(x[r * inputs + input]);
                Pair *sum = &sums[s * rows + r];
                sum->first = multiply_add(value, w.first, sum->first);
                sum->second = multiply_add(value, w.second, sum->second);
            }
        }
    }
    Pair spilled[TILE_ROWS]; /* a copy, so that `sums` has no address and stays in registers */
    UNROLLED for (int i = 0; i < rows * streams; i++) spilled[i] = sums[i];
    for (int s = 0; s < streams; s++) finish_tile(a, row, rows, panel + s * gap, spilled + s * rows);
}

INLINE void multiply_in_format(const Linear *a, int64_t row, int rows, int64_t panel, int streams,
                               int64_t gap, Lookahead ahead) {
    switch (a->matrix.format) {
    case FLOAT32: multiply_tile(a, FLOAT32, row, rows, panel, streams, gap, ahead); break;
    case FLOAT16: multiply_tile(a, FLOAT16, row, rows, panel, streams, gap, ahead); break;
    case BFLOAT16: multiply_tile(a, BFLOAT16, row, rows, panel, streams, gap, ahead); break;
    }
}

NOINLINE void multiply_one_panel(const Linear *a, int64_t row, int rows, int64_t panel,
                                 Lookahead ahead) {
#define MULTIPLY(n) multiply_in_format(a, row, n, panel, 1, 0, ahead)
    WITH_CONSTANT_ROWS(rows, MULTIPLY)
#undef MULTIPLY
}

NOINLINE void multiply_two_panels(const Linear *a, int64_t row, int rows, int64_t panel,
                                  int64_t gap, Lookahead ahead) {
    if (rows == 1) multiply_in_format(a, row, 1, panel, 2, gap, ahead);
    else multiply_in_format(a, row, 2, panel, 2, gap, ahead);
}

INLINE Lookahead just_ahead(const Matrix *m, int64_t panel) {
    return (Lookahead){m->panels + panel * panel_size(m) + STREAM_AHEAD, pair_size(m->format)};
}

/* Few rows: each weight is used once, and memory sets the pace. One or two rows are too few
 * chains to hide a multiply-add's latency, so they take both halves of the range at once. */
static void stream_panels(const Linear *a, int64_t row, int rows, int64_t begin, int64_t end) {
    int64_t half = rows <= 2 ? (end - begin) / 2 : 0;
    for (int64_t panel = begin; panel < begin + half; panel++)
        multiply_two_panels(a, row, rows, panel, half, just_ahead(&a->matrix, panel));
    for (int64_t panel = begin + 2 * half; panel < end; panel++)
        multiply_one_panel(a, row, rows, panel, just_ahead(&a->matrix, panel));
}

/* Many rows: the tiles reuse a panel from the cache, and each fetches its share of the next. */
static void reuse_panels(const Linear *a, int64_t row, int64_t rows, int64_t begin, int64_t end) {
    const Matrix *m = &a->matrix;
    int64_t tiles = ceil_div(rows, TILE_ROWS), step = ceil_div(pair_size(m->format), tiles);
    int64_t short_tile = rows / tiles, tall_tiles = rows % tiles;
    for (int64_t panel = begin; panel < end; panel++) {
        const char *next = m->panels + min(panel + 1, panel_count(m) - 1) * panel_size(m);
        for (int64_t tile = 0, at = row; tile < tiles; tile++) {
            int height = short_tile + (tile < tall_tiles);
            Lookahead ahead = {next + min(tile * step * m->inputs, panel_size(m)), step};
            multiply_one_panel(a, at, height, panel, ahead);
            at += height;
        }
    }
}

KERNEL(linear, Linear) { /* a task per block of rows and panel */
    int64_t panels = panel_count(&a->matrix);
    for (int64_t block = begin / panels; block * panels < end; block++) {
        int64_t row = block * a->rows / a->row_blocks;
        int64_t rows = (block + 1) * a->rows / a->row_blocks - row;
        int64_t first = max(begin - block * panels, 0), last = min(end - block * panels, panels);
        if (rows <= TILE_ROWS) stream_panels(a, row, rows, first, last);
        else reuse_panels(a, row, rows, first, last);
    }
}
