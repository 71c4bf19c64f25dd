// Attention of a few queries over the KV cache, whose keys and values are read in their slots and never gathered.
//
// Compiled for one model: it has KV_HEADS heads of WIDTH floats, a multiple of 16, and REPEATS query heads to each.
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "shares.h"

#define VECTORS (WIDTH / LANES)
#define HEADS (KV_HEADS * REPEATS)
#define SLOT (KV_HEADS * 2 * WIDTH)
#define CHUNK 16  // Queries in a task.
#define KEYS_PER_TURN 2  // Fetched each time that a query takes a block: about what memory delivers meanwhile.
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

// One KV head, for queries that share much of their context. They take each block of keys in turn, while it is cached.
typedef struct Task {
    const int64_t *rows, *slots;
    const uint8_t *visible;  // [queries][keys]
    int64_t queries, keys, padded_keys;
    States query;  // Like `cache` and `out`, it starts at this head.
    const float *cache;
    float *out;
    int64_t fetched;    // How many of its keys and values memory has been asked for.
    struct Task *next;  // What the thread is likely to do next.
} Task;

INLINE const float *state_at(const States *states, int64_t row, int64_t head) {
    return states->first + row * states->row_stride + head * states->head_stride;
}

INLINE void fetch_until(Task *task, int64_t end) {
    for (end = MIN(end, task->keys); task->fetched < end; task->fetched++)
        UNROLLED for (int at = 0; at < 2 * WIDTH; at += LINE)
            __builtin_prefetch(task->cache + task->slots[task->fetched] * SLOT + at, 0, 2);
}

// Asked for all at once, they would leave the core idle until they came.
INLINE void fetch_a_few(Task *task) {
    Task *wanting = task->fetched < task->keys ? task : task->next;
    fetch_until(wanting, wanting->fetched + KEYS_PER_TURN);
}

// Gives each of the block's keys or values, with the last repeated to fill it.
INLINE void find_block(const Task *task, int64_t start, int offset, const float *block[LANES]) {
    for (int i = 0; i < LANES; i++)
        block[i] = task->cache + task->slots[MIN(start + i, task->keys - 1)] * SLOT + offset;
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

// Each key is read once for all the heads. A sequence's slots are often a multiple of 4 KB apart, and then the first
// cache cannot hold a whole block of them.
INLINE void multiply_keys(const States *query, int64_t row, const float *keys[LANES], Floats scores[REPEATS]) {
    Floats folded[REPEATS][LANES / 4];
    for (int i = 0; i < LANES / 4; i++) {
        Floats sums[REPEATS][4] = {0};
        for (int at = 0; at < WIDTH; at += LANES) {
            Floats four[4];
            UNROLLED for (int k = 0; k < 4; k++) four[k] = in_register(VECTOR_AT(keys[i + k * LANES / 4] + at));
            UNROLLED for (int head = 0; head < REPEATS; head++) {
                const Floats part = in_register(VECTOR_AT(state_at(query, row, head) + at));
                UNROLLED for (int k = 0; k < 4; k++) sums[head][k] += part * four[k];
            }
        }
        UNROLLED for (int head = 0; head < REPEATS; head++) folded[head][i] = fold(sums[head], 4);
    }
    UNROLLED for (int head = 0; head < REPEATS; head++) scores[head] = fold(folded[head], LANES / 4);
}

// `scores` is [queries][REPEATS][padded_keys].
static void score(Task *task, float scaling, float *scores) {
    const Floats unseen = (Floats){0} - INFINITY;
    for (int64_t start = 0; start < task->keys; start += LANES) {
        const float *keys[LANES];
        find_block(task, start, 0, keys);
        fetch_until(task, start + 2 * LANES);
        for (int64_t q = 0; q < task->queries; q++) {
            Ints seen;
            Floats products[REPEATS] = {0};
            if (sees_any(task, q, start, &seen)) {
                fetch_a_few(task);
                multiply_keys(&task->query, task->rows[q], keys, products);
            }
            UNROLLED for (int head = 0; head < REPEATS; head++)
                VECTOR_AT(scores + (q * REPEATS + head) * task->padded_keys + start) =
                    choose(seen, products[head] * scaling, unseen);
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

static void mix_values(Task *task, const float *weights) {
    for (int64_t q = 0; q < task->queries; q++)
        memset(task->out + task->rows[q] * HEADS * WIDTH, 0, REPEATS * WIDTH * sizeof(float));
    for (int64_t start = 0; start < task->keys; start += LANES) {
        const float *values[LANES];
        find_block(task, start, WIDTH, values);
        for (int64_t q = 0; q < task->queries; q++) {
            Ints seen;
            if (!sees_any(task, q, start, &seen)) continue;
            fetch_a_few(task);
            add_values(weights + q * REPEATS * task->padded_keys + start, task->padded_keys, values,
                       task->out + task->rows[q] * HEADS * WIDTH);
        }
    }
}

static void attend(Task *task, float scaling, float *scores) {
    score(task, scaling, scores);
    for (int64_t each = 0; each < task->queries * REPEATS; each++) {
        fetch_a_few(task);
        softmax((Floats *)(scores + each * task->padded_keys), task->padded_keys / LANES);
    }
    mix_values(task, scores);
}

INLINE int64_t tasks_in(const Batch *batch) { return batch->groups * KV_HEADS * PARTS(batch->queries, CHUNK); }

static Task find_task(int64_t number, const Batch *batch, const States *query, const float *cache, float *out) {
    while (number >= tasks_in(batch)) number -= tasks_in(batch++);
    const int64_t chunks = PARTS(batch->queries, CHUNK), first = number % chunks * CHUNK;
    const int64_t head = number / chunks % KV_HEADS, group = number / chunks / KV_HEADS;
    // Padding repeats the group's first query, whose row must have only one writer.
    const int64_t *rows = batch->rows + group * batch->queries;
    int64_t end = MIN(first + CHUNK, batch->queries);
    while (end > first && end > 1 && rows[end - 1] == rows[0]) end--;
    return (Task){
        .rows = rows + first,
        .slots = batch->slots + group * batch->keys,
        .visible = batch->visible + (group * batch->queries + first) * batch->keys,
        .queries = end - first,
        .keys = end > first ? batch->keys : 0,
        .padded_keys = PARTS(batch->keys, LANES) * LANES,
        .query = {state_at(query, 0, head * REPEATS), query->head_stride, query->row_stride},
        .cache = cache + head * 2 * WIDTH,
        .out = out + head * REPEATS * WIDTH,
    };
}

// Writes the key and value of each of the `tokens` to its slot, and then attends for the rows of `batches`. `states`
// are the queries, keys and values. `cache` is [slot][KV_HEADS][key, value], and `out` is [row][HEADS][WIDTH].
int cached_attention(const States states[3], float *cache, float *out, float scaling, const int64_t *new_slots,
                     int64_t tokens, const Batch *batches, int64_t batch_count, int64_t threads) {
    int64_t most_keys = 1, tasks = 0;
    for (const Batch *batch = batches; batch < batches + batch_count; batch++) {
        most_keys = batch->keys > most_keys ? batch->keys : most_keys;
        tasks += tasks_in(batch);
    }
    const int64_t task_scores = CHUNK * REPEATS * PARTS(most_keys, LANES) * LANES;
    float *scores = aligned_alloc(sizeof(Floats), threads * task_scores * sizeof(float));
    if (!scores) return 1;
    Share shares[threads];
#pragma omp parallel num_threads(threads)
    {
        Taker taker = divide(shares, tasks);  // The next loop ends in a barrier, so all are set before any is read.
#pragma omp for
        for (int64_t row = 0; row < tokens; row++)
            for (int part = 0; part < 2 * KV_HEADS; part++) {
                const float *state = state_at(states + 1 + part % 2, row, part / 2);
                UNROLLED for (int at = 0; at < WIDTH; at += LANES)
                    VECTOR_AT(cache + new_slots[row] * SLOT + part * WIDTH + at) = VECTOR_AT(state + at);
            }
        Task next = {0};
        for (int64_t number, foreseen = -1; (number = take(&taker)) >= 0;) {
            Task task = number == foreseen ? next : find_task(number, batches, states, cache, out);
            foreseen = number + taker.step;
            next = 0 <= foreseen && foreseen < tasks ? find_task(foreseen, batches, states, cache, out) : (Task){0};
            task.next = &next;
            attend(&task, scaling, scores + omp_get_thread_num() * task_scores);
        }
    }
    free(scores);
    return 0;
}
