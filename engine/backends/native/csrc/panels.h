/* How a matrix lies in memory: in the order in which a product reads it.
 *
 * A panel has PANEL rows of the matrix, one in each lane of WIDE vectors, so no sum crosses lanes. It is a series of
 * groups, each with one block of every row: first the blocks' units, as [unit][PANEL], and then their headers, as
 * [PANEL]. A unit is one float, or four bytes of integers. A panel in BF12 ends with a trailer.
 */
#pragma once

#include "engine.h"
#include "squeeze.h"

INLINE int is_integer(Format format) { return format >= Q8_0; }
INLINE int64_t header_bytes(Format format) { return is_integer(format) ? 2 : 0; }
INLINE int64_t unit_bytes(Format format) { return format == F32 || is_integer(format) ? 4 : 2; }

INLINE int64_t block_units(Format format) {
    if (is_integer(format)) return format == Q8_0 ? 8 : 4;
    return format == BF12 ? GROUP / 4 * 3 : GROUP;
}

INLINE int64_t block_bytes(Format format) { return header_bytes(format) + block_units(format) * unit_bytes(format); }

/* In a gated matrix, the vectors are gates and values by turns. */
INLINE int64_t panel_outputs(const Projection *p) { return p->gated ? PANEL / 2 : PANEL; }
INLINE int64_t panel_count(const Projection *p) { return pieces_of(p->outputs, panel_outputs(p)); }
INLINE int64_t group_count(const Projection *p) { return pieces_of(p->inputs, GROUP); }
INLINE int64_t groups_bytes(const Projection *p) { return group_count(p) * PANEL * block_bytes(p->format); }

INLINE int64_t panel_bytes(const Projection *p) {
    return groups_bytes(p) + (p->format == BF12 ? round_up(sizeof(Trailer) + p->strays * sizeof(Stray), LINE) : 0);
}

INLINE uint8_t *panel_at(const Projection *p, int64_t matrix, int64_t panel) {
    return p->panels + (matrix * panel_count(p) + panel) * panel_bytes(p);
}

/* Two vectors of bf16 share their words, so that a shift and a mask widen them. From a place among PANEL rows to one
 * among PANEL units, and back. */
INLINE int64_t paired(int64_t row) { return row / (2 * LANES) * 2 * LANES + row % LANES * 2 + row / LANES % 2; }
INLINE int64_t unpaired(int64_t unit) { return unit / (2 * LANES) * 2 * LANES + unit % 2 * LANES + unit / 2 % LANES; }

/* An integer weight is scale * (its code - zero). INT4's header is a float with 5 bits each of exponent and fraction,
 * and then the zero point in quarters. */
enum { INT4_LEAST_EXPONENT = 103 };

INLINE vec header_scale(Format format, hvec header) {
    if (format != INT4) return from_half(header);
    return (vec)((__builtin_convertvector(header, uvec) >> 6 << 18) + (INT4_LEAST_EXPONENT << 23));
}

INLINE vec header_zero(Format format, hvec header) {
    if (format != INT4) return splat(format == Q4_0 ? 8 : 0);
    return to_float(__builtin_convertvector(header, ivec) & 63) * 0.25f;
}

/* [inputs] of the first matrix, in fp32. */
void read_row(const Projection *p, int64_t row, float *weights);
