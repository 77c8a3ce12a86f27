/* What the queue and the kernels agree on. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define NOINLINE static __attribute__((noinline))
#define PRAGMA(text) _Pragma(#text)

#if defined(__OPTIMIZE__)
#define INLINE static inline __attribute__((always_inline))
#else /* no branch would be folded away, and the copies would take minutes to compile */
#define INLINE static inline
#endif

/* Runs tasks [begin, end) of one call, as thread number `thread`. No result may depend on how
 * tasks are grouped into ranges, or on the thread. */
typedef void Kernel(const void *args, int64_t begin, int64_t end, int thread);

/* A kernel's arguments are a struct of 8-byte fields, which Python lists in the same order. */
enum { MAX_ARGS = 29, CACHE_LINE = 64 };

typedef struct {
    Kernel *kernel;
    int64_t tasks;     /* at least 1 */
    int64_t max_claim; /* most tasks that a thread takes at once */
    int64_t args[MAX_ARGS];
} Call;

/* Defines an exported kernel, whose body sees `a`, `begin`, `end` and `thread`. */
#define NAMED_KERNEL(symbol, Args)                                                                 \
    _Static_assert(sizeof(Args) <= 8 * MAX_ARGS, "too many arguments");                            \
    INLINE void symbol##_body(const Args *, int64_t, int64_t, int);                                \
    EXPORT void symbol(const void *args, int64_t begin, int64_t end, int thread) {                 \
        Args typed;                                                                                \
        memcpy(&typed, args, sizeof typed);                                                        \
        symbol##_body(&typed, begin, end, thread);                                                 \
    }                                                                                              \
    INLINE void symbol##_body(const Args *a, int64_t begin, int64_t end,                           \
                              __attribute__((unused)) int thread)

/* A kernel that is the same for every instruction set. */
#define PLAIN_KERNEL(name, Args) NAMED_KERNEL(paceline_plain_##name, Args)

/* Memory that lasts for one task: `stride` bytes for each thread. */
typedef struct {
    char *data;
    int64_t stride;
} Workspace;

INLINE void *workspace_of(Workspace workspace, int thread) {
    return workspace.data + thread * workspace.stride;
}

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
