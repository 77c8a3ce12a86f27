/* A sequence goes through steps of random sizes, beside a plain loop over all its tokens. */
#include "harness.h"

#include "states.c"

enum { LENGTH = 14, TAIL = 2 };

/* Plans a step of the sequence in row 1, and a line of padding. Each step changes blocks or not. */
static StateLine *plan_step(int position, int count, int32_t (*blocks)[2], int32_t *committed) {
    static StateLine plan[2];
    ScheduleLine schedule[2] = {{1, 0, count}};
    blocks[1][1] = rand() % 2;
    PlanStates args = {plan, schedule, (int32_t[]){0, position + count}, blocks, committed,
                       2,    TAIL};
    RUN_PLAIN(plan_states, 1, args);
    return plan;
}

/* A step of 1 to 6 tokens, from up to TAIL tokens before the last one's end. */
static int next_step(int *position, int last_count) {
    *position += last_count - rand() % (min(last_count, TAIL) + 1);
    return min(1 + rand() % 6, LENGTH - *position);
}

static void test_short_conv(int channels, int width) {
    int slots = width - 1 + 2 * TAIL, runs = ceil_div(channels, 16);
    float *x = random_floats(LENGTH * 3 * channels), *out = garbage(4 * LENGTH * channels);
    ShortConv a = {.conv = random_floats((width + 1) * channels), .width = width, .run = 16, runs};
    a.recent = (Recent){garbage(4 * 2 * slots * channels), slots, channels};
    int32_t blocks[2][2] = {0}, committed[2] = {0};
    for (int position = 0, count = 0; position + count < LENGTH;) {
        count = next_step(&position, count);
        a.lines = plan_step(position, count, blocks, committed);
        a.x = x + position * 3 * channels, a.out = out + position * channels;
        RUN(short_conv, 2 * runs, a);
    }
    for (int t = 0; t < LENGTH; t++)
        for (int c = 0; c < channels; c++) {
            double sum = a.conv[width * channels + c];
            for (int back = 0; back < width && back <= t; back++) {
                const float *b = x + (t - back) * 3 * channels + c;
                sum += a.conv[(width - 1 - back) * channels + c] * b[0] * b[2 * channels];
            }
            CHECK_CLOSE(out[t * channels + c], x[(3 * t + 1) * channels + c] * sum, 1e-5);
        }
    free_all();
}

static double plain_length(const double *x, int count) {
    double squares = 1e-6;
    for (int i = 0; i < count; i++) squares += x[i] * x[i];
    return sqrt(squares);
}

/* One token's results before the norm and the gate. `a` has the whole sequence's inputs. */
static void plain_recurrence(const Scan *a, int t, double *states, float *y) {
    int channels = channels_of(a), skipped = inner_of(a), dim = a->key_dim;
    double mixed[channels];
    for (int c = 0; c < channels; c++) {
        double sum = a->conv[a->width * channels + c];
        for (int back = 0; back < a->width && back <= t; back++)
            sum += a->conv[(a->width - 1 - back) * channels + c] * x_row(a, t - back)[skipped + c];
        mixed[c] = plain_function(SILU, sum);
    }
    for (int head = 0; head < a->heads; head++) {
        int keys = head / (a->heads / a->groups) * dim;
        const double *q = mixed + first_query(a) + keys, *k = mixed + first_key(a) + keys;
        const float *gates = x_row(a, t + 1) - a->heads;
        double step = log1p(exp(gates[head] + a->rates[a->heads + head]));
        if (!a->is_delta) step = fmin(fmax(step, a->min_step), a->max_step);
        double strength = a->is_delta ? 1 / (1 + exp(-gates[head - a->heads])) : step;
        double k_length = a->is_delta ? plain_length(k, dim) : 1;
        double q_length = a->is_delta ? plain_length(q, dim) * sqrt(dim) : 1;
        for (int c = head * a->value_dim; c < (head + 1) * a->value_dim; c++) {
            double *state = states + c * dim, news = mixed[first_value(a) + c];
            double result = a->is_delta ? 0 : a->rates[2 * a->heads + head] * news;
            for (int i = 0; i < dim; i++) {
                state[i] *= exp(a->rates[head] * step);
                if (a->is_delta) news -= state[i] * k[i] / k_length;
            }
            for (int i = 0; i < dim; i++) {
                state[i] += k[i] / k_length * strength * news;
                result += state[i] * q[i] / q_length;
            }
            y[c] = result;
        }
    }
}

static void test_scan(bool is_delta, int groups, int heads, int key_dim, int value_dim, int width) {
    Scan whole = {.tail = TAIL, width, groups, heads, key_dim, value_dim, is_delta};
    whole.eps = 0.01, whole.min_step = 0.2, whole.max_step = 1.5;
    int inner = inner_of(&whole), channels = channels_of(&whole), slots = width - 1 + 2 * TAIL;
    int columns = channels + (1 + is_delta) * heads, norm = is_delta ? value_dim : inner / groups;
    float *rates = random_floats((3 - is_delta) * heads);
    for (int head = 0; head < heads; head++) rates[head] = -fabsf(rates[head]);
    whole.x = random_floats(LENGTH * (inner + columns));
    whole.conv = random_floats((width + 1) * channels), whole.rates = rates;
    whole.gain = random_floats(is_delta ? value_dim : inner);
    whole.recent = (Recent){garbage(4 * 2 * slots * columns), slots, columns};
    whole.states = garbage(4 * 2 * inner * key_dim), whole.out = garbage(4 * LENGTH * inner);
    whole.workspace = new_workspace(4 * key_dim * STRIP);
    int32_t blocks[2][2] = {0}, committed[2] = {0};
    for (int position = 0, count = 0; position + count < LENGTH;) {
        count = next_step(&position, count);
        Scan a = whole;
        a.plan = (StatePlan){plan_step(position, count, blocks, committed), 2};
        a.x = x_row(&whole, position), a.out += position * inner;
        a.prepared = malloc(4 * (count + TAIL) * (channels + 2 * heads));
        RUN(prepare_scan, count * groups, a);
        RUN(scan, 2 * heads * ceil_div(value_dim, STRIP), a);
        RUN(finish_scan, count * groups, a);
        free(a.prepared);
    }
    double *states = zeros(8 * inner * key_dim), expected[norm];
    for (int t = 0; t < LENGTH; t++) {
        float y[inner];
        const float *z = x_row(&whole, t);
        plain_recurrence(&whole, t, states, y);
        for (int c = 0; !is_delta && c < inner; c++) y[c] *= plain_function(SILU, z[c]);
        for (int c = 0; c < inner; c++) {
            Norm gain = {whole.gain + (is_delta ? 0 : c), NULL, whole.eps};
            if (c % norm == 0) plain_norm(expected, y + c, norm, gain);
            double gate = is_delta ? plain_function(SILU, z[c]) : 1;
            CHECK_CLOSE(whole.out[t * inner + c], expected[c % norm] * gate, 2e-5);
        }
    }
    free_all();
}
