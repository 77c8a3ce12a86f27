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
    int64_t row_blocks; /* runs of a tile or more, each small enough to stay in the cache */
    Matrix matrix;
    const float *bias, *residual; /* either may be NULL */
} Linear;

enum { MAX_STREAMS = 4, STREAM_AHEAD = 512 /* bytes */ };

/* What a tile prefetches: from `offset` in the matrix, `step` bytes further for each input. */
typedef struct {
    int64_t offset, step;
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

INLINE void prefetch_outputs(const Linear *a, int64_t row, int rows, int64_t panel) {
    for (int r = 0; r < rows; r++) {
        int64_t at = (row + r) * a->matrix.outputs + panel * panel_outputs(&a->matrix);
        prefetch(a->out, at * sizeof(float));
        if (a->residual) prefetch(a->residual, at * sizeof(float));
    }
}

NOINLINE void finish_tile(const Linear *a, int64_t row, int rows, int64_t panel,
                          const float *tile) {
    for (int r = 0; r < rows; r++) {
        Pair y = {load(tile + r * PANEL), load(tile + r * PANEL + LANES)};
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
    const char *panels = a->matrix.panels, *weights = panels + panel * panel_size(&a->matrix);
    const float *x = a->x + row * inputs;
    Pair sums[TILE_ROWS] = {0};
    UNROLL_BY(4) for (int64_t input = 0; input < inputs; input++) {
        UNROLLED for (int s = 0; s < streams; s++) {
            prefetch(panels, ahead.offset + s * gap_size + input * ahead.step);
            Pair w = load_pair(format, weights + s * gap_size + input * pair_size(format));
            accumulate(sums + s * rows, rows, x + input, inputs, w);
        }
    }
    float tile[TILE_ROWS][PANEL];
    UNROLLED for (int i = 0; i < rows * streams; i++) store_pair(tile[i], sums[i]);
    for (int s = 0; s < streams; s++) finish_tile(a, row, rows, panel + s * gap, tile[s * rows]);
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
                                 Lookahead ahead){
#define MULTIPLY(n) multiply_in_format(a, row, n, panel, 1, 0, ahead)
    WITH_CONSTANT_ROWS(rows, MULTIPLY)
#undef MULTIPLY
}

INLINE int streams_for(int rows) {
    return min(TILE_ROWS / rows, MAX_STREAMS);
}

NOINLINE void multiply_several_panels(const Linear *a, int64_t row, int rows, int64_t panel,
                                      int64_t gap, Lookahead ahead) {
#define MULTIPLY(n)                                                                                \
    if (streams_for(n) > 1) multiply_in_format(a, row, n, panel, streams_for(n), gap, ahead)
    WITH_CONSTANT_ROWS(rows, MULTIPLY)
#undef MULTIPLY
}

INLINE Lookahead just_ahead(const Matrix *m, int64_t panel) {
    return (Lookahead){panel * panel_size(m) + STREAM_AHEAD, pair_size(m->format)};
}

/* Few rows: each weight is used once, so memory sets the pace. Spare registers go to reading
 * several parts of the range at once, which gets more from memory and hides latency. */
static void stream_panels(const Linear *a, int64_t row, int rows, int64_t begin, int64_t end) {
    int streams = streams_for(rows);
    int64_t gap = streams > 1 ? (end - begin) / streams : 0;
    for (int64_t panel = begin; panel < begin + gap; panel++)
        multiply_several_panels(a, row, rows, panel, gap, just_ahead(&a->matrix, panel));
    for (int64_t panel = begin + streams * gap; panel < end; panel++)
        multiply_one_panel(a, row, rows, panel, just_ahead(&a->matrix, panel));
}

/* Many rows: the tiles reuse a panel from the cache, and each fetches its share of the next. */
static void reuse_panels(const Linear *a, int64_t row, int64_t rows, int64_t begin, int64_t end) {
    const Matrix *m = &a->matrix;
    int64_t tiles = ceil_div(rows, TILE_ROWS), step = ceil_div(pair_size(m->format), tiles);
    int64_t short_tile = rows / tiles, tall_tiles = rows % tiles;
    for (int64_t panel = begin; panel < end; panel++) {
        for (int64_t tile = 0, at = row; tile < tiles; tile++) {
            int height = short_tile + (tile < tall_tiles);
            Lookahead ahead = {(panel + 1) * panel_size(m) + tile * step * m->inputs, step};
            multiply_one_panel(a, at, height, panel, ahead);
            at += height;
        }
    }
}

/* Blocks are whole tiles, but for the last. */
INLINE int64_t first_row(const Linear *a, int64_t block) {
    return min(block * ceil_div(a->rows, TILE_ROWS) / a->row_blocks * TILE_ROWS, a->rows);
}

KERNEL(linear, Linear) { /* a task per block of rows and panel */
    int64_t panels = panel_count(&a->matrix);
    for (int64_t block = begin / panels; block * panels < end; block++) {
        int64_t row = first_row(a, block), rows = first_row(a, block + 1) - row;
        int64_t first = max(begin - block * panels, 0), last = min(end - block * panels, panels);
        if (rows <= TILE_ROWS) stream_panels(a, row, rows, first, last);
        else reuse_panels(a, row, rows, first, last);
    }
}
