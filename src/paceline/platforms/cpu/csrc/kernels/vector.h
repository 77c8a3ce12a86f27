/* What every kernel needs, built on the vector layer. */
#pragma once

#include "../isa/layer.h"

#define JOIN(isa, name) paceline_##isa##_##name
#define EXPAND(macro, ...) macro(__VA_ARGS__)
#define SYMBOL_IN(isa, name) JOIN(isa, name)
#define SYMBOL(name) SYMBOL_IN(ISA, name)
#define KERNEL(name, Args) EXPAND(NAMED_KERNEL, SYMBOL(name), Args)

INLINE vec load(const void *source) {
    vec x;
    memcpy(&x, source, sizeof x);
    return x;
}

INLINE void store(float *target, vec x) { memcpy(target, &x, sizeof x); }

/* Loads at most `count` floats, which is positive; the other lanes get `fill`. */
INLINE vec load_up_to(const float *source, int64_t count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return load(source);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane < count ? source[lane] : fill;
    return load(lanes);
}

INLINE void store_up_to(float *target, int64_t count, vec x) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(target, x);
        return;
    }
    float lanes[LANES];
    store(lanes, x);
    for (int lane = 0; lane < count; lane++) target[lane] = lanes[lane];
}

INLINE vec blend(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE float sum_lanes(vec x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

INLINE float max_lane(vec x) {
    float best = x[0];
    for (int lane = 1; lane < LANES; lane++) best = x[lane] > best ? x[lane] : best;
    return best;
}

/* Adding this to a small float leaves the nearest integer in its low bits. */
#define ROUNDER 0x1.8p23f

/* e^x for x <= 0, to about 2e-7 of the result. Results below e^-60 are 0, which keeps what is
 * computed from them clear of slow subnormal numbers. */
INLINE vec exponential(vec x) {
    vec shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    vec r = multiply_add(n, splat(-0.693359375f), x); /* x - n ln 2, in two parts */
    r = multiply_add(n, splat(2.12194440e-4f), r);
    vec series = multiply_add(r, splat(1.0f / 720), splat(1.0f / 120));
    series = multiply_add(series, r, splat(1.0f / 24));
    series = multiply_add(series, r, splat(1.0f / 6));
    series = multiply_add(series, r, splat(0.5f));
    series = multiply_add(series, r, splat(1));
    series = multiply_add(series, r, splat(1));
    vec power_of_two = (vec)(((uvec)shifted + 127) << 23);
    return blend(x < -60.0f, splat(0), series * power_of_two);
}
