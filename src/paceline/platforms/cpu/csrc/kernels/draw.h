/* Picks tokens. The noise is `gumbel_noise` of platforms/reference/sampling.py. */
#pragma once

#include "../tables.h"
#include "vector.h"

typedef struct {
    int32_t *out;
    Logits logits;
    Tables tables;
    const int32_t *offsets; /* which may be NULL */
} Draw;

INLINE uvec mix(uvec x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

static float gumbel(uint32_t bits) {
    return -log(-log1p(-fmin((bits + 0.5) * 0x1p-32, 1 - 0x1p-24)));
}

/* No less than `gumbel`, which is at most -ln(bits / 2^32). A float's bits, read as a number,
 * never overestimate its logarithm. */
INLINE vec gumbel_ceiling(uvec bits) {
    ivec float_bits = (ivec) __builtin_convertvector((ivec)(bits >> 1), vec);
    vec log2_of_half = __builtin_convertvector(float_bits, vec) * 0x1p-23f - 127.0f;
    return (31.01f - log2_of_half) * 0.693147181f;
}

/* Exact noise is computed only for the few tokens that might beat the best so far. */
INLINE int32_t pick_token(const float *x, int64_t vocab, bool is_greedy, float temperature,
                          const IntSettings *settings, uint32_t position) {
    uvec zero = {0}, ids = zero, low = zero + settings->seed_low;
    for (int lane = 0; lane < LANES; lane++) ids[lane] = lane;
    uvec first_key = mix(mix(zero + position + 0x9E3779B9) + low);
    uvec second_key = mix(mix(low ^ 0x7F4A7C15) + mix(first_key + settings->seed_high));

    float best = -INFINITY;
    int32_t token = -1;
    for (int64_t i = 0; i < vocab; i += LANES, ids += LANES) {
        vec value = load_up_to(x + i, vocab - i, -INFINITY), ceiling = value;
        uvec bits = zero;
        if (!is_greedy) {
            if (!any(value != -INFINITY)) continue; /* as most are, after truncation */
            bits = mix(mix(ids + first_key) ^ second_key);
            value /= temperature;
            ceiling = value + gumbel_ceiling(bits);
        }
        if (!any(~(ceiling <= best))) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (ceiling[lane] <= best) continue;
            float noisy = is_greedy ? value[lane] : value[lane] + gumbel(bits[lane]);
            if (isnan(noisy)) return -1;
            if (noisy > best) best = noisy, token = i + lane;
        }
    }
    return token;
}

KERNEL(draw, Draw) { /* a task per sequence */
    for (int64_t seq = begin; seq < end; seq++) {
        int32_t row = a->tables.schedule[seq].row, position = a->tables.computed[row];
        if (a->offsets) position += a->offsets[seq];
        const IntSettings *settings = &a->tables.ints[row];
        const float *x = logits_row(a->logits, seq);
        float temperature = a->tables.floats[row].temperature;
        int32_t token = temperature > 0
                            ? pick_token(x, a->logits.vocab, false, temperature, settings, position)
                            : pick_token(x, a->logits.vocab, true, 0, settings, position);
        a->out[seq] = token;
        if (position >= settings->known_len)
            table_row(a->tables.tokens, row)[position] = max(token, 0);
    }
}
