/* The ops that ops/media.py specifies. */
#include "call.h"

typedef struct {
    float *x;
    const uint8_t *bytes;
    int64_t width;
} WidenBytes;

PLAIN_KERNEL(widen_bytes, WidenBytes) { /* a task per row */
    for (int64_t i = begin * a->width; i < end * a->width; i++) a->x[i] = a->bytes[i];
}

typedef struct {
    float *x;
    const float *factors;
    int64_t width;
} MapColumns;

PLAIN_KERNEL(map_columns, MapColumns) { /* a task per row */
    const float *scale = a->factors, *shift = scale + a->width;
    const float *low = shift + a->width, *high = low + a->width;
    for (float *x = a->x + begin * a->width; x < a->x + end * a->width; x += a->width)
        for (int64_t i = 0; i < a->width; i++) {
            float y = x[i] * scale[i] + shift[i];
            y = y < low[i] ? low[i] : y;
            x[i] = y > high[i] ? high[i] : y;
        }
}

typedef struct {
    float *x;
    const float *table;
    const int32_t *targets, *sources; /* targets may be NULL */
    const float *weights;             /* or NULL */
    int64_t width, count, adds;
} MixRows;

PLAIN_KERNEL(mix_rows, MixRows) { /* a task per row of `sources` */
    for (int64_t n = begin; n < end; n++) {
        float *x = a->x + (a->targets ? a->targets[n] : n) * a->width;
        if (!a->adds) memset(x, 0, a->width * sizeof(float));
        for (int64_t k = n * a->count; k < (n + 1) * a->count; k++) {
            const float *row = a->table + a->sources[k] * a->width;
            float weight = a->weights ? a->weights[k] : 1;
            for (int64_t i = 0; i < a->width; i++) x[i] += weight * row[i];
        }
    }
}

typedef struct {
    float *out;
    const int32_t *positions, *offsets; /* positions may be NULL */
    const float *frequencies;
    const int32_t *axes;
    int64_t pairs, num_axes;
    double gain;
} RotaryAngles;

PLAIN_KERNEL(rotary_angles, RotaryAngles) { /* a task per token */
    float gain = a->gain;
    for (int64_t token = begin; token < end; token++) {
        int32_t position = a->positions ? a->positions[token] : 0;
        float *out = a->out + token * 2 * a->pairs;
        for (int64_t i = 0; i < a->pairs; i++) {
            float place = position + a->offsets[token * a->num_axes + a->axes[i]];
            out[i] = cosf(place * a->frequencies[i]) * gain;
            out[a->pairs + i] = sinf(place * a->frequencies[i]) * gain;
        }
    }
}
