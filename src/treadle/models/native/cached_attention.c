// Attention of a few queries over the KV cache, whose keys and values are read in their slots and never gathered.
//
// Compiled for one model: it has KV_HEADS heads of WIDTH floats, a multiple of 16, and REPEATS query heads to each.
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

#define VECTORS (WIDTH / LANES)
#define HEADS (KV_HEADS * REPEATS)
#define SLOT (KV_HEADS * 2 * WIDTH)
#define CHUNK 16  // Queries in a task.
#define SPAN (VECTORS % 4 ? VECTORS % 2 ? 1 : 2 : 4)

typedef struct {
    const float *first;
    int64_t head_stride, row_stride;
} States;

// An AttentionBatch.
typedef struct {
    const int64_t *rows, *slots;
    const uint8_t *visible;
    int64_t groups, queries, keys;
} Batch;

// One KV head, for queries that share much of their context. They take each block of keys in turn while it is in cache.
typedef struct {
    const int64_t *rows, *slots;
    const uint8_t *visible;  // [queries][keys]
    int64_t queries, keys, padded_keys;
    States query;  // Like `cache` and `out`, it starts at this head.
    const float *cache;
    float *out;
    float *scores;  // [queries][REPEATS][padded_keys]
} Task;

INLINE const float *state_at(const States *states, int64_t row, int64_t head) {
    return states->first + row * states->row_stride + head * states->head_stride;
}

// Gives each of the block's keys or values, with the last repeated to fill it.
INLINE void find_block(const Task *task, int64_t start, int offset, const float *block[LANES]) {
    for (int i = 0; i < LANES; i++) block[i] = task->cache + task->slots[MIN(start + i, task->keys - 1)] * SLOT + offset;
}

INLINE void fetch_block(const Task *task, int64_t start) {
    for (int64_t k = start; k < MIN(start + LANES, task->keys); k++)
        UNROLLED for (int at = 0; at < 2 * WIDTH; at += LINE)
            __builtin_prefetch(task->cache + task->slots[k] * SLOT + at, 0, 2);
}

INLINE int sees_any(const Task *task, int64_t q, int64_t start, Ints *seen) {
    typedef uint8_t Bytes __attribute__((vector_size(LANES)));
    const uint8_t *visible = task->visible + q * task->keys + start;
    Bytes flags = {0}, none = {0};
    if (start + LANES <= task->keys)
        memcpy(&flags, visible, LANES);
    else
        for (int i = 0; start + i < task->keys; i++) flags[i] = visible[i];
    *seen = __builtin_convertvector(flags, Ints) != 0;
    return memcmp(&flags, &none, LANES) != 0;
}

static void score(const Task *task, float scaling) {
    const Floats unseen = (Floats){0} - INFINITY;
    for (int64_t start = 0; start < task->keys; start += LANES) {
        const float *keys[LANES];
        find_block(task, start, 0, keys);
        fetch_block(task, start + LANES);
        for (int64_t q = 0; q < task->queries; q++) {
            Ints seen;
            int is_needed = sees_any(task, q, start, &seen);
            for (int head = 0; head < REPEATS; head++) {
                Floats scores = unseen, products[LANES];
                if (is_needed) {
                    const float *query = state_at(&task->query, task->rows[q], head);
                    UNROLLED for (int i = 0; i < LANES; i++) products[i] = VECTOR_AT(query) * VECTOR_AT(keys[i]);
                    for (int at = LANES; at < WIDTH; at += LANES)
                        UNROLLED for (int i = 0; i < LANES; i++)
                            products[i] += VECTOR_AT(query + at) * VECTOR_AT(keys[i] + at);
                    scores = choose(seen, sum_each(products) * scaling, unseen);
                }
                VECTOR_AT(task->scores + (q * REPEATS + head) * task->padded_keys + start) = scores;
            }
        }
    }
}

static void softmax(Floats *scores, int64_t vectors) {
    Floats peak = scores[0], total = {0};
    for (int64_t v = 1; v < vectors; v++) peak = larger(peak, scores[v]);
    peak = largest_of_lanes(peak);
    for (int64_t v = 0; v < vectors; v++) total += scores[v] = exp_of_negative(scores[v] - peak);
    Floats share = 1 / sum_of_lanes(total);
    for (int64_t v = 0; v < vectors; v++) scores[v] *= share;
}

INLINE void add_values(const float *weights, int64_t stride, const float *values[LANES], float *out) {
    for (int at = 0; at < WIDTH; at += SPAN * LANES) {
        Floats sums[REPEATS][SPAN] = {0};
        for (int i = 0; i < LANES; i++)
            UNROLLED for (int head = 0; head < REPEATS; head++)
                UNROLLED for (int v = 0; v < SPAN; v++)
                    sums[head][v] += weights[head * stride + i] * VECTOR_AT(values[i] + at + v * LANES);
        UNROLLED for (int head = 0; head < REPEATS; head++)
            UNROLLED for (int v = 0; v < SPAN; v++) VECTOR_AT(out + head * WIDTH + at + v * LANES) += sums[head][v];
    }
}

static void mix_values(const Task *task) {
    for (int64_t q = 0; q < task->queries; q++)
        memset(task->out + task->rows[q] * HEADS * WIDTH, 0, REPEATS * WIDTH * sizeof(float));
    for (int64_t start = 0; start < task->keys; start += LANES) {
        const float *values[LANES];
        find_block(task, start, WIDTH, values);
        for (int64_t q = 0; q < task->queries; q++) {
            Ints seen;
            if (sees_any(task, q, start, &seen))
                add_values(task->scores + q * REPEATS * task->padded_keys + start, task->padded_keys, values,
                           task->out + task->rows[q] * HEADS * WIDTH);
        }
    }
}

static void attend(const Batch *batch, int64_t group, int64_t head, int64_t first, const States *query,
                   const float *cache, float *out, float scaling, float *scores) {
    // Padding repeats the group's first query, whose row must have only one writer.
    const int64_t *rows = batch->rows + group * batch->queries;
    int64_t end = MIN(first + CHUNK, batch->queries);
    while (end > first && end > 1 && rows[end - 1] == rows[0]) end--;
    const Task task = {
        .rows = rows + first,
        .slots = batch->slots + group * batch->keys,
        .visible = batch->visible + (group * batch->queries + first) * batch->keys,
        .queries = end - first,
        .keys = batch->keys,
        .padded_keys = PARTS(batch->keys, LANES) * LANES,
        .query = {state_at(query, 0, head * REPEATS), query->head_stride, query->row_stride},
        .cache = cache + head * 2 * WIDTH,
        .out = out + head * REPEATS * WIDTH,
        .scores = scores,
    };
    score(&task, scaling);
    for (int64_t each = 0; each < task.queries * REPEATS; each++)
        softmax((Floats *)(scores + each * task.padded_keys), task.padded_keys / LANES);
    mix_values(&task);
}

// Writes the key and value of each of the `tokens` to its slot, and then attends for the rows of `batches`. `states`
// are the queries, keys and values. `cache` is [slot][KV_HEADS][key, value], and `out` is [row][HEADS][WIDTH].
int cached_attention(const States states[3], float *cache, float *out, float scaling, const int64_t *new_slots,
                     int64_t tokens, const Batch *batches, int64_t batch_count, int64_t threads) {
    int64_t most_keys = 1;
    for (int64_t b = 0; b < batch_count; b++) most_keys = batches[b].keys > most_keys ? batches[b].keys : most_keys;
    const int64_t task_scores = CHUNK * REPEATS * PARTS(most_keys, LANES) * LANES;
    float *scores = aligned_alloc(sizeof(Floats), threads * task_scores * sizeof(float));
    if (!scores) return 1;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t row = 0; row < tokens; row++)
            for (int part = 0; part < 2 * KV_HEADS; part++) {
                const float *state = state_at(states + 1 + part % 2, row, part / 2);
                UNROLLED for (int at = 0; at < WIDTH; at += LANES)
                    VECTOR_AT(cache + new_slots[row] * SLOT + part * WIDTH + at) = VECTOR_AT(state + at);
            }
        float *own_scores = scores + omp_get_thread_num() * task_scores;
        for (const Batch *batch = batches; batch < batches + batch_count; batch++)
#pragma omp for collapse(3) schedule(dynamic) nowait
            for (int64_t group = 0; group < batch->groups; group++)
                for (int64_t head = 0; head < KV_HEADS; head++)
                    for (int64_t first = 0; first < batch->queries; first += CHUNK)
                        attend(batch, group, head, first, states, cache, out, scaling, own_scores);
    }
    free(scores);
    return 0;
}
