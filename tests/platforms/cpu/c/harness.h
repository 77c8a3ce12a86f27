/* Buffers have their exact size, so that AddressSanitizer sees any access past an end. */
#pragma once

#include <stdio.h>

#include "edit_logits.c"
#include "queue.h"
#include "routing.c"
#include "tables.c"

#include ISA_FILE

enum { THREADS = 3 };

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                        \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define CHECK_CLOSE(actual, expected, tolerance)                                                   \
    CHECK(fabs((actual) - (expected)) <= (tolerance) * (1 + fabs(expected)))
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

static Queue *queue;
static void *allocations[64];
static int allocation_count;

static void *zeros(int64_t size) {
    CHECK(allocation_count < COUNT(allocations));
    return allocations[allocation_count++] = calloc(size, 1);
}

/* Filled with NaN, in any float type. */
static void *garbage(int64_t size) { return memset(zeros(size), 0xFF, size); }

static Workspace new_workspace(int64_t size) {
    size = round_up(size, 8);
    return (Workspace){garbage(THREADS * size), size};
}

static void free_all(void) {
    while (allocation_count) free(allocations[--allocation_count]);
}

/* Multiples of 1/64 in [-2, 2), which every format holds exactly. */
static float *random_floats(int64_t count) {
    float *values = zeros(4 * count);
    for (int64_t i = 0; i < count; i++) values[i] = (rand() % 256 - 128) / 64.0f;
    return values;
}

static void finish_queue(void) {
    while (!paceline_queue_wait(queue, paceline_queue_ticket(queue))) continue;
}

static void run_call(Kernel *kernel, int64_t tasks, const void *args, size_t size) {
    Call call = {.kernel = kernel, .tasks = tasks, .max_claim = 1 + rand() % tasks};
    memcpy(call.args, args, size);
    CHECK(paceline_queue_submit(queue, &call, 1));
    finish_queue();
}

#define RUN(name, tasks, args) run_call(SYMBOL(name), tasks, &(args), sizeof(args))
#define RUN_PLAIN(name, tasks, args) run_call(paceline_plain_##name, tasks, &(args), sizeof(args))

static void plain_norm(double *out, const float *x, int width, Norm norm) {
    double mean = 0, squares = 0;
    for (int i = 0; norm.bias && i < width; i++) mean += (double)x[i] / width;
    for (int i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
    for (int i = 0; i < width; i++) {
        out[i] = (x[i] - mean) / sqrt(squares / width + norm.eps) * norm.weight[i];
        if (norm.bias) out[i] += norm.bias[i];
    }
}

static double plain_function(Function function, double x) {
    switch (function) {
    case SILU: return x / (1 + exp(-x));
    case GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case RELU2: return x < 0 ? 0 : x * x;
    case GELU: return x / 2 * erfc(-x / M_SQRT2);
    default: return x;
    }
}
