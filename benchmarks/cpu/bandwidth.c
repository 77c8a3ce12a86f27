/* Prints how many GB/s the given number of threads can read from memory, with the best of several
 * ways to read it. Each way gets about as long a run as a decode benchmark's. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { SIZE = 1 << 30, HUGE_PAGE = 2 << 20, PASSES = 16 };

typedef struct {
    uint64_t words[8];
} Line; /* reading one word brings in all of it */

typedef struct {
    const Line *lines;
    long count, streams;
    uint64_t checksum;
    pthread_t thread;
} Reader;

static void *read_lines(void *argument) {
    Reader *reader = argument;
    long length = reader->count / reader->streams - 323; /* so that streams use different sets */
    uint64_t sum = 0;
    for (int pass = 0; pass < PASSES; pass++)
        for (long i = 0; i < length; i++)
            for (long stream = 0; stream < reader->streams; stream++) {
                const Line *line = reader->lines + stream * length + i;
                __builtin_prefetch(line + 8);
                sum += line->words[0];
            }
    reader->checksum = sum;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    int threads = argc > 1 ? atoi(argv[1]) : 1;
    Line *lines = aligned_alloc(HUGE_PAGE, SIZE);
    if (!lines || threads < 1) return 1;
#ifdef MADV_HUGEPAGE
    madvise(lines, SIZE, MADV_HUGEPAGE);
#endif
    memset(lines, 1, SIZE);
    double best = 0;
    for (long streams = 1; streams <= 8; streams *= 2) {
        Reader readers[threads];
        long count = SIZE / sizeof(Line) / threads;
        double start = now();
        for (int i = 0; i < threads; i++) {
            readers[i] = (Reader){.lines = lines + i * count, .count = count, .streams = streams};
            if (pthread_create(&readers[i].thread, NULL, read_lines, &readers[i])) return 1;
        }
        for (int i = 0; i < threads; i++) pthread_join(readers[i].thread, NULL);
        double rate = PASSES * (SIZE / 1e9) / (now() - start);
        if (rate > best) best = rate;
    }
    printf("%.2f\n", best);
}
