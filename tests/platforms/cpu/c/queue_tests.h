#include "harness.h"

enum { CELLS = 37 };

typedef struct {
    const uint32_t *before;
    uint32_t *after;
} Advance;

/* Each task reads another task's last result, so any call that starts early spoils the sum. */
PLAIN_KERNEL(advance, Advance) {
    for (int64_t i = begin; i < end; i++) a->after[i] = a->before[(i + 11) % CELLS] + 1;
}

static void test_calls_run_in_order_through_a_full_queue(void) {
    enum { CALLS = 20000 };
    uint32_t *cells[] = {garbage(4 * CELLS), garbage(4 * CELLS)};
    CHECK(paceline_queue_upload(queue, cells[0], (uint32_t[CELLS]){0}, 4 * CELLS));
    for (int i = 0; i < CALLS; i++) {
        Call call = {paceline_plain_advance,
                     CELLS,
                     1 + i % CELLS,
                     {(intptr_t)cells[i % 2], (intptr_t)cells[1 - i % 2]}};
        while (!paceline_queue_submit(queue, &call, 1)) finish_queue();
    }
    finish_queue();
    for (int i = 0; i < CELLS; i++) CHECK(cells[CALLS % 2][i] == CALLS);
    free_all();
}

static void test_waiting_begins_no_later_call_and_closing_drops_it(void) {
    Queue *alone = paceline_queue_open(1);
    int32_t value = 0;
    CHECK(paceline_queue_upload(alone, &value, &(int32_t){1}, 4));
    int64_t ticket = paceline_queue_ticket(alone);
    CHECK(paceline_queue_upload(alone, &value, &(int32_t){2}, 4));
    while (!paceline_queue_wait(alone, ticket)) continue;
    paceline_queue_close(alone); /* LeakSanitizer checks the dropped upload */
    CHECK(value == 1);
}
