/* An ordered queue of calls, and the threads that run them.
 *
 * One host thread at a time may submit, and one may wait. */
#pragma once

#include "call.h"

typedef struct Queue Queue;

/* Starts `threads - 1` threads: the one that waits is the last. Returns NULL on failure. */
EXPORT Queue *paceline_queue_open(int threads);

/* Drops the calls that have not begun, joins the threads and frees the queue. */
EXPORT void paceline_queue_close(Queue *queue);

/* Appends all the calls or, for lack of room, none. Never blocks. */
EXPORT bool paceline_queue_submit(Queue *queue, const void *calls, int64_t count);

/* Appends a copy of `size` bytes to `target`; `source` is read at once. False as for submit. */
EXPORT bool paceline_queue_upload(Queue *queue, void *target, const void *source, int64_t size);

/* The number of calls submitted so far. */
EXPORT int64_t paceline_queue_ticket(Queue *queue);

/* Works until the first `ticket` calls are done, and begins no later one. Gives up and returns
 * false after some tens of milliseconds, so that the caller can handle signals. */
EXPORT bool paceline_queue_wait(Queue *queue, int64_t ticket);
