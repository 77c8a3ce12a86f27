/* Maxima, sums and cut-offs of a row of logits, without sorting it. */
#pragma once

#include "vector.h"

/* NaN if any value is. */
static float row_max(const float *x, int64_t count) {
    vec best = splat(-INFINITY);
    ivec is_nan = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = load_up_to(x + i, count - i, -INFINITY);
        best = maximum(best, value);
        is_nan |= value != value;
    }
    return any(is_nan) ? NAN : max_lane(best);
}

enum { SUM_RUN = 32 * LANES }; /* short enough that float32 loses no small weights */

/* The sum of e^((x - best) / temperature) over the values that reach `floor`. Each term goes to
 * `weights`, unless that is NULL. */
static double total_weight(const float *x, int64_t count, float floor, float best,
                           float temperature, float *weights) {
    double total = 0;
    for (int64_t start = 0; start < count; start += SUM_RUN) {
        vec sum = splat(0);
        for (int64_t i = start; i < min(start + SUM_RUN, count); i += LANES) {
            vec value = load_up_to(x + i, count - i, -INFINITY);
            vec weight = blend(value < floor, splat(0), exponential((value - best) / temperature));
            if (weights) store_up_to(weights + i, count - i, weight);
            sum += weight;
        }
        total += sum_lanes(sum);
    }
    return total;
}

static double sum_below(float limit, const float *weights, int64_t count) {
    double total = 0;
    for (int64_t start = 0; start < count; start += SUM_RUN) {
        vec sum = splat(0);
        for (int64_t i = start; i < min(start + SUM_RUN, count); i += LANES) {
            vec weight = load_up_to(weights + i, count - i, 0);
            sum += blend(weight < limit, weight, splat(0));
        }
        total += sum_lanes(sum);
    }
    return total;
}

/* Copies the values that are not below `floor`, and returns their number. */
static int64_t keep_from(float floor, const float *x, int64_t count, float *kept) {
    int64_t found = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        if (!any(~(load_up_to(x + i, count - i, -INFINITY) < floor))) continue;
        for (int64_t at = i; at < min(i + LANES, count); at++) {
            kept[found] = x[at];
            found += !(x[at] < floor);
        }
    }
    return found;
}

/* An integer that orders as the float does, and that orders NaN too. */
INLINE uint32_t order_key(float x) {
    uint32_t bits;
    x += 0.0f; /* -0 equals 0 */
    memcpy(&bits, &x, sizeof bits);
    return bits ^ (-(bits >> 31) | 0x80000000);
}

/* The highest value at which the weight from the top down reaches `target`, or else the lowest.
 * Finds its key a byte at a time. Overwrites both arrays, which are not empty. */
static float cut_off(float *values, float *weights, int64_t count, double target) {
    for (int shift = 24; shift >= 0 && count > 1; shift -= 8) {
        double mass[256] = {0};
        uint32_t lowest = 255, digit = 0;
        for (int64_t i = 0; i < count; i++) {
            uint32_t own = order_key(values[i]) >> shift & 255;
            mass[own] += weights[i];
            lowest = own < lowest ? own : lowest;
            digit = own > digit ? own : digit;
        }
        for (; digit > lowest && mass[digit] < target; digit--) target -= mass[digit];
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++) {
            float value = values[i];
            values[kept] = value;
            weights[kept] = weights[i];
            kept += (order_key(value) >> shift & 255) == digit;
        }
        count = kept;
    }
    return values[0];
}

/* For k from 1 to `count`. `scratch` holds 2 * count floats. */
static float kth_largest(const float *x, int64_t count, int64_t k, float *scratch) {
    float floor = INFINITY; /* each of k strips has a value that is not below it */
    for (int64_t strip = 0, width = count / k; strip < k; strip++) {
        float best = row_max(x + strip * width, width);
        floor = best < floor ? best : floor;
    }
    int64_t found = keep_from(floor, x, count, scratch);
    for (int64_t i = 0; i < found; i++) scratch[count + i] = 1;
    return cut_off(scratch, scratch + count, found, k);
}
