/* Kernels that take activations a row at a time. */
#pragma once

#include "../tables.h"
#include "ggml_products.h"
#include "matrix.h"
#include "norm.h"
#include "shorts.h"

/* out += share * x */
static void add_scaled(float *out, const float *x, int64_t width, float share) {
    for (int64_t i = 0; i < width; i += LANES) {
        vec sum = load_up_to(out + i, width - i, 0) + share * load_up_to(x + i, width - i, 0);
        store_up_to(out + i, width - i, sum);
    }
}

typedef struct {
    float *out;
    const float *x, *residual;   /* which may be NULL */
    int64_t width, start, count; /* the norm covers `count` columns from `start` */
    Norm norm;
} NormalizeRows;

KERNEL(normalize_rows, NormalizeRows) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        float *out = a->out + row * a->width;
        const float *x = a->x + row * a->width;
        if (a->count < a->width) memcpy(out, x, a->width * sizeof(float));
        normalize(out + a->start, x + a->start, a->count, a->norm);
        if (a->residual) add_scaled(out, a->residual + row * a->width, a->width, 1);
    }
}

/* As ops/branches.py specifies it. Each run of columns counts as a row here. */
typedef struct {
    float *out;
    const float *x, *factors, *first, *second; /* the second branch may be NULL */
    int64_t width;
    double eps;
    Workspace workspace; /* float32 [width] */
} AddBranches;

KERNEL(add_branches, AddBranches) { /* a task per row */
    int64_t width = a->width;
    float scalar = a->factors[(a->second ? 3 : 1) * width];
    for (int64_t at = begin * width; at < end * width; at += width) {
        float *out = a->out + at, *scratch = workspace_of(a->workspace, thread);
        if (a->second) {
            normalize(out, a->first + at, width, (Norm){a->factors + width, NULL, a->eps});
            normalize(scratch, a->second + at, width, (Norm){a->factors + 2 * width, NULL, a->eps});
            add_scaled(out, scratch, width, 1);
        }
        normalize(out, a->second ? out : a->first + at, width, (Norm){a->factors, NULL, a->eps});
        for (int64_t i = 0; i < width; i += LANES) {
            vec sum = load_up_to(out + i, width - i, 0) + load_up_to(a->x + at + i, width - i, 0);
            store_up_to(out + i, width - i, sum * scalar);
        }
    }
}

/* Makes the input of `linear` for a matrix that does not multiply floats. */
typedef struct {
    void *out;
    const float *x;
    int64_t width, format, terms;
    Norm norm;           /* the weight may be NULL */
    Workspace workspace; /* float32 [width] */
} RoundRows;

KERNEL(round_rows, RoundRows) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        const float *x = a->x + row * a->width;
        float *scratch = workspace_of(a->workspace, thread);
        if (a->norm.weight) {
            normalize(scratch, x, a->width, a->norm);
            x = scratch;
        }
        if (a->format == BFLOAT16_TWINS) {
            round_to_bfloat16((uint16_t *)a->out + row * a->width, x, a->width);
            continue;
        }
        if (a->format == INT16_TWINS) {
            int64_t groups = ceil_div(a->width, SHORT_GROUP);
            round_to_short_groups((ShortGroup *)a->out + row * groups, x, a->width);
            continue;
        }
        Block *blocks = (Block *)a->out + row * (a->width / BLOCK_INPUTS) * a->terms;
        if (a->format == FLOAT4) round_to_shorts(blocks, x, a->width);
        else if (is_ggml(a->format)) round_for_ggml(blocks, x, a->width, a->format);
        else round_row(blocks, x, scratch, a->width, a->terms, integer_offset(a->format));
    }
}

/* The end of a mixture of experts. See routing.c. */
typedef struct {
    float *out;
    const float *residual; /* or NULL */
    const float *results;  /* a row for each choice */
    int64_t width, top_k;
    const Choice *choices;
    const float *shared, *gates; /* a row and a factor for each token; either may be NULL */
} SumExperts;

KERNEL(sum_experts, SumExperts) { /* a task per token */
    for (int64_t token = begin; token < end; token++) {
        float *out = a->out + token * a->width;
        if (a->residual) memcpy(out, a->residual + token * a->width, a->width * sizeof(float));
        else memset(out, 0, a->width * sizeof(float));
        if (a->shared)
            add_scaled(out, a->shared + token * a->width, a->width, a->gates ? a->gates[token] : 1);
        for (int64_t rank = 0; rank < a->top_k; rank++) {
            Choice choice = a->choices[token * a->top_k + rank];
            if (choice.expert < 0) continue;
            add_scaled(out, a->results + choice.row * a->width, a->width, choice.share);
        }
    }
}
