/* `RowTables` and its columns, as platforms/tensors.py defines them. */
#pragma once

#include "call.h"

typedef struct {
    int32_t row, start, count;
} ScheduleLine;

typedef struct {
    int32_t prompt_len, known_len, top_k;
    uint32_t seed_low, seed_high;
} IntSettings;

typedef struct {
    float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
} FloatSettings;

/* int32 [rows, width] */
typedef struct {
    int32_t *data;
    int64_t width;
} Table;

INLINE int32_t *table_row(Table table, int64_t row) { return table.data + row * table.width; }

typedef struct {
    const ScheduleLine *schedule;
    Table tokens, blocks;
    int32_t *computed;
    const IntSettings *ints;
    const FloatSettings *floats;
} Tables;

/* float32 [sequences, vocab] */
typedef struct {
    float *data;
    int64_t vocab;
} Logits;

INLINE float *logits_row(Logits logits, int64_t seq) { return logits.data + seq * logits.vocab; }

/* Consecutive tokens of one sequence, which attend together. A span never crosses a position
 * that is a multiple of SPAN_TOKENS. Unused spans have a count of 0. */
enum { SPAN_TOKENS = 16 };

typedef struct {
    int32_t row, token, position, count;
    int32_t length; /* of the sequence, once this step is done */
} Span;

/* One of a token's experts, and the row that its input and result have. */
typedef struct {
    int32_t expert, row;
    float share;
} Choice;

/* Consecutive rows that go through one matrix. */
typedef struct {
    int32_t expert, first, count;
} RowRun;
