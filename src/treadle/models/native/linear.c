// rows @ weight.T for few rows. Compiled for one number of INPUTS.
#include <omp.h>
#include <stdlib.h>

#include "columns.h"
#define IS_TILED (TILES && INPUTS % 32 == 0)
#if IS_TILED
#include "tiled_columns.h"
#define OWN_WIDTH (INPUTS + BAND + SPLIT_VECTORS(INPUTS))
#else
#define OWN_WIDTH (INPUTS + BAND)
#endif

#define BAND (8 * STRIP)  // Outputs that are turned back into rows at once: whole strips, and whole vectors.
#define MOST_CACHED (1 << 18)  // Floats. More would not stay in a core's own cache.

int linear(const float *rows, int64_t count, const float *weight, float *out, int64_t outputs, int64_t threads) {
    const int64_t blocks = PARTS(count, LANES);
    Floats *memory = aligned_alloc(sizeof(Floats), threads * blocks * OWN_WIDTH * sizeof(Floats));
    if (!memory) return 1;
    // With AVX2, each store would fill only half a line.
    const int can_stream = LANES == LINE && (uintptr_t)out % sizeof(Floats) == 0;
    const int streams = can_stream && count * outputs > threads * MOST_CACHED;
#pragma omp parallel num_threads(threads)
    {
        // Each thread's own copy stays in its own cache, and none waits for another.
        Floats *columns = memory + omp_get_thread_num() * blocks * OWN_WIDTH, *sums = columns + blocks * INPUTS;
        for (int64_t b = 0; b < blocks; b++)
            to_columns(rows + b * LANES * INPUTS, count - b * LANES, INPUTS, columns + b * INPUTS);
#if IS_TILED
        Split *splits = (Split *)(sums + blocks * BAND);
        split_columns(columns, blocks, INPUTS, INPUTS, splits);
        claim_tiles();
#endif
#pragma omp for schedule(dynamic, PARTS(outputs, 32 * BAND * threads)) nowait
        for (int64_t first = 0; first < outputs; first += BAND) {
            const Product band = {columns, weight + first * INPUTS, sums, blocks, INPUTS, MIN(BAND, outputs - first)};
#if IS_TILED
            for (int64_t n = 0; n < band.outputs; n += LANES) multiply_tiled_strip(&band, splits, n, 1, INPUTS);
#else
            for (int64_t n = 0; n < band.outputs; n += STRIP) multiply_strip(&band, n, 1, INPUTS);
#endif
            for (int64_t b = 0; b < blocks; b++)
                to_rows(sums + b * band.outputs, count - b * LANES, band.outputs,
                        out + b * LANES * outputs + first, outputs, streams);
        }
        end_streaming();
#if IS_TILED
        release_tiles();
#endif
    }
    free(memory);
    return 0;
}
