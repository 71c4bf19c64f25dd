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

// One KV head, for queries that share much of their context. They take each block of keys in turn while it is in cache.
typedef struct {
    const int64_t *rows, *slots;
    const uint8_t *visible;  // [queries][keys]
    int64_t queries, keys, padded_keys;
    const float *query, *cache;  // Like `out`, they start at this head.
    float *out;
    float *scores;  // [queries][REPEATS][padded_keys]
} Task;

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
                    const float *query = task->query + (task->rows[q] * HEADS + head) * WIDTH;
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

// `rows`, `slots` and `visible` are those of an AttentionBatch. `query` and `out` are [row][HEADS][WIDTH], and `cache`
// is [slot][KV_HEADS][key, value].
int cached_attention(const float *query, const float *cache, const int64_t *rows, const int64_t *slots,
                     const uint8_t *visible, float *out, int64_t groups, int64_t queries, int64_t keys, float scaling,
                     int64_t threads) {
    int64_t padded_keys = (keys + LANES - 1) / LANES * LANES, task_scores = CHUNK * REPEATS * padded_keys;
    float *scores = aligned_alloc(sizeof(Floats), threads * task_scores * sizeof(float));
    if (!scores) return 1;
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
    for (int64_t group = 0; group < groups; group++)
        for (int64_t head = 0; head < KV_HEADS; head++)
            for (int64_t first = 0; first < queries; first += CHUNK) {
                // Padding repeats the group's first query, whose row must have only one writer.
                const int64_t *own_rows = rows + group * queries;
                int64_t end = MIN(first + CHUNK, queries);
                while (end > first && end > 1 && own_rows[end - 1] == own_rows[0]) end--;
                Task task = {
                    .rows = own_rows + first,
                    .slots = slots + group * keys,
                    .visible = visible + (group * queries + first) * keys,
                    .queries = end - first,
                    .keys = keys,
                    .padded_keys = padded_keys,
                    .query = query + head * REPEATS * WIDTH,
                    .cache = cache + head * 2 * WIDTH,
                    .out = out + head * REPEATS * WIDTH,
                    .scores = scores + omp_get_thread_num() * task_scores,
                };
                score(&task, scaling);
                for (int64_t each = 0; each < task.queries * REPEATS; each++)
                    softmax((Floats *)(task.scores + each * padded_keys), padded_keys / LANES);
                mix_values(&task);
            }
    free(scores);
    return 0;
}
