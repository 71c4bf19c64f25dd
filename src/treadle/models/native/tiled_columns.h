// The products of columns.h, on tiles. The inputs must be a multiple of TILE_DEPTH, and the outputs of LANES.
//
// The columns are split once. A weight is split as it is read, so it needs no copy that an update could outdate.
#pragma once
#include "columns.h"
#include "tiles.h"

#define TILED_PANEL 4  // Blocks. The sums of each take one of the eight tiles.
enum { WEIGHT_TILES = TILED_PANEL, COLUMN_TILE = WEIGHT_TILES + PIECES };

static void split_columns(const Floats *columns, int64_t blocks, int64_t inputs, int64_t depth, Split *splits) {
    for (int64_t block = 0; block < blocks; block++, columns += inputs)
        for (int64_t k = 0; k < depth; k += TILE_DEPTH, splits++)
            for (int i = 0; i < LANES; i++) split_pair(columns[k + i], columns[k + LANES + i], splits, i, 1);
}

INLINE void split_row(const float *weight, const int64_t inputs, int row, Split *split) {
    split_pair(VECTOR_AT(weight + row * inputs), VECTOR_AT(weight + row * inputs + LANES), split, row, 0);
}

// Adds TILE_DEPTH inputs to the sums. Between the tiles' products, so that the vectors work beside them, it splits the
// weights at `next` and fetches four lines from every other row at `upcoming`.
INLINE void add_step(const Split *weights, const Split *columns, int64_t steps, const float *next, Split *next_weights,
                     const float *upcoming, const int64_t inputs, const int blocks) {
    UNROLLED for (int piece = 0; piece < PIECES; piece++) LOAD_TILE(WEIGHT_TILES + piece, weights->tiles[piece]);
    int done = 0;
    UNROLLED for (int b = 0; b < blocks; b++)
        UNROLLED for (int column_piece = 0; column_piece < PIECES; column_piece++) {
            STREAM_TILE(COLUMN_TILE, columns[b * steps].tiles[column_piece]);
            UNROLLED for (int piece = 0; piece < PIECES; piece++) {
                if (piece + column_piece > LOW) continue;
                ADD_PRODUCT(b, WEIGHT_TILES + piece, COLUMN_TILE);
                UNROLLED for (int row = 0; row < LANES; row++) {
                    if (row * TILE_PRODUCTS * blocks / LANES != done) continue;
                    const float *lines = upcoming + row % 8 * 2 * inputs + row / 8 * 2 * LINE;
                    __builtin_prefetch(lines, 0, 2), __builtin_prefetch(lines + LINE, 0, 2);
                    split_row(next, inputs, row, next_weights);
                }
                done++;
            }
        }
}

INLINE void multiply_panel(const Product *product, const Split *splits, int64_t output, int64_t block,
                           const float *upcoming, const int64_t inputs, const int blocks) {
    const int64_t steps = product->depth / TILE_DEPTH, halfway = PARTS(steps, 2);
    const float *weight = product->weight + output * inputs;
    Split weights[2];  // One is multiplied while the other is written.
    for (int row = 0; row < LANES; row++) split_row(weight, inputs, row, weights);
    Floats *out = product->out + block * product->outputs + output, sums[LANES];
    UNROLLED for (int b = 0; b < blocks; b++) ZERO_TILE(b);
    for (int64_t step = 0; step < steps; step++) {
        if (step < LANES)
            UNROLLED for (int b = 0; b < blocks; b++) __builtin_prefetch(out + b * product->outputs + step, 1, 3);
        // The even rows, then the odd ones: memory is faster in eight streams than in one.
        const float *fetched = upcoming + (step < halfway ? step * 4 * LINE : inputs + (step - halfway) * 4 * LINE);
        const float *next = weight + MIN(step + 1, steps - 1) * TILE_DEPTH;
        add_step(&weights[step % 2], splits + block * steps + step, steps, next, &weights[(step + 1) % 2], fetched,
                 inputs, blocks);
    }
    UNROLLED for (int b = 0; b < blocks; b++, out += product->outputs) {
        STORE_TILE(b, product->adds ? sums : out);
        for (int n = 0; product->adds && n < LANES; n++) out[n] += sums[n];
    }
}

// LANES outputs of every block, while the strip `step` further on is fetched.
INLINE void multiply_tiled_strip(const Product *product, const Split *splits, int64_t output, int step,
                                 const int64_t inputs) {
    const float *upcoming = product->weight + (output + step * LANES) * inputs;
    for (int64_t block = 0; block < product->blocks; block += TILED_PANEL)
        UNROLLED for (int blocks = 1; blocks <= TILED_PANEL; blocks++)
            if (blocks == MIN(product->blocks - block, TILED_PANEL))
                multiply_panel(product, splits, output, block, upcoming, inputs, blocks);
}
