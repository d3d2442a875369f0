/* The inner loop of every product: one panel of weights times a tile, which is a few rows of inputs.
 *
 * Each output's sum runs over the inputs in order, so it does not depend on the tile's size.
 * A tile's inputs lie as [groups][rows], each a float[GROUP], or an IntegerGroup if the weights are integers.
 */
#pragma once

#include "panels.h"

/* A group of one row's inputs, rounded to 8 bits. */
typedef struct {
    uint32_t quads[QUADS]; /* Four signed bytes each. */
    float scale;           /* An input is its byte times this. */
    float sum;             /* The sum of the inputs, which is what a block's offset is multiplied with. */
    uint32_t starts[2];    /* What each span's dot product starts from, which subtracts `product_centre`. */
} IntegerGroup;

INLINE int64_t group_bytes(Format format) { return is_integer(format) ? sizeof(IntegerGroup) : GROUP * sizeof(float); }
INLINE int64_t max_tile_rows(Format format) { return is_integer(format) ? INTEGER_TILE_ROWS : FLOAT_TILE_ROWS; }

/* Memory must stay busy during the arithmetic. So for each cache line that a tile reads, it asks for a later one. */
typedef struct {
    uintptr_t address;
    uintptr_t stride; /* Less than a line, where several tiles share the fetching. */
} Prefetcher;

INLINE void prefetch_lines(Prefetcher *prefetcher, int64_t lines) {
    UNROLLED (int64_t i = 0; i < lines; i++) {
        __builtin_prefetch((const void *)prefetcher->address, 0, 2);
        prefetcher->address += prefetcher->stride;
    }
}

/* ---- Floats ---- */

/* Add one group's products to the sums. */
INLINE void add_float_group(Format format, int rows, const uint8_t *block, const float *x, vec sums[][PANEL_VECTORS],
                            Prefetcher *prefetcher) {
    ROLLED (const float *end = x + GROUP; x < end; x += step_inputs(format)) {
        prefetch_lines(prefetcher, ceil_div(step_bytes(format), CACHE_LINE));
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

/* The sums stay in registers throughout. */
INLINE void multiply_floats(Format format, int rows, const uint8_t *panel, int64_t blocks, const float *x,
                            vec out[][PANEL_VECTORS], Prefetcher prefetcher, int64_t prefetch_advance) {
    vec sums[FLOAT_TILE_ROWS][PANEL_VECTORS];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = splat(0);
    for (; blocks; blocks--) {
        Prefetcher ahead = prefetcher;
        add_float_group(format, rows, panel, x, sums, &ahead);
        prefetcher.address += prefetch_advance;
        x += rows * GROUP;
        panel += panel_block_bytes(format);
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++) out[r][v] = sums[r][v];
}

/* ---- Integers ----
 *
 * The registers hold one span's integer dot products, and the float sums wait in memory. So a tile has twice the rows
 * that it could have with both in registers, and all of them share the work of unpacking the codes.
 */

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

/* Multiply the codes of a block's span with the inputs' bytes, which is exact. */
INLINE void dot_span(Format format, int rows, const uint8_t *block, int span, const IntegerGroup *x,
                     ivec dots[][PANEL_VECTORS], Prefetcher *prefetcher) {
    const int half = span % spans_in_group(format);
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
            dots[r][v] = (ivec)((uvec){0} + (product_centre(format) ? x[r].starts[half] : 0));
    uvec lifts[PANEL_VECTORS];
    UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
        lifts[v] = (INT4_MAX_QUARTERS - int4_quarters(load_field(block, 0, v))) * in_each_byte(1);

    const int steps = steps_in_span(format);
    const int lines = ceil_div(panel_block_bytes(format), spans_in_block(format) * CACHE_LINE);
    const uvec *units = span_units(format, block, span);
    prefetch_lines(prefetcher, lines % steps);
    EACH_DOT (int step = 0; step < steps; step++) {
        prefetch_lines(prefetcher, lines / steps);
        UNROLLED (int quad = 0; quad < quads_in_step(format); quad++) {
            uvec codes[PANEL_VECTORS];
            UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
                codes[v] = load_codes(format, units, step, quad, v);
                if (folds_zero_point(format)) codes[v] = 4 * codes[v] + lifts[v];
            }
            UNROLLED (int r = 0; r < rows; r++) {
                const uvec inputs = (uvec){0} + x[r].quads[half * QUADS / 2 + quad_in_span(format, step, quad)];
                UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                    if (TRAITS[format].code_bits == 8) dots[r][v] = dot_bytes(dots[r][v], codes[v], inputs);
                    else dots[r][v] = dot_codes(dots[r][v], codes[v], inputs);
            }
        }
    }
}

/* Scale a span's dot products to floats, and add them and the weights' offset times the inputs' sum to the sums. */
INLINE void add_span(Format format, int rows, const uint8_t *block, int span, const IntegerGroup *x,
                     ivec dots[][PANEL_VECTORS], vec sums[][PANEL_VECTORS]) {
    /* With their address hidden, the compiler can't keep copies of the sums in registers that the dots need. */
    __asm__ volatile("" : "+r"(sums));
    UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        const Scaling scaling = product_scaling(format, block, span, v);
        UNROLLED (int r = 0; r < rows; r++) {
            const vec dot = to_float(TRAITS[format].code_bits == 8 ? dots[r][v] : widen_sums(dots[r][v]));
            vec sum = multiply_add(dot, scaling.scale * x[r].scale, sums[r][v]);
            if (needs_offset(format)) sum = multiply_add(scaling.offset, splat(x[r].sum), sum);
            sums[r][v] = sum;
        }
    }
}

INLINE void multiply_integers(Format format, int rows, const uint8_t *panel, int64_t blocks, const IntegerGroup *x,
                              vec sums[][PANEL_VECTORS], Prefetcher prefetcher, int64_t prefetch_advance) {
    memset(sums, 0, rows * sizeof *sums);
    for (; blocks; blocks--) {
        ROLLED (int group = 0; group < groups_in_block(format); group++) {
            Prefetcher ahead = prefetcher;
            ROLLED (int half = 0; half < spans_in_group(format); half++) {
                const int span = group * spans_in_group(format) + half;
                ivec dots[INTEGER_TILE_ROWS][PANEL_VECTORS];
                dot_span(format, rows, panel, span, x, dots, &ahead);
                add_span(format, rows, panel, span, x, dots, sums);
            }
            prefetcher.address += prefetch_advance;
            x += rows;
        }
        panel += panel_block_bytes(format);
    }
}

/* ---- Either ---- */

/* Multiply a panel of `blocks` blocks with a tile of `rows` rows, giving `out` [rows][PANEL_VECTORS]. The prefetcher
 * moves on by `prefetch_advance` bytes for each group. */
INLINE void multiply_tile(Format format, int rows, const uint8_t *panel, int64_t blocks, const void *x,
                          vec out[][PANEL_VECTORS], Prefetcher prefetcher, int64_t prefetch_advance) {
    if (is_integer(format)) multiply_integers(format, rows, panel, blocks, x, out, prefetcher, prefetch_advance);
    else multiply_floats(format, rows, panel, blocks, x, out, prefetcher, prefetch_advance);
}
