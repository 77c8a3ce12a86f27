/* Gives each head's inputs a run of rows, so that one `linear` takes the heads as its experts. */
#include "tables.h"

typedef struct {
    float *by_head;  /* [heads, tokens, size] */
    float *by_token; /* [tokens, width], where a head's columns start `stride` after the last's */
    int64_t tokens, size, width, stride;
    RowRun *runs; /* one for each head, which `split_heads` fills in */
} MoveHeads;

PLAIN_KERNEL(split_heads, MoveHeads) { /* a task per head and token */
    for (int64_t task = begin; task < end; task++) {
        int64_t head = task / a->tokens, token = task % a->tokens;
        if (token == 0) a->runs[head] = (RowRun){head, task, a->tokens};
        memcpy(a->by_head + task * a->size, a->by_token + token * a->width + head * a->stride,
               a->size * sizeof(float));
    }
}

PLAIN_KERNEL(join_heads, MoveHeads) { /* a task per head and token */
    for (int64_t task = begin; task < end; task++) {
        int64_t head = task / a->tokens, token = task % a->tokens;
        memcpy(a->by_token + token * a->width + head * a->stride, a->by_head + task * a->size,
               a->size * sizeof(float));
    }
}
