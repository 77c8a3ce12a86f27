/* out = activation(x @ matrix.T + bias + residual): which tiles run when, and what ends them. */
#pragma once

#include "../tables.h"
#include "functions.h"
#include "ggml_products.h"
#include "shorts.h"

typedef struct {
    float *out;
    const char *x; /* floats, or what rounding.h makes of them for the format */
    int64_t terms; /* of those blocks */
    int64_t rows;
    int64_t num_runs; /* of rows: a tile or more, and few enough to stay in the cache */
    /* If not NULL, these are the runs, and `matrix` and `bias` start stacks of experts. */
    const RowRun *runs;
    Matrix matrix;
    const float *bias, *residual; /* either may be NULL */
    int64_t function;
    double softcap;     /* 0 for none */
    ClampedGate clamps; /* if that is the function */
} Linear;

enum { STREAM_AHEAD = 1024, LONE_STREAM_AHEAD = 6144 }; /* bytes */

/* The residual has a gated matrix's up columns after all its gate columns. */
INLINE Pair load_residual(const Linear *a, int64_t row, int64_t output) {
    const Matrix *m = &a->matrix;
    const float *first = a->residual + (row * m->outputs << m->gated) + output;
    int64_t left = m->outputs - output;
    if (m->gated)
        return (Pair){load_up_to(first, left, 0), load_up_to(first + m->outputs, left, 0)};
    return (Pair){load_up_to(first, left, 0),
                  left > LANES ? load_up_to(first + LANES, left - LANES, 0) : splat(0)};
}

INLINE void prefetch_residual(const Linear *a, int64_t row, int rows, int64_t panel) {
    for (int r = 0; a->residual && !a->matrix.gated && r < rows; r++)
        for (int64_t line = 0; line < pair_size(FLOAT32); line += CACHE_LINE)
            prefetch(a->residual + (row + r) * a->matrix.outputs + panel * PANEL, line);
}

INLINE vec finish_vector(const Linear *a, vec y) {
    return a->softcap ? soft_cap(y, a->softcap) : activate(a->function, y);
}

NOINLINE void finish_tile(const Linear *a, int64_t row, int rows, int64_t panel,
                          const float *sums) {
    int64_t output = panel * panel_outputs(&a->matrix), left = a->matrix.outputs - output;
    for (int r = 0; r < rows; r++) {
        Pair y = load_pair(FLOAT32, (const char *)(sums + r * PANEL));
        if (a->bias) y = sum(y, load_pair(FLOAT32, (const char *)(a->bias + panel * PANEL)));
        if (a->residual) y = sum(y, load_residual(a, row + r, output));
        float *out = a->out + (row + r) * a->matrix.outputs + output;
        if (a->function == CLAMPED_GATE) {
            store_up_to(out, left, clamped_gate(&a->clamps, y.first, y.second));
            continue;
        }
        y.first = finish_vector(a, y.first);
        store_up_to(out, left, a->matrix.gated ? y.first * y.second : y.first);
        if (!a->matrix.gated && left > LANES)
            store_up_to(out + LANES, left - LANES, finish_vector(a, y.second));
    }
}

INLINE int64_t row_size(const Linear *a) {
    if (a->matrix.format == INT16_TWINS) return group_count(&a->matrix) * sizeof(ShortGroup);
    if (!takes_blocks(a->matrix.format)) return 4 * step_count(&a->matrix, 1);
    return a->matrix.inputs / BLOCK_INPUTS * a->terms * sizeof(Block);
}

INLINE void multiply_panels(float *out, const Tile *tile, int rows, bool is_streamed) {
    if (is_ggml(tile->matrix->format)) multiply_ggml_panel(out, tile, rows);
    else if (tile->matrix->format == INT16_TWINS)
        multiply_short_panels(out, *tile, rows, is_streamed);
    else if (is_streamed) multiply_several_panels(out, tile, rows);
    else multiply_one_panel(out, tile, rows);
}

/* Few rows: each weight is used once, so memory sets the pace. Spare registers go to reading
 * several parts of the range at once, which gets more from memory and hides latency. The formats
 * of ggml.h could change parts only every few kilobytes, so they read one, and fetch earlier. */
static void stream_panels(const Linear *a, RowRun run, const char *panels, int64_t begin,
                          int64_t end) {
    bool is_lone = is_ggml(a->matrix.format);
    int64_t size = panel_size(&a->matrix), streams = is_lone ? 1 : streams_for(run.count);
    int64_t gap = streams > 1 ? (end - begin) / streams : 0;
    Tile tile = {.matrix = &a->matrix,
                 .x = a->x + run.first * row_size(a),
                 .terms = a->terms,
                 .gap = gap * size,
                 .ahead = is_lone ? LONE_STREAM_AHEAD : STREAM_AHEAD,
                 .step = ceil_div(size, step_count(&a->matrix, a->terms))};
    _Alignas(CACHE_LINE) float sums[TILE_ROWS * PANEL];
    for (int64_t panel = begin; panel < begin + gap; panel++) {
        tile.panel = panels + panel * size;
        multiply_panels(sums, &tile, run.count, true);
        for (int s = 0; s < streams; s++)
            finish_tile(a, run.first, run.count, panel + s * gap, sums + s * run.count * PANEL);
    }
    for (int64_t panel = begin + streams * gap; panel < end; panel++) {
        tile.panel = panels + panel * size;
        multiply_panels(sums, &tile, run.count, false);
        finish_tile(a, run.first, run.count, panel, sums);
    }
}

/* Many rows: the tiles reuse a panel from the cache, and each fetches its share of the next. */
static void reuse_panels(const Linear *a, RowRun run, const char *panels, int64_t begin,
                         int64_t end) {
    int64_t size = panel_size(&a->matrix), tiles = ceil_div(run.count, TILE_ROWS);
    int64_t short_tile = run.count / tiles, tall_tiles = run.count % tiles, share = size / tiles;
    Tile tile = {.matrix = &a->matrix,
                 .terms = a->terms,
                 .step = ceil_div(share, step_count(&a->matrix, a->terms))};
    _Alignas(CACHE_LINE) float sums[TILE_ROWS * PANEL];
    for (int64_t panel = begin; panel < end; panel++) {
        tile.panel = panels + panel * size;
        for (int64_t number = 0, row = run.first; number < tiles; number++) {
            int height = short_tile + (number < tall_tiles);
            tile.x = a->x + row * row_size(a);
            tile.ahead = size + number * share;
            prefetch_residual(a, row, height, panel);
            multiply_panels(sums, &tile, height, false);
            finish_tile(a, row, height, panel, sums);
            row += height;
        }
    }
}

/* Runs are whole tiles, but for the last. */
INLINE int64_t first_row(const Linear *a, int64_t run) {
    return min(run * ceil_div(a->rows, TILE_ROWS) / a->num_runs * TILE_ROWS, a->rows);
}

INLINE RowRun run_of(const Linear *a, int64_t number) {
    if (a->runs) return a->runs[number];
    return (RowRun){0, first_row(a, number), first_row(a, number + 1) - first_row(a, number)};
}

KERNEL(linear, Linear) { /* a task per run of rows and panel */
    int64_t count = panel_count(&a->matrix);
    for (int64_t number = begin / count; number * count < end; number++) {
        RowRun run = run_of(a, number);
        const char *panels = a->matrix.panels + run.expert * count * panel_size(&a->matrix);
        int64_t first = max(begin - number * count, 0), last = min(end - number * count, count);
        Linear own = *a;
        if (own.bias) own.bias += run.expert * count * PANEL;
        if (run.count > TILE_ROWS) reuse_panels(&own, run, panels, first, last);
        else if (run.count) stream_panels(&own, run, panels, first, last);
    }
}
