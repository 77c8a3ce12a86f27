/* The layout of a packed weight.
 *
 * A matrix is a run of panels. A panel holds PANEL of its rows, transposed: for each input, the
 * two vectors that multiply it. In a gated matrix the first vector is LANES gate rows and the
 * second their up rows. Rows past the end are zeros. A bias is laid out as a float32 matrix with
 * one input. A new format needs its `panel_size`, its `load_pair` and a way to pack it. */
#pragma once

#include "tile.h"

typedef struct {
    char *panels;
    int64_t format, inputs;
    int64_t outputs; /* after the gate, if any */
    int64_t gated;
} Matrix;

INLINE int64_t pair_size(Format format) { return PANEL * element_size(format); }
INLINE int64_t panel_size(const Matrix *m) { return m->inputs * pair_size(m->format); }
INLINE int64_t panel_outputs(const Matrix *m) { return m->gated ? LANES : PANEL; }
INLINE int64_t panel_count(const Matrix *m) { return ceil_div(m->outputs, panel_outputs(m)); }

/* Where a pair keeps its `column`. bfloat16 interleaves the vectors, so that a shift widens one
 * and a mask the other. */
INLINE int64_t place_in_pair(Format format, int64_t column) {
    return format == BFLOAT16 ? column % LANES * 2 + column / LANES : column;
}

INLINE Pair load_pair(Format format, const char *pair) {
    if (format == FLOAT32) return (Pair){load(pair), load(pair + sizeof(vec))};
    const uint16_t *halves = (const uint16_t *)pair;
    if (format == FLOAT16) return (Pair){load_f16(halves), load_f16(halves + LANES)};
    uvec both = (uvec)load(pair);
    return (Pair){(vec)(both << 16), (vec)(both & 0xFFFF0000)};
}

typedef struct {
    Matrix matrix;      /* all zeros so far */
    const char *source; /* row-major, in the matrix's format */
} Pack;

INLINE void pack_panel(const Pack *a, int64_t panel, int64_t size) {
    enum { RUN = 128 }; /* inputs at a time, so that the target stays in the cache */
    const Matrix *m = &a->matrix;
    for (int64_t start = 0; start < m->inputs; start += RUN) {
        int64_t stop = min(start + RUN, m->inputs);
        for (int64_t column = 0; column < PANEL; column++) {
            int64_t output = panel * panel_outputs(m) + column % panel_outputs(m);
            if (output >= m->outputs) continue;
            int64_t row = output + column / panel_outputs(m) * m->outputs;
            const char *source = a->source + row * m->inputs * size;
            char *target = m->panels + panel * panel_size(m);
            target += place_in_pair(m->format, column) * size;
            for (int64_t input = start; input < stop; input++)
                memcpy(target + input * PANEL * size, source + input * size, size);
        }
    }
}

KERNEL(pack, Pack) { /* a task per panel */
    for (int64_t panel = begin; panel < end; panel++) {
        if (element_size(a->matrix.format) == 2) pack_panel(a, panel, 2);
        else pack_panel(a, panel, 4);
    }
}

typedef struct {
    float *out;
    Matrix matrix; /* not gated */
    const int32_t *token_ids;
} Embed;

KERNEL(embed, Embed) { /* a task per token */
    const Matrix *m = &a->matrix;
    for (int64_t token = begin; token < end; token++) {
        int32_t id = a->token_ids[token];
        const char *panel = m->panels + id / PANEL * panel_size(m);
        for (int64_t input = 0; input < m->inputs; input++) {
            float columns[PANEL];
            store_pair(columns, load_pair(m->format, panel + input * pair_size(m->format)));
            a->out[token * m->inputs + input] = columns[id % PANEL];
        }
    }
}
