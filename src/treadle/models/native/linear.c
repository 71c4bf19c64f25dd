// rows @ weight.T for few rows. Compiled for one number of INPUTS, a multiple of 16.
//
// A BLAS first copies the weight into its own layout, which for few rows takes as long as the arithmetic. Here the
// rows are copied instead, transposed, and the weight is read once, where it lies, while its next part is fetched.
#include <omp.h>
#include <stdlib.h>

#include "vectors.h"

// The sums of a tile of outputs by a panel of rows fill the registers, of which AVX2 has half as many.
#define PANEL_VECTORS (LANES / 4)
#define PANEL_ROWS (PANEL_VECTORS * LANES)
#define STRIP 16
#define STEP 8

// Gives packed[input][vector], with zeros for the rows that are missing.
static void pack(const float *rows, int64_t count, Floats *packed) {
    int64_t vectors = (count + LANES - 1) / LANES;
    for (int64_t v = 0; v < vectors; v++)
        for (int64_t k = 0; k < INPUTS; k += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                square[i] = v * LANES + i < count ? VECTOR_AT(rows + (v * LANES + i) * INPUTS + k) : (Floats){0};
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) packed[(k + i) * vectors + v] = square[i];
        }
}

INLINE void multiply_tile(const Floats *packed, const float *weight, const float *upcoming,
                          Floats results[][PANEL_VECTORS], const int outputs, const int vectors) {
    Floats sums[STRIP][PANEL_VECTORS];
    UNROLLED for (int n = 0; n < outputs; n++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[n][v] = (Floats){0};
    for (const float *end = weight + INPUTS; weight < end; weight += STEP) {
        UNROLLED for (int at = 0; at < STEP * outputs; at += LINE) __builtin_prefetch(upcoming + at, 0, 2);
        UNROLLED for (int k = 0; k < STEP; k++)
            UNROLLED for (int n = 0; n < outputs; n++)
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[n][v] += weight[n * INPUTS + k] * packed[k * vectors + v];
        packed += STEP * vectors;
        upcoming += STEP * outputs;
    }
    UNROLLED for (int n = 0; n < outputs; n++)
        UNROLLED for (int v = 0; v < vectors; v++) results[n][v] = sums[n][v];
}

INLINE void multiply_strip(const Floats *packed, const float *weight, const float *upcoming,
                           Floats results[STRIP][PANEL_VECTORS], const int vectors) {
    const int tile = vectors < PANEL_VECTORS ? 8 : 6, whole = STRIP - STRIP % tile;
    _Pragma("GCC unroll 1") for (int n = 0; n < whole; n += tile)
        multiply_tile(packed, weight + n * INPUTS, upcoming + n * INPUTS, results + n, tile, vectors);
    if (whole < STRIP)
        multiply_tile(packed, weight + whole * INPUTS, upcoming + whole * INPUTS, results + whole, STRIP % tile, vectors);
}

static void unpack(Floats results[STRIP][PANEL_VECTORS], int64_t count, float *out, int64_t outputs) {
    for (int64_t v = 0; v * LANES < count; v++)
        for (int n = 0; n < STRIP; n += LANES) {
            Floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = results[n + i][v];
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                if (v * LANES + i < count) VECTOR_AT(out + (v * LANES + i) * outputs + n) = square[i];
        }
}

static void multiply(const Floats *packed, const float *strip, const float *upcoming, int64_t count, float *out,
                     int64_t outputs) {
    Floats results[STRIP][PANEL_VECTORS];
    UNROLLED for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++)
        if (vectors == (count + LANES - 1) / LANES) multiply_strip(packed, strip, upcoming, results, vectors);
    unpack(results, count, out, outputs);
}

// Several weights may take the same rows, which are then packed once. Each one's outputs are a multiple of 16.
typedef struct {
    const float *weight;
    float *out;
    int64_t outputs;
} Product;

// Strips are numbered through all the products. Gives a strip's product, and leaves in `n` its first output there.
INLINE const Product *find_strip(const Product *products, int64_t strip, int64_t *n) {
    for (*n = strip * STRIP; *n >= products->outputs; products++) *n -= products->outputs;
    return products;
}

int linear(const float *rows, int64_t count, const Product *products, int64_t product_count, int64_t threads) {
    int64_t strips = 0;
    for (int64_t i = 0; i < product_count; i++) strips += products[i].outputs / STRIP;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        int64_t first = strips * omp_get_thread_num() / omp_get_num_threads(), n;
        int64_t end = strips * (omp_get_thread_num() + 1) / omp_get_num_threads();
        const Product *product = find_strip(products, first, &n);
        // Each thread's own copy stays in its own cache, and none waits for another.
        Floats *packed = aligned_alloc(sizeof(Floats), (count + LANES - 1) / LANES * INPUTS * sizeof(Floats));
        failed = !packed;
        for (int64_t row = 0; packed && row < count; row += PANEL_ROWS)
            pack(rows + row * INPUTS, MIN(count - row, PANEL_ROWS), packed + row / LANES * INPUTS);

        for (int64_t strip = first; packed && strip < end; strip++) {
            const float *weight = product->weight + n * INPUTS;
            float *out = product->out + n;
            int64_t outputs = product->outputs;
            product = find_strip(products, MIN(strip + 1, end - 1), &n);
            for (int64_t row = 0; row < count; row += PANEL_ROWS)
                multiply(packed + row / LANES * INPUTS, weight, product->weight + n * INPUTS,
                         MIN(count - row, PANEL_ROWS), out + row * outputs, outputs);
        }
        free(packed);
    }
    return failed;
}
