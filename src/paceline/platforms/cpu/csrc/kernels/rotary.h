/* Before attention: norm and rotate queries and keys in place, and store keys and values. */
#pragma once

#include "cache.h"
#include "norm.h"

typedef struct {
    float *qkv;
    int64_t heads;
    Cache cache;
    const float *rotary; /* [positions, rotated] */
    int64_t rotated;     /* a head's leading dimensions; if 0, there is no table */
    /* With no positions, the table has a row for each token. */
    const int32_t *positions, *slots;
    Norm q_norm, k_norm, v_norm; /* the weights may be NULL */
    int64_t width;               /* of a row of `qkv` */
    int64_t stores;              /* if not, a row has no keys and values */
    int64_t value_dim;           /* at most head_dim */
    double value_scale;
} RotateAndStore;

/* Turns a head's leading `count` dimensions by a row of the table. */
static void rotate(float *head, const float *angles, int64_t count) {
    int64_t half = count / 2;
    for (int64_t i = 0; i < half; i += LANES) {
        int64_t left = half - i;
        vec cosine = load_up_to(angles + i, left, 0), sine = load_up_to(angles + half + i, left, 0);
        vec first = load_up_to(head + i, left, 0), second = load_up_to(head + half + i, left, 0);
        store_up_to(head + i, left, first * cosine - second * sine);
        store_up_to(head + half + i, left, second * cosine + first * sine);
    }
}

static void rotate_head(float *head, const RotateAndStore *a, Norm norm, int64_t position) {
    if (norm.weight) normalize(head, head, a->cache.head_dim, norm);
    if (a->rotated) rotate(head, a->rotary + position * a->rotated, a->rotated);
}

KERNEL(rotate_and_store, RotateAndStore) { /* a task per token and KV head */
    int64_t kv_heads = a->cache.kv_heads, dim = a->cache.head_dim, group = a->heads / kv_heads;
    for (int64_t task = begin; task < end; task++) {
        int64_t token = task / kv_heads, kv_head = task % kv_heads;
        if (a->slots[token] < 0) continue;
        int64_t position = a->positions ? a->positions[token] : token;
        float *row = a->qkv + token * a->width;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
            rotate_head(row + head * dim, a, a->q_norm, position);
        if (!a->stores) continue;
        float *key = row + (a->heads + kv_head) * dim;
        rotate_head(key, a, a->k_norm, position);
        float *value = row + (a->heads + kv_heads) * dim + kv_head * a->value_dim;
        if (a->v_norm.weight) normalize(value, value, a->value_dim, a->v_norm);
        float padded[dim];
        if (a->value_dim < dim || a->value_scale != 1) {
            float scale = a->value_scale;
            for (int64_t d = 0; d < dim; d++) padded[d] = d < a->value_dim ? value[d] * scale : 0;
            value = padded;
        }
        store_token(&a->cache, a->slots[token], kv_head, key, value);
    }
}
