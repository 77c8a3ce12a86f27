/* A step's state plan, as ops/recurrent.py defines it. */
#pragma once

#include "call.h"

typedef struct {
    int32_t start, count, position, committed, commit, source, target;
} StateLine;

typedef struct {
    const StateLine *lines;
    int64_t count;
} StatePlan;

/* The line that a token of the step belongs to, or NULL for padding. */
INLINE const StateLine *line_of(StatePlan plan, int64_t token) {
    for (const StateLine *line = plan.lines; line < plan.lines + plan.count; line++)
        if (line->start <= token && token < line->start + line->count) return line;
    return NULL;
}

/* Where in the step a position's token is, if the step has it. */
INLINE int64_t token_at(const StateLine *line, int64_t position) {
    return line->start + position - line->position;
}

/* float32 [blocks, slots, columns] */
typedef struct {
    float *data;
    int64_t slots, columns;
} Recent;

INLINE float *recent_row(Recent recent, int64_t block, int64_t position) {
    return recent.data + (block * recent.slots + position % recent.slots) * recent.columns;
}

/* The first position whose inputs TARGET lacks, of those that the next step may read. */
INLINE int64_t first_to_keep(const StateLine *line, int64_t conv_width) {
    return max(line->commit - (conv_width - 1), line->source == line->target ? line->position : 0);
}
