/* What every kernel needs, built on the vector layer. */
#pragma once

#include "../isa/layer.h"

#define JOIN(isa, name) paceline_##isa##_##name
#define EXPAND(macro, ...) macro(__VA_ARGS__)
#define SYMBOL_IN(isa, name) JOIN(isa, name)
#define SYMBOL(name) SYMBOL_IN(ISA, name)
#define KERNEL(name, Args) EXPAND(NAMED_KERNEL, SYMBOL(name), Args)

#define UNROLL_BY(n) PRAGMA(GCC unroll n)

/* For loops over registers, whose bounds are constants once inlined. */
#if defined(__clang__)
#define UNROLLED PRAGMA(clang loop unroll(full))
#else
#define UNROLLED UNROLL_BY(16)
#endif

INLINE vec load(const void *source) {
    vec x;
    memcpy(&x, source, sizeof x);
    return x;
}

INLINE ivec load_ints(const void *source) { return (ivec)load(source); }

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

INLINE vec magnitude(vec x) { return (vec)((ivec)x & INT32_MAX); }
INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

/* Exchanges lanes that are `distance` apart, a constant power of two. */
INLINE vec swap_lanes(vec x, int distance) {
    vec swapped;
    UNROLLED for (int lane = 0; lane < LANES; lane++) swapped[lane] = x[lane ^ distance];
    return swapped;
}

INLINE float sum_lanes(vec x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += swap_lanes(x, distance);
    return x[0];
}

INLINE float max_lane(vec x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x =
        maximum(x, swap_lanes(x, distance));
    return x[0];
}

/* NaN unless all are finite. */
INLINE float largest_magnitude(const float *x, int64_t count) {
    vec largest = splat(1e-10f); /* never 0, which could not be divided by */
    ivec is_odd = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec value = magnitude(load_up_to(x + i, count - i, 0));
        largest = maximum(largest, value);
        is_odd |= ~(value < INFINITY);
    }
    return any(is_odd) ? NAN : max_lane(largest);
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
