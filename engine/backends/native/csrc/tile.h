/* The inner loop of every product: one panel of weights times a tile, which is a few rows of inputs.
 *
 * Each output's sum stays in a register and runs over the inputs in order, so it does not depend on the tile's size.
 * A tile's inputs lie as [groups][rows], each a float[GROUP], or an IntegerGroup if the weights are integers.
 */
#pragma once

#include "panels.h"

/* A group of one row's inputs, rounded to 8 bits. */
typedef struct {
    uint32_t quads[QUADS]; /* Four signed bytes each. */
    float scale;           /* An input is its byte times this. */
    float sum;             /* The sum of the inputs, which is what a block's offset is multiplied with. */
    int32_t correction;    /* Takes back what DOT_BYTES_OFFSET adds to a dot product. */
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

/* Add one group's products to the sums, for weights that are floats. */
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

/* Add one group's products to the sums, for weights that are integers. `group` is counted within the block. */
INLINE void add_integer_group(Format format, int rows, const uint8_t *block, int group, const IntegerGroup *x,
                              vec sums[][PANEL_VECTORS], Prefetcher *prefetcher) {
    const int nibbles = TRAITS[format].arithmetic == NIBBLES;
    ivec dots[INTEGER_TILE_ROWS][PANEL_VECTORS];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
            dots[r][v] = (ivec){0} + (!nibbles && DOT_BYTES_OFFSET != 0 ? x[r].correction : 0);

    /* Multiply the weights' codes with the inputs' bytes, which is exact. The first line fetched is for the headers. */
    prefetch_lines(prefetcher, 1);
    const int quads = quads_in_part(format);
    EACH_DOT (int quad = 0; quad < quads; quad++) {
        prefetch_lines(prefetcher, PANEL_VECTORS * sizeof(uvec) / CACHE_LINE);
        UNROLLED (int part = 0; part < code_parts(format); part++) {
            uvec codes[PANEL_VECTORS];
            UNROLLED (int v = 0; v < PANEL_VECTORS; v++) codes[v] = load_codes(format, block, group, part, quad, v);
            UNROLLED (int r = 0; r < rows; r++) {
                const uvec inputs = (uvec){0} + x[r].quads[quad + quads * part];
                UNROLLED (int v = 0; v < PANEL_VECTORS; v++)
                    if (nibbles) dots[r][v] = dot_nibbles(dots[r][v], codes[v], inputs);
                    else dots[r][v] = dot_bytes(dots[r][v], codes[v], inputs);
            }
        }
    }

    /* Scale the dot products to floats, and add the weights' offset times the inputs' sum. */
    UNROLLED (int v = 0; v < PANEL_VECTORS; v++) {
        const Scaling scaling = load_scaling(format, block, group, v);
        UNROLLED (int r = 0; r < rows; r++) {
            const vec dot = to_float(nibbles ? widen_nibble_sums(dots[r][v]) : dots[r][v]);
            sums[r][v] = multiply_add(dot, scaling.scale * x[r].scale, sums[r][v]);
            if (TRAITS[format].has_offset) sums[r][v] = multiply_add(scaling.offset, splat(x[r].sum), sums[r][v]);
        }
    }
}

/* Multiply a panel of `blocks` blocks with a tile of `rows` rows, giving `out` [rows][PANEL_VECTORS]. The prefetcher
 * moves on by `prefetch_advance` bytes for each group. */
INLINE void multiply_tile(Format format, int rows, const uint8_t *panel, int64_t blocks, const uint8_t *x,
                          vec out[][PANEL_VECTORS], Prefetcher prefetcher, int64_t prefetch_advance) {
    vec sums[FLOAT_TILE_ROWS][PANEL_VECTORS];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = splat(0);
    for (; blocks; blocks--) {
        for (int group = 0; group < groups_in_block(format); group++) {
            Prefetcher ahead = prefetcher;
            if (is_integer(format))
                add_integer_group(format, rows, panel, group, (const IntegerGroup *)x, sums, &ahead);
            else add_float_group(format, rows, panel, (const float *)x, sums, &ahead);
            prefetcher.address += prefetch_advance;
            x += rows * group_bytes(format);
        }
        panel += panel_block_bytes(format);
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++) out[r][v] = sums[r][v];
}
