/* Threads claim tasks of the current call; whoever finishes its last task opens the next call.
 * Nothing counts threads, so one that is absent, asleep or running Python holds nobody up.
 *
 * A claim is for a number of tasks. They come from the thread's own share of the call while that
 * lasts, so that it reads memory in one long stream, which the processor prefetches best. */
#define _GNU_SOURCE
#include "queue.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { CAPACITY = 8192, SPIN_NS = 100 * 1000, WAIT_NS = 50 * 1000 * 1000 };

/* A cursor is a call's number in the high half and its claimed tasks in the low half.
 * Call numbers wrap around, so they are only compared by their difference. */
typedef uint64_t Cursor;

typedef struct {
    Call call;
    /* Copies of the call's fields, for threads that read them with a cursor that may be stale. */
    _Atomic int64_t tasks, max_claim;
    void *payload; /* freed when the call is done */
} Slot;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t taken; /* from its share; may run past the end */
    Queue *queue;
    int number;
    pthread_t handle;
} Worker;

struct Queue {
    _Alignas(CACHE_LINE) _Atomic Cursor cursor;
    _Atomic int64_t tasks_done; /* of the current call */

    _Alignas(CACHE_LINE) _Atomic int64_t submitted;
    _Atomic int sleepers;
    _Atomic bool closing;
    int threads, workers_started;
    pid_t process;
    Worker *workers;
    Slot *slots;

    _Alignas(CACHE_LINE) pthread_mutex_t mutex;
    pthread_cond_t changed;
};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* How many of the first `ticket` calls are not done. */
static int32_t calls_before(int64_t ticket, Cursor cursor) {
    return (int32_t)((uint32_t)ticket - (uint32_t)(cursor >> 32));
}

static void wake_sleepers(Queue *queue) {
    if (queue->sleepers == 0) return;
    /* A sleeper holds the mutex from its last look at the queue until it is waiting. */
    pthread_mutex_lock(&queue->mutex);
    pthread_mutex_unlock(&queue->mutex);
    pthread_cond_broadcast(&queue->changed);
}

static bool has_changed(Queue *queue, Cursor cursor, int64_t submitted) {
    return queue->cursor != cursor || queue->submitted != submitted || queue->closing;
}

static void await_change(Queue *queue, Cursor cursor, int64_t submitted) {
    for (int64_t deadline = now_ns() + SPIN_NS; now_ns() < deadline; relax())
        if (has_changed(queue, cursor, submitted)) return;
    pthread_mutex_lock(&queue->mutex);
    queue->sleepers++;
    while (!has_changed(queue, cursor, submitted))
        pthread_cond_wait(&queue->changed, &queue->mutex);
    queue->sleepers--;
    pthread_mutex_unlock(&queue->mutex);
}

static void run_claim(Queue *queue, const Call *call, int64_t count, int thread) {
    for (int owner = thread; count; owner = (owner + 1) % queue->threads) {
        int64_t begin = owner * call->tasks / queue->threads;
        int64_t share_end = (owner + 1) * call->tasks / queue->threads;
        begin += atomic_fetch_add(&queue->workers[owner].taken, count);
        int64_t end = min(begin + count, share_end);
        if (begin >= end) continue;
        call->kernel(call->args, begin, end, thread);
        count -= end - begin;
    }
}

/* Runs some tasks at `cursor`, or waits for the queue to change if there are none. */
static void work(Queue *queue, Cursor cursor, int thread) {
    int64_t submitted = queue->submitted;
    Slot *slot = &queue->slots[(cursor >> 32) % CAPACITY];
    int64_t begin = (uint32_t)cursor;
    int64_t tasks = calls_before(submitted, cursor) > 0 ? slot->tasks : 0;
    if (begin >= tasks) {
        await_change(queue, cursor, submitted);
        return;
    }
    /* Long ranges first, for streaming, then short ones, so that the threads end together. */
    int64_t count = min(ceil_div(tasks - begin, 2 * queue->threads - 1), slot->max_claim);
    if (!atomic_compare_exchange_strong(&queue->cursor, &cursor, cursor + count)) return;

    run_claim(queue, &slot->call, count, thread);

    if (atomic_fetch_add(&queue->tasks_done, count) + count == tasks) {
        free(slot->payload);
        slot->payload = NULL;
        atomic_store_explicit(&queue->tasks_done, 0, memory_order_relaxed);
        for (int owner = 0; owner < queue->threads; owner++)
            atomic_store_explicit(&queue->workers[owner].taken, 0, memory_order_relaxed);
        queue->cursor = ((cursor >> 32) + 1) << 32;
        wake_sleepers(queue);
    }
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    Queue *queue = worker->queue;
    while (!queue->closing) work(queue, queue->cursor, worker->number);
    return NULL;
}

static bool start_workers(Queue *queue) {
    for (int number = 0; number < queue->threads; number++)
        queue->workers[number] = (Worker){.queue = queue, .number = number};
    sigset_t all, before; /* signals are for the host's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int number = 1; number < queue->threads; number++) {
        Worker *worker = &queue->workers[number];
        if (pthread_create(&worker->handle, NULL, run_worker, worker)) break;
        queue->workers_started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return queue->workers_started == queue->threads - 1;
}

Queue *paceline_queue_open(int threads) {
    Queue *queue = aligned_alloc(CACHE_LINE, sizeof(Queue));
    if (!queue) return NULL;
    *queue = (Queue){
        .threads = threads,
        .process = getpid(),
        .workers = aligned_alloc(CACHE_LINE, threads * sizeof(Worker)),
        .slots = calloc(CAPACITY, sizeof(Slot)),
    };
    pthread_mutex_init(&queue->mutex, NULL);
    pthread_cond_init(&queue->changed, NULL);
    if (queue->workers && queue->slots && start_workers(queue)) return queue;
    paceline_queue_close(queue);
    return NULL;
}

void paceline_queue_close(Queue *queue) {
    if (queue->process != getpid()) return; /* a forked child has none of the threads */
    queue->closing = true;
    wake_sleepers(queue);
    for (int number = 1; number <= queue->workers_started; number++)
        pthread_join(queue->workers[number].handle, NULL);
    for (int32_t left = calls_before(queue->submitted, queue->cursor); left > 0; left--)
        free(queue->slots[(queue->submitted - left) % CAPACITY].payload);
    pthread_cond_destroy(&queue->changed);
    pthread_mutex_destroy(&queue->mutex);
    free(queue->slots);
    free(queue->workers);
    free(queue);
}

static bool has_room(Queue *queue, int64_t count) {
    return calls_before(queue->submitted, queue->cursor) + count <= CAPACITY;
}

bool paceline_queue_submit(Queue *queue, const void *calls, int64_t count) {
    if (!has_room(queue, count)) return false;
    int64_t first = queue->submitted;
    for (int64_t i = 0; i < count; i++) {
        Slot *slot = &queue->slots[(first + i) % CAPACITY];
        memcpy(&slot->call, (const char *)calls + i * sizeof(Call), sizeof(Call));
        atomic_store_explicit(&slot->tasks, slot->call.tasks, memory_order_relaxed);
        atomic_store_explicit(&slot->max_claim, slot->call.max_claim, memory_order_relaxed);
    }
    queue->submitted = first + count;
    wake_sleepers(queue);
    return true;
}

typedef struct {
    void *target;
    const void *source;
    int64_t size;
} Copy;

PLAIN_KERNEL(copy, Copy) { /* one task */
    if (begin < end) memcpy(a->target, a->source, a->size);
}

bool paceline_queue_upload(Queue *queue, void *target, const void *source, int64_t size) {
    if (size == 0) return true;
    void *payload = has_room(queue, 1) ? malloc(size) : NULL;
    if (!payload) return false;
    Call call = {.kernel = paceline_plain_copy, .tasks = 1, .max_claim = 1};
    Copy copy = {target, memcpy(payload, source, size), size};
    memcpy(call.args, &copy, sizeof copy);
    queue->slots[queue->submitted % CAPACITY].payload = payload;
    return paceline_queue_submit(queue, &call, 1);
}

int64_t paceline_queue_ticket(Queue *queue) { return queue->submitted; }

bool paceline_queue_wait(Queue *queue, int64_t ticket) {
    for (int64_t deadline = now_ns() + WAIT_NS;;) {
        Cursor cursor = queue->cursor;
        if (calls_before(ticket, cursor) <= 0) return true;
        if (now_ns() > deadline) return false;
        work(queue, cursor, 0);
    }
}
