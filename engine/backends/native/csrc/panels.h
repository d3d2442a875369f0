/* How a matrix lies in memory, which is the order in which a product reads it.
 *
 * The matrix is cut into panels of PANEL_WIDTH rows. Each row has a lane of its own in one of PANEL_VECTORS vectors, so
 * no sum ever crosses lanes. A panel is a series of panel blocks, which `formats.h` describes, and in BF12 it ends with
 * a trailer. In a gated matrix, a panel's vectors hold gates and values by turns. Experts' matrices follow each other.
 */
#pragma once

#include "codes.h"

INLINE int64_t panel_outputs(const Projection *projection) { return projection->gated ? PANEL_WIDTH / 2 : PANEL_WIDTH; }

/* The number of panels in one matrix. */
INLINE int64_t panel_count(const Projection *projection) {
    return ceil_div(projection->outputs, panel_outputs(projection));
}

/* The number of blocks in one row. The last may be padded. */
INLINE int64_t block_count(const Projection *projection) {
    /* Block sizes are powers of two, and a shift is quicker than a division. */
    const int size = TRAITS[projection->format].block_size;
    return (projection->inputs + size - 1) >> __builtin_ctz(size);
}

INLINE int64_t group_count(const Projection *projection) {
    return block_count(projection) * groups_in_block(projection->format);
}

/* The bytes of a panel that come before its trailer. */
INLINE int64_t trailer_start(const Projection *projection) {
    return block_count(projection) * panel_block_bytes(projection->format);
}

INLINE int64_t panel_bytes(const Projection *projection) {
    if (projection->format != BF12) return trailer_start(projection);
    const int64_t trailer_bytes = sizeof(Trailer) + projection->max_outliers * sizeof(Outlier);
    return trailer_start(projection) + round_up(trailer_bytes, CACHE_LINE);
}

INLINE uint8_t *panel_at(const Projection *projection, int64_t matrix, int64_t panel) {
    return projection->panels + (matrix * panel_count(projection) + panel) * panel_bytes(projection);
}

/* Decode one row of the first matrix into `weights` [inputs]. */
void read_row(const Projection *projection, int64_t row, float *weights);
