/* Rounds a matrix of floats straight into panels of Q4_K, Q5_0 or Q6_K.
 *
 * Each lane works on a row of its own. A run's scale is found by trying several: each try rounds
 * the weights, and then fits the scale to those codes by least squares. */
#pragma once

#include "pack.h"

/* Weights that share a scale, and how much the error of each counts. */
typedef struct {
    const vec *x;
    vec costs[32];
    int count;
    float lowest, highest; /* codes, less the middle one */
} Run;

typedef struct {
    vec scale, minimum;
} Fit;

INLINE vec lesser(vec a, vec b) { return -maximum(-a, -b); }
INLINE vec reciprocal_or_zero(vec x) { return blend(magnitude(x) > 1e-30f, 1 / x, splat(0)); }

INLINE vec nearest_whole(vec x, float lowest, float highest) {
    return maximum(lesser(x, splat(highest)), splat(lowest)) + ROUNDER - ROUNDER;
}

INLINE vec code_of(const Run *run, int i, vec inverse, vec minimum) {
    return nearest_whole((run->x[i] - minimum) * inverse, run->lowest, run->highest);
}

/* Large weights count for more, since a model suffers most when those are clipped. */
INLINE void set_costs(Run *run) {
    vec mean = splat(0);
    for (int i = 0; i < run->count; i++) mean += magnitude(run->x[i]) * (1.0f / run->count);
    vec inverse = reciprocal_or_zero(mean);
    for (int i = 0; i < run->count; i++) run->costs[i] = 1.25f + magnitude(run->x[i]) * inverse;
}

static vec error_of(const Run *run, Fit fit) {
    vec inverse = reciprocal_or_zero(fit.scale), error = splat(0);
    for (int i = 0; i < run->count; i++) {
        vec rounded = multiply_add(code_of(run, i, inverse, fit.minimum), fit.scale, fit.minimum);
        error = multiply_add(run->costs[i] * (rounded - run->x[i]), rounded - run->x[i], error);
    }
    return error;
}

/* The weight of greatest magnitude gets about the lowest code, which has no positive twin. */
static Fit fit_scale(const Run *run) {
    vec extreme = splat(0), best = splat(0), scale = splat(0);
    for (int i = 0; i < run->count; i++)
        extreme = blend(magnitude(run->x[i]) > magnitude(extreme), run->x[i], extreme);
    for (int step = -6; step <= 3; step++) {
        vec inverse = (run->lowest - 0.3f * step) * reciprocal_or_zero(extreme);
        vec squares = splat(0), overlap = splat(0);
        for (int i = 0; i < run->count; i++) {
            vec code = code_of(run, i, inverse, splat(0)), counted = run->costs[i] * code;
            squares = multiply_add(counted, code, squares);
            overlap = multiply_add(counted, run->x[i], overlap);
        }
        vec fitted = overlap * reciprocal_or_zero(squares), gain = fitted * overlap;
        scale = blend(gain > best, fitted, scale);
        best = maximum(gain, best);
    }
    return (Fit){scale, splat(0)};
}

/* The minimum is never above 0, so that a group's sub-minimums have one sign. */
static Fit fit_scale_and_minimum(const Run *run) {
    vec low = splat(0), high = run->x[0], total = splat(0), sum = splat(0), best = splat(0);
    for (int i = 0; i < run->count; i++) {
        low = lesser(low, run->x[i]), high = maximum(high, run->x[i]);
        total += run->costs[i], sum = multiply_add(run->costs[i], run->x[i], sum);
    }
    Fit fit = {(high - low) / run->highest, low};
    for (int step = 0; step < 9; step++) { /* either end moves by up to 0.35 of a code */
        vec nudge = (high - low) * (0.35f / run->highest), start = low + nudge * (step / 3 - 1.0f);
        vec inverse = run->highest * reciprocal_or_zero(high + nudge * (step % 3 - 1.0f) - start);
        vec codes = splat(0), squares = splat(0), overlap = splat(0);
        for (int i = 0; i < run->count; i++) {
            vec code = code_of(run, i, inverse, start), counted = run->costs[i] * code;
            codes += counted;
            squares = multiply_add(counted, code, squares);
            overlap = multiply_add(counted, run->x[i], overlap);
        }
        vec spread = reciprocal_or_zero(total * squares - codes * codes);
        vec minimum = lesser((squares * sum - codes * overlap) * spread, splat(0));
        vec scale = (overlap - minimum * codes) * reciprocal_or_zero(squares);
        vec gain = scale * overlap + minimum * sum; /* what the fit takes off the error */
        ivec is_better = (gain > best) & (spread > 0);
        fit = (Fit){blend(is_better, scale, fit.scale), blend(is_better, minimum, fit.minimum)};
        best = blend(is_better, gain, best);
    }
    return fit;
}

/* Stores the nearest float16s, and returns them. Past their range, they are NaN. */
INLINE vec put_scales(char *pair, int side, vec scales) {
    vec size = magnitude(scales);
    ivec small = (ivec)(size * 0x1p24f + ROUNDER) & 0x7FF;
    ivec normal = (((ivec)size >> 12) - (112 << 11) + 1) >> 1;
    ivec bits = (ivec)blend(size < 0x1p-14f, (vec)small, (vec)normal);
    bits = (ivec)blend(size < 65504.0f, (vec)bits, (vec)((ivec){0} + 0x7E00));
    for (int lane = 0; lane < LANES; lane++) {
        uint16_t half = bits[lane] | (scales[lane] < 0) << 15;
        memcpy(pair + 2 * (side * LANES + lane), &half, sizeof half);
    }
    return group_scales(pair, side);
}

INLINE uvec low_byte(vec whole) { return (uvec)(whole + ROUNDER) & 255; }

/* Rounds each run's fit to sub-scales of the group's, by the best of their neighbours. */
INLINE void put_subscales(Format format, char *group, int side, const Run *runs, Fit *fits,
                          vec poison) {
    const int count = SUPER_GROUP / runs->count;
    const float lowest = format == Q6_K ? -128 : 0, highest = format == Q6_K ? 127 : 63;
    Fit top = {0}, unit = {0};
    for (int r = 0; r < count; r++) {
        top.scale =
            blend(magnitude(fits[r].scale) > magnitude(top.scale), fits[r].scale, top.scale);
        top.minimum = maximum(top.minimum, -fits[r].minimum);
    }
    unit.scale = put_scales(group, side, top.scale / (format == Q6_K ? lowest : highest) + poison);
    if (format == Q4_K)
        unit.minimum = -put_scales(group + minimums_offset(), side, top.minimum / highest);
    uvec quads[4] = {0};
    for (int r = 0; r < count; r++) {
        Fit exact = {fits[r].scale * reciprocal_or_zero(unit.scale),
                     fits[r].minimum * reciprocal_or_zero(unit.minimum)};
        Fit chosen = {nearest_whole(exact.scale, lowest, highest), splat(0)};
        vec least = splat(INFINITY);
        for (int corner = 0; format == Q4_K && corner < 4; corner++) {
            Fit whole = {nearest_whole(exact.scale + (corner % 2 - 0.5f), lowest, highest),
                         nearest_whole(exact.minimum + (corner / 2 - 0.5f), lowest, highest)};
            vec error =
                error_of(runs + r, (Fit){whole.scale * unit.scale, whole.minimum * unit.minimum});
            chosen.scale = blend(error < least, whole.scale, chosen.scale);
            chosen.minimum = blend(error < least, whole.minimum, chosen.minimum);
            least = lesser(error, least);
        }
        fits[r] = (Fit){chosen.scale * unit.scale, chosen.minimum * unit.minimum};
        quads[r / 4] |= low_byte(chosen.scale) << r % 4 * 8;
        if (format == Q4_K) quads[2 + r / 4] |= low_byte(chosen.minimum) << r % 4 * 8;
    }
    uvec six_bits[3] = {quads[0] | (quads[1] & in_each_byte(48)) << 2,
                        quads[2] | (quads[3] & in_each_byte(48)) << 2,
                        (quads[1] & in_each_byte(15)) | (quads[3] & in_each_byte(15)) << 4};
    for (int i = 0; i < subscale_words(format); i++)
        memcpy(group + subscales_offset(format) + 4 * PANEL * i + side * sizeof(vec),
               format == Q4_K ? six_bits + i : quads + i, sizeof(vec));
}

/* Fills one side of a group. A weight that is not finite makes its group's scale NaN. */
INLINE void quantize_side(Format format, char *group, int side, const vec *x) {
    const int count = format == Q6_K ? 16 : 32, middle = middle_code(format);
    Run runs[16];
    Fit fits[16];
    vec poison = splat(0);
    for (int i = 0; i < group_inputs(format); i++) poison += x[i] * 0;
    for (int r = 0; r < group_inputs(format) / count; r++) {
        runs[r].x = x + r * count, runs[r].count = count;
        runs[r].lowest = -middle, runs[r].highest = (1 << code_bits(format)) - 1 - middle;
        set_costs(runs + r);
        fits[r] = format == Q4_K ? fit_scale_and_minimum(runs + r) : fit_scale(runs + r);
    }
    if (has_subscales(format)) put_subscales(format, group, side, runs, fits, poison);
    else fits->scale = put_scales(group, side, fits->scale + poison);
    for (int block = 0; block < group_inputs(format) / 32; block++) {
        char *codes =
            group + codes_offset(format) + block * codes_size(format) + side * sizeof(vec);
        clear_codes(format, codes);
        for (int quad = 0, at = 32 * block; quad < BLOCK_QUADS; quad++) {
            vec inverse = reciprocal_or_zero(fits[at / count].scale);
            uvec four = {0};
            for (int byte = 0; byte < 4; byte++, at++) {
                vec code =
                    code_of(runs + at / count, at % count, inverse, fits[at / count].minimum);
                four |= low_byte(code + (float)middle) << 8 * byte;
            }
            put_quad(format, codes, quad, four);
        }
    }
}

INLINE void load_lane(vec *x, int lane, const Quantize *a, int64_t row, int64_t start) {
    for (int64_t i = 0; i < a->matrix.group_size; i++) {
        float value = source_value(a, row, start + i);
        memcpy((char *)(x + i) + 4 * lane, &value, sizeof value);
    }
}

KERNEL(quantize, Quantize) { /* a task per panel */
    const Matrix *m = &a->matrix;
    for (int64_t panel = begin; panel < end; panel++) {
        for (int side = 0; side < 2; side++) {
            char *group = m->panels + panel * panel_size(m);
            for (int64_t at = 0; at < m->inputs; at += m->group_size, group += group_stride(m)) {
                vec x[SUPER_GROUP];
                for (int lane = 0; lane < LANES; lane++)
                    load_lane(x, lane, a, row_in_panel(m, panel, side * LANES + lane), at);
                if (m->format == Q4_K) quantize_side(Q4_K, group, side, x);
                else if (m->format == Q6_K) quantize_side(Q6_K, group, side, x);
                else quantize_side(Q5_0, group, side, x);
            }
        }
    }
}
