/* Sends tokens to experts. Each choice of an expert gets a row, and an expert's rows are
 * consecutive, so that one `linear` over their runs reads each expert once. */
#include "tables.h"

typedef struct {
    Choice *choices; /* [tokens, top_k], best first */
    float *logits;   /* [tokens, experts]; overwritten */
    int64_t experts, top_k, renormalize;
} ChooseExperts;

/* Even with NaN, the choices are distinct experts. */
static void choose_for_token(const ChooseExperts *a, float *x, Choice *choices) {
    enum { TAKEN = -1 };
    float best = -INFINITY, total = 0, chosen_total = 0;
    for (int64_t e = 0; e < a->experts; e++) best = x[e] > best ? x[e] : best;
    for (int64_t e = 0; e < a->experts; e++) total += x[e] = expf(x[e] - best);
    for (int64_t rank = 0; rank < a->top_k; rank++) {
        int32_t expert = 0;
        for (int32_t e = 1; e < a->experts; e++)
            if (x[expert] == TAKEN || x[e] > x[expert]) expert = e;
        choices[rank] = (Choice){.expert = expert, .share = x[expert]};
        chosen_total += x[expert];
        x[expert] = TAKEN;
    }
    if (a->renormalize && !isnan(total)) total = chosen_total;
    for (int64_t rank = 0; rank < a->top_k; rank++) choices[rank].share /= total;
}

PLAIN_KERNEL(choose_experts, ChooseExperts) { /* a task per token */
    for (int64_t token = begin; token < end; token++)
        choose_for_token(a, a->logits + token * a->experts, a->choices + token * a->top_k);
}

typedef struct {
    Choice *choices;
    int64_t num_choices, top_k, experts;
    RowRun *runs;       /* one for each expert in use, then empty ones: min(experts, num_choices) */
    int32_t *tokens;    /* of each row */
    int32_t *next_rows; /* scratch, for each expert */
} GroupChoices;

PLAIN_KERNEL(group_choices, GroupChoices) { /* one task */
    if (begin == end) return;
    memset(a->next_rows, 0, a->experts * sizeof(int32_t));
    for (int64_t i = 0; i < a->num_choices; i++) a->next_rows[a->choices[i].expert]++;
    RowRun *run = memset(a->runs, 0, min(a->experts, a->num_choices) * sizeof(RowRun));
    for (int32_t expert = 0, row = 0; expert < a->experts; expert++) {
        int32_t count = a->next_rows[expert];
        if (count) *run++ = (RowRun){expert, row, count};
        a->next_rows[expert] = row;
        row += count;
    }
    for (int64_t i = 0; i < a->num_choices; i++) {
        a->choices[i].row = a->next_rows[a->choices[i].expert]++;
        a->tokens[a->choices[i].row] = i / a->top_k;
    }
}
