/* Masks, biases and penalties. */
#include <float.h>

#include "tables.h"

typedef struct {
    Logits logits;
    const int32_t *seqs;
    const uint32_t *bitmasks;
} MaskLogits;

PLAIN_KERNEL(mask_logits, MaskLogits) { /* a task per listed sequence */
    int64_t words = ceil_div(a->logits.vocab, 32);
    for (int64_t i = begin; i < end; i++) {
        float *x = logits_row(a->logits, a->seqs[i]);
        for (int64_t word = 0; word < words; word++) {
            uint32_t allowed = a->bitmasks[i * words + word];
            int64_t bits = allowed == UINT32_MAX ? 0 : min(32, a->logits.vocab - 32 * word);
            for (int64_t bit = 0; bit < bits; bit++)
                if (!(allowed >> bit & 1)) x[32 * word + bit] = -INFINITY;
        }
    }
}

typedef struct {
    float *logits;
    const int64_t *indices;
    const float *values;
} BiasLogits;

PLAIN_KERNEL(bias_logits, BiasLogits) { /* a task per value */
    for (int64_t i = begin; i < end; i++) a->logits[a->indices[i]] += a->values[i];
}

typedef struct {
    Logits logits;
    const int32_t *seqs;
    Tables tables;
    Workspace tallies;      /* int32 [vocab] */
    const int32_t *offsets; /* which may be NULL */
} Penalize;

static float penalized(float x, int32_t outputs, const FloatSettings *settings) {
    if (!isfinite(x)) return x;
    x = x > 0 ? x / settings->repetition_penalty : x * settings->repetition_penalty;
    x = fminf(fmaxf(x, -FLT_MAX), FLT_MAX);
    if (outputs) x = x - settings->frequency_penalty * outputs - settings->presence_penalty;
    return x;
}

PLAIN_KERNEL(penalize, Penalize) { /* a task per listed sequence */
    enum { DONE = -1 };
    int32_t *outputs = workspace_of(a->tallies, thread); /* only the history's entries are set */
    for (int64_t i = begin; i < end; i++) {
        float *x = logits_row(a->logits, a->seqs[i]);
        int32_t row = a->tables.schedule[a->seqs[i]].row, length = a->tables.computed[row];
        if (a->offsets) length += a->offsets[a->seqs[i]];
        const int32_t *history = table_row(a->tables.tokens, row);
        for (int32_t at = 0; at < length; at++) outputs[history[at]] = 0;
        for (int32_t at = a->tables.ints[row].prompt_len; at < length; at++) outputs[history[at]]++;
        for (int32_t at = 0; at < length; at++) {
            int32_t token = history[at];
            if (outputs[token] == DONE) continue;
            x[token] = penalized(x[token], outputs[token], &a->tables.floats[row]);
            outputs[token] = DONE;
        }
    }
}
