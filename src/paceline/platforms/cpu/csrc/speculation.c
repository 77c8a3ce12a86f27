/* Makes and checks drafts. `SpeculationOps` says what each kernel does. */
#include "tables.h"

typedef struct {
    int32_t *out;
    Tables tables;
    int64_t num_tokens, num_seqs;
} FollowingTokens;

PLAIN_KERNEL(following_tokens, FollowingTokens) { /* one task */
    if (begin == end) return;
    memset(a->out, 0, 4 * a->num_tokens);
    for (int64_t seq = 0; seq < a->num_seqs; seq++) {
        ScheduleLine line = a->tables.schedule[seq];
        int32_t first = a->tables.computed[line.row] - line.count + 1;
        memcpy(a->out + line.start, table_row(a->tables.tokens, line.row) + first, 4 * line.count);
    }
}

typedef struct {
    Table buffer, x; /* of any 32-bit words */
    int64_t start;
} CopyColumns;

PLAIN_KERNEL(copy_columns, CopyColumns) { /* a task per row */
    for (int64_t row = begin; row < end; row++)
        memcpy(table_row(a->buffer, row) + a->start, table_row(a->x, row), 4 * a->x.width);
}

typedef struct {
    Logits out, logits;
    const int32_t *sources;
} SpreadLogits;

PLAIN_KERNEL(spread_logits, SpreadLogits) { /* a task per row */
    for (int64_t row = begin; row < end; row++) {
        float *out = logits_row(a->out, row);
        const float *x = logits_row(a->logits, row);
        for (int64_t id = 0; id < a->out.vocab; id++)
            out[id] = a->sources[id] < 0 ? -INFINITY : x[a->sources[id]];
    }
}

typedef struct {
    Tables tables;
    const int32_t *source, *offsets; /* which may be NULL */
} Seek;

PLAIN_KERNEL(seek, Seek) { /* a task per sequence */
    for (int64_t seq = begin; seq < end; seq++) {
        int32_t row = a->tables.schedule[seq].row;
        a->tables.computed[row] = a->source[row] + (a->offsets ? a->offsets[seq] : 0);
    }
}

typedef struct {
    int32_t *out;
    const int32_t *drawn, *drafted;
    Tables tables;
} AcceptDrafts;

PLAIN_KERNEL(accept_drafts, AcceptDrafts) { /* a task per sequence */
    for (int64_t seq = begin; seq < end; seq++) {
        ScheduleLine line = a->tables.schedule[seq];
        int32_t last = line.start, limit = line.start + line.count - 1;
        while (last < limit && a->drawn[last] == a->drafted[last] && a->drawn[last + 1] >= 0)
            last++;
        a->tables.computed[line.row] -= limit - last;
        a->out[seq] = last;
    }
}

typedef struct {
    Table out;
    Tables tables;
    int64_t shortest, longest;
} LookUp;

/* Where the best earlier occurrence of the tokens up to `position` ends, or -1. */
static int64_t match_end(const LookUp *a, const int32_t *history, int64_t position) {
    int64_t best = -1, best_size = a->shortest - 1;
    for (int64_t end = position - 1; end >= 0 && best_size < a->longest; end--) {
        int64_t size = 0, limit = min(a->longest, end + 1);
        while (size < limit && history[end - size] == history[position - size]) size++;
        if (size > best_size) best = end, best_size = size;
    }
    return best;
}

PLAIN_KERNEL(look_up, LookUp) { /* a task per sequence */
    int64_t length = a->out.width - 1;
    for (int64_t seq = begin; seq < end; seq++) {
        int32_t row = a->tables.schedule[seq].row, position = a->tables.computed[row];
        int32_t *history = table_row(a->tables.tokens, row), *out = table_row(a->out, seq);
        int64_t found = match_end(a, history, position);
        out[0] = found >= 0;
        for (int64_t i = 0; i < length; i++)
            out[1 + i] = found < 0 ? 0 : history[found + 1 + i % (position - found)];
        int64_t room = min(length, a->tables.tokens.width - position - 1);
        if (position >= a->tables.ints[row].known_len)
            memcpy(history + position + 1, out + 1, 4 * room);
    }
}

typedef struct {
    Table out;
    const ScheduleLine *schedule;
    const int32_t *computed;
    const IntSettings *ints;
    Table tokens, excerpts;
    int64_t depth;
} MatchSuffix;

typedef struct {
    int64_t score, end;
} Match;

/* The best match, before `text[last]`, for the `depth` tokens that end at `tail`. */
static Match best_match(const int32_t *text, int64_t last, const int32_t *tail, int64_t depth) {
    Match best = {0, 0};
    for (int64_t end = last - 1; end >= 0 && best.score < 2 * depth; end--) {
        if (text[end] != *tail) continue;
        int64_t limit = min(depth, end + 1), run = 1;
        while (run < limit && text[end - run] == tail[-run]) run++;
        int32_t score = 2 * run;
        for (int64_t at = 1 - limit; at < -run; at++) score += text[end + at] == tail[at];
        if (score > best.score) best = (Match){score, end};
    }
    return best;
}

PLAIN_KERNEL(match_suffix, MatchSuffix) { /* a task per sequence; see ops/suffix.py */
    int64_t length = a->out.width - 1;
    for (int64_t seq = begin; seq < end; seq++) {
        int32_t row = a->schedule[seq].row, position = a->computed[row];
        int32_t *history = table_row(a->tokens, row), *out = table_row(a->out, seq);
        const int32_t *excerpt = table_row(a->excerpts, row) + 1;
        int64_t size = excerpt[-1], depth = min(a->depth, position + 1);
        Match own = best_match(history, position, history + position, depth);
        Match other = best_match(excerpt, size - 1, history + position, depth);
        out[0] = max(own.score, other.score);
        for (int64_t i = 0; i < length; i++) {
            int64_t at = other.end + 1 + i;
            if (own.score > other.score)
                out[1 + i] = history[own.end + 1 + i % (position - own.end)];
            else
                out[1 + i] = other.score && at < size ? excerpt[at] : 0;
        }
        int64_t room = min(length, a->tokens.width - position - 1);
        if (position >= a->ints[row].known_len) memcpy(history + position + 1, out + 1, 4 * room);
    }
}
