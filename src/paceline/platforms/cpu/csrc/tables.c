/* Kernels that only move 32-bit words. */
#include "tables.h"

EXPORT const int64_t paceline_span_tokens = SPAN_TOKENS;

typedef struct {
    uint32_t *table;
    const int64_t *indices;
    const uint32_t *values;
} Scatter;

PLAIN_KERNEL(scatter, Scatter) { /* a task per value */
    for (int64_t i = begin; i < end; i++) a->table[a->indices[i]] = a->values[i];
}

typedef struct {
    uint32_t *out;
    const uint32_t *x;
    const int32_t *indices;
    int64_t width;
} Take;

PLAIN_KERNEL(take, Take) { /* a task per index */
    for (int64_t i = begin; i < end; i++)
        memcpy(a->out + i * a->width, a->x + a->indices[i] * a->width, 4 * a->width);
}

typedef struct {
    uint32_t *out;
    const uint32_t *x;
    const int32_t *choices;
    int64_t width, run;
} KeepColumns;

PLAIN_KERNEL(keep_columns, KeepColumns) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        int64_t at = row * a->width, first = a->choices[row] * a->run;
        memset(a->out + at, 0, 4 * a->width);
        if (first >= 0 && first < a->width)
            memcpy(a->out + at + first, a->x + at + first, 4 * min(a->run, a->width - first));
    }
}

typedef struct {
    Tables tables;
    int64_t block_size, num_tokens, num_seqs, num_spans;
    int32_t *token_ids, *positions, *slots, *last_tokens; /* slots is [num_tables, num_tokens] */
    Span *spans;
    int64_t num_tables, num_rows; /* `tables.blocks` has so many tables, of so many rows */
} GatherInputs;

/* Returns the span after the last one that it filled. */
static Span *gather_sequence(const GatherInputs *a, ScheduleLine line, Span *span) {
    const int32_t *tokens = table_row(a->tables.tokens, line.row);
    int32_t position = a->tables.computed[line.row], size = a->block_size;
    int32_t length = position + line.count;
    for (int32_t i = 0; i < line.count; i++, position++) {
        int32_t token = line.start + i;
        a->token_ids[token] = tokens[position];
        a->positions[token] = position;
        for (int64_t table = 0; table < a->num_tables; table++) {
            const int32_t *blocks = table_row(a->tables.blocks, table * a->num_rows + line.row);
            int32_t slot = blocks[position / size] * size + position % size;
            a->slots[table * a->num_tokens + token] = slot;
        }
        if (i == 0 || position % SPAN_TOKENS == 0)
            *span++ = (Span){line.row, token, position, 0, length};
        span[-1].count++;
    }
    a->tables.computed[line.row] = position;
    return span;
}

PLAIN_KERNEL(gather_inputs, GatherInputs) { /* one task */
    if (begin == end) return;
    for (int64_t token = 0; token < a->num_tokens; token++)
        a->token_ids[token] = a->positions[token] = 0;
    for (int64_t i = 0; i < a->num_tables * a->num_tokens; i++) a->slots[i] = -1;
    Span *span = memset(a->spans, 0, a->num_spans * sizeof(Span));
    for (int64_t seq = 0; seq < a->num_seqs; seq++) {
        ScheduleLine line = a->tables.schedule[seq];
        a->last_tokens[seq] = line.count ? line.start + line.count - 1 : 0;
        if (line.count) span = gather_sequence(a, line, span);
    }
}
