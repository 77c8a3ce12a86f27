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

/* Between ranks, choices travel as two plain arrays. */
typedef struct {
    const Choice *choices;
    int64_t count;
    int32_t *experts;
    float *shares;
} ExportChoices;

PLAIN_KERNEL(export_choices, ExportChoices) { /* one task */
    for (int64_t i = 0; begin < end && i < a->count; i++) {
        a->experts[i] = a->choices[i].expert;
        a->shares[i] = a->choices[i].share;
    }
}

typedef struct {
    Choice *choices;
    int64_t count;
    const int32_t *experts;
    const float *shares;
    int64_t first_held, num_held;
} ImportChoices;

/* Experts are numbered from the first that this rank holds. Any other becomes -1. */
PLAIN_KERNEL(import_choices, ImportChoices) { /* one task */
    for (int64_t i = 0; begin < end && i < a->count; i++) {
        int64_t expert = a->experts[i] - a->first_held;
        bool is_held = expert >= 0 && expert < a->num_held;
        a->choices[i] = (Choice){.expert = is_held ? expert : -1, .share = a->shares[i]};
    }
}

typedef struct {
    Choice *choices; /* those of expert -1 get no row */
    int64_t num_choices, top_k, experts;
    RowRun *runs;       /* one for each expert in use, then empty ones: min(experts, num_choices) */
    int32_t *tokens;    /* of each row; 0 for the spare ones */
    int32_t *next_rows; /* scratch, for each expert */
} GroupChoices;

PLAIN_KERNEL(group_choices, GroupChoices) { /* one task */
    if (begin == end) return;
    memset(a->next_rows, 0, a->experts * sizeof(int32_t));
    memset(a->tokens, 0, a->num_choices * sizeof(int32_t));
    for (int64_t i = 0; i < a->num_choices; i++)
        if (a->choices[i].expert >= 0) a->next_rows[a->choices[i].expert]++;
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
