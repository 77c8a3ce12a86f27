#include "harness.h"

static void test_every_float16_widens(void) {
    for (int first = 0; first < 0x10000; first += LANES) {
        uint16_t halves[LANES];
        for (int lane = 0; lane < LANES; lane++) halves[lane] = first + lane;
        vec wide = load_f16(halves);
        for (int lane = 0; lane < LANES; lane++) {
            int exponent = halves[lane] >> 10 & 31, fraction = halves[lane] & 1023;
            float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
            if (exponent == 31) size = fraction ? NAN : INFINITY;
            CHECK(isnan(size) ? isnan(wide[lane]) : wide[lane] == (first >> 15 ? -size : size));
        }
    }
}

static void test_exponential(void) {
    for (float x = 0; x > -60; x -= 0.0137f)
        CHECK_CLOSE(exponential(splat(x))[1] / exp(x), 1.0, 2e-7);
    CHECK(exponential(splat(0))[0] == 1);
    CHECK(exponential(splat(-INFINITY))[0] == 0);
    CHECK(isnan(exponential(splat(NAN))[0]));
}

static void test_functions(void) {
    for (float x = -70; x < 70; x += 0.0137f) {
        for (Function function = IDENTITY; function <= RELU2; function++)
            CHECK_CLOSE(activate(function, splat(x))[1], plain_function(function, x), 3e-7);
        CHECK_CLOSE(soft_cap(splat(x), 30)[1], 30 * tanh(x / 30.0), 1e-6);
    }
    CHECK(isnan(soft_cap(splat(NAN), 30)[0]));
}

static void test_rounding_keeps_zero_and_nan(void) {
    Block blocks[2];
    float x[BLOCK_INPUTS] = {0};
    round_row(blocks, x, x, BLOCK_INPUTS, 2, BYTE_OFFSET);
    CHECK(isfinite(blocks[1].scale) && !blocks[0].words[0] && !blocks[1].words[0]);
    x[5] = NAN;
    round_row(blocks, x, x, BLOCK_INPUTS, 2, BYTE_OFFSET);
    CHECK(isnan(blocks[0].scale));
}

static void test_shorts_hold_any_finite_range_and_their_products_fit(void) {
    int16_t stored[3];
    for (float size = 1e-9f; size < 1e38f; size *= 1.37f) {
        float x[] = {size / 3, -size, rand() % 2 * size}, scale = scale_for_products(x, COUNT(x));
        store_shorts(stored, x, COUNT(x), scale);
        int64_t squares = 0;
        for (int i = 0; i < COUNT(x); i++) {
            CHECK(fabsf(stored[i] * scale - x[i]) < size / 60000);
            squares += stored[i] * stored[i];
        }
        CHECK(squares <= INT32_MAX);
    }
    CHECK(isnormal(scale_for_products((float[]){0}, 1)));
    CHECK(isnan(scale_for_products((float[]){NAN, 1}, 2)));
    CHECK(isnan(scale_for_products((float[]){1, -INFINITY}, 2)));
}

static void test_rounding_to_bfloat16(void) {
    const uint32_t cases[][2] = {
        {0x3F808000, 0x3F80}, {0x3F818000, 0x3F82}, {0xBF808001, 0xBF81},
        {0x7F7FFFFF, 0x7F80}, {0xFF800000, 0xFF80}, {0x7FFFFFFF, 0x7FC0},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        float x;
        uint16_t rounded;
        memcpy(&x, cases[i], sizeof x);
        round_to_bfloat16(&rounded, &x, 1);
        CHECK(rounded == cases[i][1]);
    }
}
