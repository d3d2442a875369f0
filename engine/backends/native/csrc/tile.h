/* The inner loop of every product: one panel of weights times a tile, which is a few rows of inputs.
 *
 * Each output's sum runs over the inputs in order, so it does not depend on the tile's size.
 * A tile's inputs lie as [groups][rows], each a float[GROUP], or an IntegerGroup if the weights are integers.
 */
#pragma once

#include "panels.h"
#include "rounded_inputs.h"

enum { MAX_TILE_ROWS = 48 };

INLINE int64_t group_bytes(Format format) { return is_integer(format) ? sizeof(IntegerGroup) : GROUP * sizeof(float); }
INLINE int64_t max_tile_rows(Format format) { return is_integer(format) ? MAX_TILE_ROWS : FLOAT_TILE_ROWS; }

/* Memory must stay busy during the arithmetic. So for each cache line that a tile reads, it asks for a later one. */
typedef struct {
    uintptr_t address;
    uintptr_t stride; /* Less than a line, where several tiles share the fetching. */
} Prefetcher;

/* Floats are read in a tight loop, for which the CPU itself brings lines from the second cache into the first. */
INLINE void prefetch_lines(Format format, Prefetcher *prefetcher, int64_t lines) {
    UNROLLED (int64_t i = 0; i < lines; i++) {
        if (is_integer(format)) __builtin_prefetch((const void *)prefetcher->address, 0, 3);
        else __builtin_prefetch((const void *)prefetcher->address, 0, 2);
        prefetcher->address += prefetcher->stride;
    }
}

/* One panel and one tile. */
typedef struct {
    const uint8_t *panel;
    int64_t blocks;
    const void *x;
    int64_t rows;
    vec (*sums)[PANEL_VECTORS]; /* [rows]: receives the result. */
    Prefetcher prefetcher;
    int64_t prefetch_advance; /* The prefetcher moves on by so many bytes for each group. */
} TileWork;

/* ---- Floats ---- */

/* Add one group's products to the sums. */
INLINE void add_float_group(Format format, int rows, const uint8_t *block, const float *x, vec sums[][PANEL_VECTORS],
                            Prefetcher *prefetcher) {
    ROLLED (const float *end = x + GROUP; x < end; x += step_inputs(format)) {
        prefetch_lines(format, prefetcher, ceil_div(step_bytes(format), CACHE_LINE));
        FloatStep step;
        begin_step(format, block, &step);
        UNROLLED (int k = 0; k < step_inputs(format); k++) {
            /* Load one input's weights once, and use them for every row. */
            vec weights[PANEL_VECTORS];
            UNROLLED (int v = 0; v < PANEL_VECTORS; v++) weights[v] = load_floats(format, &step, k, v);
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                    sums[r][v] = multiply_add(weights[v], splat(x[r * GROUP + k]), sums[r][v]);
        }
        block += step_bytes(format);
    }
}

/* The sums of all the tile's `rows` rows stay in registers. */
INLINE void multiply_floats(Format format, int rows, TileWork work) {
    const float *x = work.x;
    vec sums[FLOAT_TILE_ROWS][PANEL_VECTORS];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = splat(0);
    for (; work.blocks; work.blocks--) {
        Prefetcher ahead = work.prefetcher;
        add_float_group(format, rows, work.panel, x, sums, &ahead);
        work.prefetcher.address += work.prefetch_advance;
        work.panel += panel_block_bytes(format);
        x += rows * GROUP;
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++) work.sums[r][v] = sums[r][v];
}

/* ---- Integers ----
 *
 * A tile goes through each group in batches of rows, whose integer dot products fill the registers, while the float
 * sums wait in memory. The first batch unpacks the group's weights as it goes, and the others use them again. So a tile
 * may have many rows, and each further one costs the same.
 */

/* The most rows in a batch, if it is the tile's only one, and if it is not. */
INLINE int lone_batch_rows(Format format) { return LONE_BATCH_ROWS / spans_in_group(format); }
INLINE int batch_rows(Format format) { return BATCH_ROWS / spans_in_group(format); }

/* An offset costs a multiplication for each row. INT4 can do without: counted in quarters, its codes less their zero
 * point are still integers, and fit in a byte. Their sums need more than 16 bits, though. */
INLINE int folds_zero_point(Format format) { return format == INT4 && !SHORT_SUMS; }

INLINE int needs_offset(Format format) { return !TRAITS[format].symmetric && !folds_zero_point(format); }

/* How much higher the bytes that a product multiplies are than the integers that it wants. */
INLINE int product_centre(Format format) {
    if (folds_zero_point(format)) return INT4_MAX_QUARTERS;
    return TRAITS[format].code_bits == 8 ? DOT_BYTES_OFFSET : TRAITS[format].centre;
}

/* What those integers mean. */
INLINE Scaling product_scaling(Format format, const uint8_t *block, int span, int vector) {
    Scaling scaling = load_scaling(format, block, span, vector);
    if (folds_zero_point(format)) scaling.scale *= 0.25f;
    if (TRAITS[format].centre) scaling.offset += scaling.scale * (float)TRAITS[format].centre;
    return scaling;
}

/* The bytes that a product multiplies. */
INLINE uvec product_codes(Format format, const uint8_t *block, int group, int quad, int vector) {
    if (!folds_zero_point(format)) return load_codes(format, block, group, quad, vector);
    const uvec unit = group_units(format, block, group)[quad % 4 * PANEL_VECTORS + vector];
    const uvec quarters = (quad < 4 ? unit << 2 : unit >> 2) & in_each_byte(4 * 15);
    return quarters + in_all_bytes(INT4_MAX_QUARTERS - int4_quarters(load_factor(block, 0, vector)));
}

/* One group of a panel's weights: where it lies, and what the first batch unpacks. */
typedef struct {
    const uint8_t *block;
    int group;
    Prefetcher prefetcher;
    uvec codes[QUADS][PANEL_VECTORS];
    Scaling scalings[MAX_SPANS_IN_GROUP][PANEL_VECTORS];
} GroupWeights;

typedef enum { FIRST_BATCH, LATER_BATCH } BatchOrder;

typedef ivec RowDots[MAX_SPANS_IN_GROUP][PANEL_VECTORS];

/* Multiply the weights' codes with the inputs' bytes, which is exact. */
INLINE void dot_batch(Format format, BatchOrder order, int rows, GroupWeights *weights, const IntegerGroup *x,
                      RowDots dots[]) {
    const int bytes = TRAITS[format].code_bits == 8;
    const int lines = ceil_div(panel_block_bytes(format), groups_in_block(format) * CACHE_LINE);
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int span = 0; span < spans_in_group(format); span++)
            UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                dots[r][span][v] = (ivec)((uvec){0} + (product_centre(format) ? x[r].starts[span] : 0));
    UNROLLED (int step = 0; step < QUADS; step++) {
        /* With short codes, the group's halves take turns, since they either share their units or are two spans. */
        const int quad = bytes ? step : step % 2 * QUADS / 2 + step / 2;
        const int span = quad * spans_in_group(format) / QUADS;
        uvec *codes = weights->codes[quad];
        if (order == FIRST_BATCH) {
            prefetch_lines(format, &weights->prefetcher, lines * (step + 1) / QUADS - lines * step / QUADS);
            UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                codes[v] = product_codes(format, weights->block, weights->group, quad, v);
        }
        UNROLLED (int r = 0; r < rows; r++) {
            const uvec inputs = (uvec){0} + x[r].quads[quad];
            UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                if (bytes) dots[r][span][v] = dot_bytes(dots[r][span][v], codes[v], inputs);
                else dots[r][span][v] = dot_codes(dots[r][span][v], codes[v], inputs);
        }
    }
}

/* Apply the weights' scales and their offset to the dot products, and then the inputs' scale. */
INLINE void scale_batch(Format format, BatchOrder order, int rows, GroupWeights *weights, const IntegerGroup *x,
                        RowDots dots[], vec sums[][PANEL_VECTORS]) {
    const int spans = spans_in_group(format);
    UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        if (order == FIRST_BATCH) {
            UNROLLED (int span = 0; span < spans; span++)
                weights->scalings[span][v] = product_scaling(format, weights->block, weights->group * spans + span, v);
        }
        UNROLLED (int r = 0; r < rows; r++) {
            vec total = {0};
            UNROLLED (int span = 0; span < spans; span++) {
                const ivec dot = TRAITS[format].code_bits == 8 ? dots[r][span][v] : widen_sums(dots[r][span][v]);
                const vec scale = weights->scalings[span][v].scale;
                total = span == 0 ? to_float(dot) * scale : multiply_add(to_float(dot), scale, total);
            }
            if (needs_offset(format)) total = multiply_add(weights->scalings[0][v].offset, splat(x[r].sum), total);
            sums[r][v] = multiply_add(total, splat(x[r].scale), sums[r][v]);
        }
    }
}

/* Add one group's products to the sums of one batch. */
INLINE void add_batch(Format format, BatchOrder order, int rows, GroupWeights *weights, const IntegerGroup *x,
                      vec sums[][PANEL_VECTORS]) {
    /* With their address hidden, the compiler can't keep copies of the sums in registers that the dots need. */
    __asm__ volatile("" : "+r"(sums));
    RowDots dots[LONE_BATCH_ROWS];
    dot_batch(format, order, rows, weights, x, dots);
    scale_batch(format, order, rows, weights, x, dots, sums);
}

/* The first batch has `first_rows` of the tile's `rows` rows, and any others are full. */
INLINE void multiply_integers(Format format, int first_rows, int64_t rows, TileWork work) {
    const IntegerGroup *x = work.x;
    memset(work.sums, 0, rows * sizeof *work.sums);
    for (; work.blocks; work.blocks--) {
        ROLLED (int group = 0; group < groups_in_block(format); group++) {
            GroupWeights weights;
            weights.block = work.panel;
            weights.group = group;
            weights.prefetcher = work.prefetcher;
            add_batch(format, FIRST_BATCH, first_rows, &weights, x, work.sums);
            ROLLED (int64_t r = first_rows; r < rows; r += batch_rows(format))
                add_batch(format, LATER_BATCH, batch_rows(format), &weights, x + r, work.sums + r);
            work.prefetcher.address += work.prefetch_advance;
            x += rows;
        }
        work.panel += panel_block_bytes(format);
    }
}

/* ---- Either ---- */

/* The inner loops are compiled for each number of rows that they hold in registers. This does the work if it starts
 * with `count` such rows, which is true of exactly one count from 1 to 12. */
INLINE void multiply_tile_if(Format format, int count, const TileWork *work) {
    if (!is_integer(format)) {
        if (count <= FLOAT_TILE_ROWS && work->rows == count) multiply_floats(format, count, *work);
    } else if (work->rows <= lone_batch_rows(format)) {
        if (count <= lone_batch_rows(format) && work->rows == count) multiply_integers(format, count, count, *work);
    } else if (count <= batch_rows(format) && (work->rows - count) % batch_rows(format) == 0) {
        multiply_integers(format, count, work->rows, *work);
    }
}
