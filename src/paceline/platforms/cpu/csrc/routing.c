/* Sends tokens to experts. Each choice of an expert gets a row, and an expert's rows are
 * consecutive, so that one `linear` over their runs reads each expert once. */
#include <float.h>

#include "tables.h"

/* See `Routing` and `RouterWeights` in platforms/mixture.py. */
typedef struct {
    int32_t *chosen; /* [tokens, top_k], best first, as are the shares */
    float *shares;
    float *gates;  /* [tokens], or NULL */
    float *logits; /* [tokens, experts], with one more column for `gates`; overwritten */
    const float *selection_bias, *factors; /* [experts]; either may be NULL */
    int64_t experts, top_k, renormalize, sigmoid, groups, top_groups;
    double epsilon, softcap; /* 0 for no cap */
    Workspace workspace;     /* float32 [experts + groups] */
} ChooseExperts;

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* Turns logits into scores, short of the divisor that it returns. */
static float score_experts(const ChooseExperts *a, float *x) {
    float cap = a->softcap, best = -INFINITY, total = 0;
    for (int64_t e = 0; cap && e < a->experts; e++) x[e] = cap * tanhf(x[e] / cap);
    if (a->sigmoid) {
        for (int64_t e = 0; e < a->experts; e++) x[e] = sigmoid(x[e]);
        return 1;
    }
    for (int64_t e = 0; e < a->experts; e++) best = x[e] > best ? x[e] : best;
    for (int64_t e = 0; e < a->experts; e++) total += x[e] = expf(x[e] - best);
    return total;
}

/* The index of the first largest key, which then becomes minus infinity. */
static int32_t take_best(float *keys, int64_t count) {
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++) best = keys[i] > keys[best] ? i : best;
    keys[best] = -INFINITY;
    return best;
}

static void drop_other_groups(const ChooseExperts *a, float *keys, float *sums) {
    int64_t size = a->experts / a->groups;
    for (int64_t group = 0; group < a->groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (int64_t e = group * size; e < (group + 1) * size; e++) {
            second = fmaxf(second, fminf(first, keys[e]));
            first = fmaxf(first, keys[e]);
        }
        sums[group] = fmaxf(a->sigmoid ? first + second : first, -FLT_MAX);
    }
    for (int64_t rank = 0; rank < a->top_groups; rank++) take_best(sums, a->groups);
    for (int64_t e = 0; e < a->experts; e++)
        if (sums[e / size] != -INFINITY) keys[e] = -INFINITY;
}

/* Keys start above minus infinity, so even with NaN the choices are distinct experts. */
static void choose_for_token(const ChooseExperts *a, int64_t token, float *keys) {
    float *x = a->logits + token * (a->experts + (a->gates != NULL));
    float *shares = a->shares + token * a->top_k, total = score_experts(a, x), chosen_total = 0;
    int32_t *chosen = a->chosen + token * a->top_k;
    if (a->gates) a->gates[token] = sigmoid(x[a->experts]);
    for (int64_t e = 0; e < a->experts; e++) {
        float key = a->selection_bias ? x[e] + a->selection_bias[e] : x[e];
        keys[e] = key > -FLT_MAX ? key : -FLT_MAX;
    }
    if (a->top_groups < a->groups) drop_other_groups(a, keys, keys + a->experts);
    for (int64_t rank = 0; rank < a->top_k; rank++) {
        chosen[rank] = take_best(keys, a->experts);
        chosen_total += x[chosen[rank]];
    }
    if (a->renormalize) total = chosen_total + total * (float)a->epsilon;
    for (int64_t rank = 0; rank < a->top_k; rank++)
        shares[rank] = x[chosen[rank]] / total * (a->factors ? a->factors[chosen[rank]] : 1);
}

PLAIN_KERNEL(choose_experts, ChooseExperts) { /* a task per token */
    for (int64_t token = begin; token < end; token++)
        choose_for_token(a, token, workspace_of(a->workspace, thread));
}

typedef struct {
    /* Experts are numbered from the first that this rank holds. Any other is -1, and has no row. */
    Choice *choices;
    const int32_t *chosen;
    const float *shares;
    int64_t num_choices, top_k, first_held, experts;
    RowRun *runs;       /* one for each expert in use, then empty ones: min(experts, num_choices) */
    int32_t *tokens;    /* of each row; 0 for the spare ones */
    int32_t *next_rows; /* scratch, for each expert */
} GroupChoices;

PLAIN_KERNEL(group_choices, GroupChoices) { /* one task */
    if (begin == end) return;
    memset(a->next_rows, 0, a->experts * sizeof(int32_t));
    memset(a->tokens, 0, a->num_choices * sizeof(int32_t));
    for (int64_t i = 0; i < a->num_choices; i++) {
        int64_t expert = a->chosen[i] - a->first_held;
        bool is_held = expert >= 0 && expert < a->experts;
        a->choices[i] = (Choice){.expert = is_held ? expert : -1, .share = a->shares[i]};
        if (is_held) a->next_rows[expert]++;
    }
    RowRun *run = memset(a->runs, 0, min(a->experts, a->num_choices) * sizeof(RowRun));
    for (int32_t expert = 0, row = 0; expert < a->experts; expert++) {
        int32_t count = a->next_rows[expert];
        if (count) *run++ = (RowRun){expert, row, count};
        a->next_rows[expert] = row;
        row += count;
    }
    for (int64_t i = 0; i < a->num_choices; i++) {
        if (a->choices[i].expert < 0) continue;
        a->choices[i].row = a->next_rows[a->choices[i].expert]++;
        a->tokens[a->choices[i].row] = i / a->top_k;
    }
}
