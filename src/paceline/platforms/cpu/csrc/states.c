/* Plans which state blocks a step reads and writes. */
#include "states.h"
#include "tables.h"

typedef struct {
    StateLine *plan;
    const ScheduleLine *schedule;
    const int32_t *computed;
    int32_t (*blocks)[2], *committed;
    int64_t num_seqs, tail;
} PlanStates;

PLAIN_KERNEL(plan_states, PlanStates) { /* one task */
    if (begin == end) return;
    memset(a->plan, 0, a->num_seqs * sizeof(StateLine));
    for (int64_t seq = 0; seq < a->num_seqs; seq++) {
        ScheduleLine line = a->schedule[seq];
        if (!line.count) continue;
        int32_t source = a->blocks[line.row][0], target = a->blocks[line.row][1];
        int32_t position = a->computed[line.row] - line.count;
        int32_t old = min(max(a->committed[source], max(position - a->tail, 0)), position);
        int32_t commit = position + max(line.count - a->tail, 0);
        a->plan[seq] = (StateLine){line.start, line.count, position, old, commit, source, target};
        a->blocks[line.row][0] = target;
        a->committed[target] = commit;
    }
}
