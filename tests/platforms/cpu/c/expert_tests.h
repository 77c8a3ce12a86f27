#include "linear_tests.h"

/* Each expert is one square matrix. The last token's logits hold a NaN. */
static void test_experts(int tokens, int experts, int top_k, int width) {
    int count = tokens * top_k, num_runs = min(experts, count), padded = round_up(width, PANEL);
    float *logits = random_floats(tokens * experts), *x = random_floats(tokens * width);
    logits[tokens * experts - 1] = NAN;
    Choice *choices = garbage(count * sizeof(Choice));
    float *copy = memcpy(zeros(4 * tokens * experts), logits, 4 * tokens * experts);
    ChooseExperts choose = {.chosen = garbage(4 * count),
                            .shares = garbage(4 * count),
                            .logits = copy,
                            .experts = experts,
                            .top_k = top_k,
                            .groups = 1,
                            .top_groups = 1,
                            .workspace = new_workspace(4 * (experts + 1))};
    RUN_PLAIN(choose_experts, tokens, choose);
    GroupChoices group = {choices,
                          choose.chosen,
                          choose.shares,
                          count,
                          top_k,
                          0,
                          experts,
                          garbage(num_runs * sizeof(RowRun)),
                          garbage(4 * count),
                          garbage(4 * experts)};
    RUN_PLAIN(group_choices, 1, group);
    Take take = {garbage(4 * count * width), (uint32_t *)x, group.tokens, width};
    RUN_PLAIN(take, count, take);

    Weight stack = random_weight((Matrix){.inputs = width, .outputs = experts * padded});
    Linear linear = {.out = garbage(4 * count * width),
                     .x = (char *)take.out,
                     .rows = count,
                     .num_runs = num_runs,
                     .runs = group.runs,
                     .matrix = stack.matrix};
    linear.matrix.outputs = width;
    RUN(linear, num_runs * panel_count(&linear.matrix), linear);
    SumExperts sum = {
        garbage(4 * tokens * width), x, linear.out, width, top_k, choices, NULL, NULL};
    RUN(sum_experts, tokens, sum);

    for (int i = 0; i < (tokens - 1) * width; i++) {
        const float *own = logits + i / width * experts;
        double total = 0, mixed = 0;
        for (int e = 0; e < experts; e++) {
            int rank = 0;
            for (int other = 0; other < experts; other++)
                rank += own[other] > own[e] || (own[other] == own[e] && other < e);
            const float *row = stack.plain + (e * padded + i % width) * width;
            if (rank < top_k) mixed += exp(own[e]) * dot(x + i / width * width, row, width);
            total += exp(own[e]);
        }
        CHECK_CLOSE(sum.out[i], x[i] + mixed / total, 1e-5);
    }
    CHECK(isnan(sum.out[tokens * width - 1]));
    free_all();
}
