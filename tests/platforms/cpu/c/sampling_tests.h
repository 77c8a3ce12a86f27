#include "harness.h"

typedef struct {
    ScheduleLine line;
    int32_t tokens[5], computed;
    IntSettings ints;
    FloatSettings floats;
} Row;

static Tables tables_of(Row *row) {
    return (Tables){&row->line,     {row->tokens, 5}, {NULL, 0},
                    &row->computed, &row->ints,       &row->floats};
}

static float *copy_of(const float *x, int count) { return memcpy(zeros(4 * count), x, 4 * count); }

static void test_truncate(int vocab, int top_k, float top_p, float min_p) {
    float *x = random_floats(vocab), temperature = 0.7f, best = row_max(x, vocab);
    Row row = {.ints = {.top_k = top_k}, .floats = {temperature, top_p, min_p, 0, 0, 1}};
    Truncate args = {{copy_of(x, vocab), vocab}, tables_of(&row), new_workspace(8 * vocab)};
    RUN(truncate, 1, args);

    double *weights = zeros(8 * vocab), total = 0;
    for (int i = 0; i < vocab; i++) {
        int above = 0;
        for (int j = 0; j < vocab; j++) above += x[j] > x[i];
        double weight = exp((x[i] - best) / (double)temperature);
        total += weights[i] = weight >= min_p && (top_k == 0 || above < top_k) ? weight : 0;
    }
    for (int i = 0; i < vocab; i++) {
        double above = 0;
        for (int j = 0; j < vocab; j++) above += x[j] > x[i] ? weights[j] : 0;
        CHECK(args.logits.data[i] == (weights[i] > 0 && above < top_p * total ? x[i] : -INFINITY));
    }
    free_all();
}

static void test_draw(int vocab, float temperature) {
    float *x = random_floats(vocab), best = -INFINITY;
    Row row = {.computed = 4,
               .ints = {.seed_low = rand(), .seed_high = rand()},
               .floats = {.temperature = temperature}};
    int32_t drawn, expected = -1;
    Draw args = {&drawn, {x, vocab}, tables_of(&row), NULL};
    RUN(draw, 1, args);

    uvec zero = {0}, low = zero + row.ints.seed_low;
    uvec first_key = mix(mix(zero + 4 + 0x9E3779B9) + low);
    uvec second_key = mix(mix(low ^ 0x7F4A7C15) + mix(first_key + row.ints.seed_high));
    for (int32_t id = 0; id < vocab; id++) {
        float noise = gumbel(mix(mix(first_key + (uint32_t)id) ^ second_key)[0]);
        float noisy = temperature ? x[id] / temperature + noise : x[id];
        if (noisy > best) best = noisy, expected = id;
    }
    CHECK(drawn == expected && row.tokens[4] == expected);

    x[vocab - 1] = NAN;
    RUN(draw, 1, args);
    CHECK(drawn == -1 && row.tokens[4] == 0);
    free_all();
}

static void test_score(int vocab, int top_n) {
    float *x = random_floats(vocab), temperature = 1.5f;
    int32_t chosen = vocab - 1, extra = 0;
    Score args = {garbage(8),
                  garbage(8),
                  garbage(4 * top_n),
                  garbage(4 * top_n),
                  {x, vocab},
                  &chosen,
                  &extra,
                  &temperature,
                  1,
                  top_n,
                  true,
                  new_workspace(8 * vocab)};
    RUN(score, 1, args);
    double total = 0;
    for (int i = 0; i < vocab; i++) total += exp(x[i] / temperature);
    for (int i = 0; i < vocab; i++) {
        int greater = 0, place = 0;
        for (int j = 0; j < vocab; j++) {
            greater += x[j] > x[i];
            place += x[j] > x[i] || (x[j] == x[i] && j < i);
        }
        double logprob = x[i] / temperature - log(total);
        if (i == chosen) CHECK(args.ranks[0] == 1 + greater);
        if (i == extra) CHECK_CLOSE(args.values[1], logprob, 1e-6);
        if (place < top_n) CHECK(args.top_ids[place] == i);
        if (place < top_n) CHECK_CLOSE(args.top_values[place], logprob, 1e-6);
    }

    const float odd[] = {NAN, -NAN, INFINITY, -INFINITY, -0.0f};
    for (int i = 0; i < vocab; i++) x[i] = odd[rand() % COUNT(odd)];
    RUN(score, 1, args);
    for (int i = 0; i < top_n; i++) CHECK(args.top_ids[i] >= 0 && args.top_ids[i] < vocab);
    free_all();
}

static void test_mask_and_penalties(int vocab) {
    float *x = random_floats(vocab);
    int32_t seq = 0, last = vocab - 1;
    Row row = {.tokens = {last, last, last},
               .computed = 3,
               .ints = {.prompt_len = 1},
               .floats = {1, 1, 0, 0.5f, 0.25f, 2}};
    Penalize penalize = {
        {copy_of(x, vocab), vocab}, &seq, tables_of(&row), new_workspace(4 * vocab), NULL};
    RUN_PLAIN(penalize, 1, penalize);
    x[last] = (x[last] > 0 ? x[last] / 2 : x[last] * 2) - 2 * 0.25f - 0.5f;

    int64_t bytes = 4 * ceil_div(vocab, 32);
    MaskLogits mask = {penalize.logits, &seq, memset(zeros(bytes), 0x55, bytes)};
    RUN_PLAIN(mask_logits, 1, mask);
    for (int i = 0; i < vocab; i++) CHECK(mask.logits.data[i] == (i % 2 ? -INFINITY : x[i]));
    free_all();
}
