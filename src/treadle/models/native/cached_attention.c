// Attention over the KV cache, whose keys and values are read in their slots and never gathered.
//
// Compiled for one model: it has KV_HEADS heads of WIDTH floats, a multiple of 16, and REPEATS query heads to each.
// A query takes its keys a span at a time, whatever else is in the pass, so it gives the same bits in any batch.
#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "shares.h"

#define HEADS (KV_HEADS * REPEATS)
#define SLOT (KV_HEADS * 2 * WIDTH)
#define MOST_QUERIES 16  // In a task.
#define SPAN 64

// The sums of a tile, which is TILE_HEADS heads by four keys or by TILE_VECTORS of a value, stay in the registers.
#define MOST_TILE_HEADS (LANES == 16 ? 5 : 2)
#define TILE_HEADS PARTS(REPEATS, PARTS(REPEATS, MOST_TILE_HEADS))
#define TILE_VECTORS (WIDTH % (4 * LANES) ? WIDTH % (2 * LANES) ? 1 : 2 : 4)

typedef struct {
    const float *first;
    int64_t head_stride, row_stride;
} States;

typedef struct {
    int64_t row, sequence, position, end;
} Query;

typedef struct {
    const Query *queries;
    int64_t count;
    const int64_t *slots;
    float *out;  // [row][HEADS][WIDTH]
    States query, key, value;
    float *cache;  // [slot][KV_HEADS][key, value]
    int64_t window;
    double scaling;
} Call;

// One KV head, for queries that share much of their context. They take each span in turn, while it is cached.
typedef struct {
    const Query *queries;
    int64_t count, head;
} Task;

// What one query sees of one span.
typedef struct {
    const float *cache;  // Starts at the task's head.
    const int64_t *slots;
    int64_t count;
} Keys;

// A softmax under way: the largest score so far in every lane, and parts of the sum of exp(score - peak).
typedef struct {
    Floats peak, total;
} Softmax;

INLINE const float *state_at(const States *states, int64_t row, int64_t head) {
    return states->first + row * states->row_stride + head * states->head_stride;
}

INLINE int64_t first_seen(const Call *call, const Query *query) { return MAX(query->position + 1 - call->window, 0); }

INLINE Keys keys_of(const Call *call, const Task *task, int64_t q, int64_t start) {
    const Query *query = task->queries + q;
    const int64_t first = MAX(start, first_seen(call, query));
    return (Keys){call->cache + task->head * 2 * WIDTH, call->slots + query->sequence + first, MIN(start + SPAN, query->end) - first};
}

// Asks memory for the key or value that the next turn will read in this place, unless this turn reads it too.
INLINE void fetch(const Keys *keys, const Keys *next, int64_t i, int offset) {
    if (i >= next->count) return;
    if (i < keys->count && next->slots[i] == keys->slots[i] && next->cache == keys->cache) return;
    UNROLLED for (int at = 0; at < WIDTH; at += LINE)
        __builtin_prefetch(next->cache + next->slots[i] * SLOT + offset + at, 0, 2);
}

// Of LANES keys from `start`, with the last repeated to fill them.
INLINE void score(const float *query, int64_t head_stride, const int heads, const Keys *keys, int64_t start,
                  Floats scores[][SPAN / LANES]) {
    Floats folded[TILE_HEADS][LANES / 4];
    UNROLLED for (int quad = 0; quad < LANES / 4; quad++) {
        const float *four[4];
        UNROLLED for (int k = 0; k < 4; k++)
            four[k] = keys->cache + keys->slots[MIN(start + 4 * quad + k, keys->count - 1)] * SLOT;
        Floats sums[TILE_HEADS][4] = {0};
        UNROLLED for (int at = 0; at < WIDTH; at += LANES) {
            Floats parts[4];
            UNROLLED for (int k = 0; k < 4; k++) parts[k] = in_register(VECTOR_AT(four[k] + at));
            UNROLLED for (int head = 0; head < heads; head++) {
                const Floats part = in_register(VECTOR_AT(query + head * head_stride + at));
                UNROLLED for (int k = 0; k < 4; k++) sums[head][k] += part * parts[k];
            }
        }
        UNROLLED for (int head = 0; head < heads; head++) folded[head][quad] = fold_within_quads(sums[head]);
    }
    UNROLLED for (int head = 0; head < heads; head++) scores[head][start / LANES] = fold_quads(folded[head]);
}

// Turns scores into weights, and gives the factor by which all earlier weights shrink.
INLINE Floats weigh(Floats *scores, int64_t count, float scaling, Softmax *softmax) {
    Floats peak = softmax->peak, total = {0};
    for (int start = 0; start < count; start += LANES) {
        Floats *each = scores + start / LANES;
        *each = choose(LANE_NUMBERS < (int)count - start, *each * scaling, (Floats){0} - INFINITY);
        peak = larger(peak, *each);
    }
    peak = largest_of_lanes(peak);
    for (int v = 0; v < PARTS(count, LANES); v++) total += scores[v] = exp_of_negative(scores[v] - peak);
    const Floats shrink = exp_of_negative(softmax->peak - peak);
    *softmax = (Softmax){peak, softmax->total * shrink + total};
    return shrink;
}

INLINE void add_values(const Float weights[][SPAN], const Floats *shrink, const int heads, const Keys *keys,
                       const Keys *next, int at, Floats out[][WIDTH / LANES]) {
    Floats sums[TILE_HEADS][TILE_VECTORS] = {0};
    for (int64_t i = 0; i < keys->count; i++) {
        const float *value = keys->cache + keys->slots[i] * SLOT + WIDTH + at;
        if (next) fetch(keys, next, i, WIDTH);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            const Floats part = in_register(VECTOR_AT(value + v * LANES));
            UNROLLED for (int head = 0; head < heads; head++) sums[head][v] += weights[head][i] * part;
        }
    }
    UNROLLED for (int head = 0; head < heads; head++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            out[head][at / LANES + v] = out[head][at / LANES + v] * shrink[head] + sums[head][v];
}

typedef struct {
    Softmax softmax[REPEATS];
    Floats out[REPEATS][WIDTH / LANES];
} Sums;

static void take_turn(const Call *call, const float *query, const Keys keys, const Keys next, Sums *sums) {
    const int64_t stride = call->query.head_stride;
    Floats scores[REPEATS][SPAN / LANES], shrink[REPEATS];
    for (int64_t start = 0; start < keys.count; start += LANES) {
        for (int i = 0; i < LANES; i++) fetch(&keys, &next, start + i, 0);
        UNROLLED for (int head = 0; head < REPEATS; head += TILE_HEADS)
            score(query + head * stride, stride, MIN(TILE_HEADS, REPEATS - head), &keys, start, scores + head);
    }
    for (int64_t i = PARTS(keys.count, LANES) * LANES; i < next.count; i++) fetch(&keys, &next, i, 0);
    UNROLLED for (int head = 0; head < REPEATS; head++)
        shrink[head] = weigh(scores[head], keys.count, call->scaling, sums->softmax + head);
    UNROLLED for (int head = 0; head < REPEATS; head += TILE_HEADS)
        UNROLLED for (int at = 0; at < WIDTH; at += TILE_VECTORS * LANES)
            add_values((void *)(scores + head), shrink + head, MIN(TILE_HEADS, REPEATS - head), &keys,
                       head || at ? 0 : &next, at, sums->out + head);
    for (int64_t i = keys.count; i < next.count; i++) fetch(&keys, &next, i, WIDTH);
}

static void attend(const Call *call, const Task *task, const Task *next_task) {
    Sums sums[MOST_QUERIES];
    int64_t first = INT64_MAX, end = 0;
    for (int64_t q = 0; q < task->count; q++) {
        first = MIN(first, first_seen(call, task->queries + q)), end = MAX(end, task->queries[q].end);
        memset(sums + q, 0, sizeof(Sums));
        for (int head = 0; head < REPEATS; head++) sums[q].softmax[head].peak -= INFINITY;
    }
    for (int64_t start = first / SPAN * SPAN; start < end; start += SPAN)
        for (int64_t q = 0; q < task->count; q++) {
            const Keys keys = keys_of(call, task, q, start);
            if (keys.count <= 0) continue;
            const Keys next = q + 1 < task->count  ? keys_of(call, task, q + 1, start)
                              : start + SPAN < end ? keys_of(call, task, 0, start + SPAN)
                                                   : keys_of(call, next_task, 0, first_seen(call, next_task->queries));
            take_turn(call, state_at(&call->query, task->queries[q].row, task->head * REPEATS), keys, next, sums + q);
        }
    for (int64_t q = 0; q < task->count; q++)
        for (int head = 0; head < REPEATS; head++) {
            float *out = call->out + (task->queries[q].row * HEADS + task->head * REPEATS + head) * WIDTH;
            const Floats share = 1 / sum_of_lanes(sums[q].softmax[head].total);
            for (int v = 0; v < WIDTH / LANES; v++) VECTOR_AT(out + v * LANES) = sums[q].out[head][v] * share;
        }
}

// Two sequences with one slot in common have all before it in common too.
INLINE int shares_half(const Call *call, const Query *query, const Query *other) {
    const int64_t middle = query->position / 2;
    return middle < other->end && call->slots[query->sequence + middle] == call->slots[other->sequence + middle];
}

static int64_t list_tasks(const Call *call, Task *tasks) {
    int64_t listed = 0;
    for (const Query *first = call->queries, *end = first + call->count, *next; first < end; first = next) {
        for (next = first + 1; next < end && next - first < MOST_QUERIES && shares_half(call, next, next - 1);) next++;
        for (int head = 0; head < KV_HEADS; head++) tasks[listed++] = (Task){first, next - first, head};
    }
    return listed;
}

static void write_cache(const Call *call, const Query *query) {
    float *slot = call->cache + call->slots[query->sequence + query->position] * SLOT;
    for (int head = 0; head < KV_HEADS; head++) {
        const float *key = state_at(&call->key, query->row, head), *value = state_at(&call->value, query->row, head);
        UNROLLED for (int at = 0; at < WIDTH; at += LANES) {
            VECTOR_AT(slot + 2 * head * WIDTH + at) = VECTOR_AT(key + at);
            VECTOR_AT(slot + (2 * head + 1) * WIDTH + at) = VECTOR_AT(value + at);
        }
    }
}

// Writes every query's key and value to its slot before any attends.
int cached_attention(const Call *call, int64_t threads) {
    Task *tasks = malloc(call->count * KV_HEADS * sizeof(Task));
    if (!tasks) return 1;
    const int64_t count = list_tasks(call, tasks);
    Share shares[threads];
#pragma omp parallel num_threads(threads)
    {
        Taker taker = divide(shares, count);  // The next loop ends in a barrier, so all are set before any is read.
#pragma omp for
        for (int64_t q = 0; q < call->count; q++) write_cache(call, call->queries + q);
        for (int64_t number; (number = take(&taker)) >= 0;)
            attend(call, tasks + number, tasks + MAX(MIN(number + taker.step, count - 1), 0));
    }
    free(tasks);
    return 0;
}
