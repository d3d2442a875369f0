/* The weight formats: one table of their traits, and the loaders through which all other files read weights.
 *
 * A format cuts each row of a matrix into blocks. A block is a header, which may be empty, and then some units. A unit
 * is what one lane of a vector reads: one float, or four bytes of integer codes.
 *
 * A loader reads a panel block, which interleaves one block of each of PANEL_WIDTH rows. It has first the units, as
 * [unit][PANEL_WIDTH], and then the headers, as [PANEL_WIDTH]. So one load gives the same unit of LANES rows.
 *
 * `engine/model/weight_formats.py` has the same table, and docs/native.md says how to add a format.
 */
#pragma once

#include "bf12.h"
#include "weights.h"

/* How a product multiplies a format's weights. With integers, a weight is scale * code + offset. */
typedef enum {
    FLOATS,       /* `load_floats` gives the weights. */
    SIGNED_BYTES, /* `load_codes` gives codes from -128 to 127, and `load_scaling` their meaning. */
    NIBBLES,      /* Likewise, but the codes are from 0 to 15, which some CPUs multiply faster. */
} Arithmetic;

typedef struct {
    Arithmetic arithmetic;
    int block_size; /* The number of weights in a block: GROUP, or for integers any multiple of it. */
    int block_bytes;
    int header_bytes;
    int unit_bytes;
    int has_offset; /* If 0, the offset is always zero, and a product skips it. */
    int paired;     /* If set, the rows of two vectors take turns among the units: see `paired_place`. */
} FormatTraits;

/* Each use of this table defines ROW, and so gets a piece of code for every format. */
/* clang-format off */
#define EACH_FORMAT(ROW)                                                                                               \
    /*  name  arithmetic    block_size  block_bytes  header_bytes  unit_bytes  has_offset  paired */                   \
    ROW(F32,  FLOATS,       32,         128,         0,            4,          0,          0)                          \
    ROW(F16,  FLOATS,       32,         64,          0,            2,          0,          0)                          \
    ROW(BF16, FLOATS,       32,         64,          0,            2,          0,          1)                          \
    ROW(BF12, FLOATS,       32,         48,          0,            2,          0,          0)                          \
    ROW(Q8_0, SIGNED_BYTES, 32,         34,          2,            4,          0,          0)                          \
    ROW(Q4_0, NIBBLES,      32,         18,          2,            4,          1,          0)                          \
    ROW(INT4, NIBBLES,      32,         18,          2,            4,          1,          0)
/* clang-format on */

#define TRAITS_ROW(format, ...) [format] = {__VA_ARGS__},
static const FormatTraits TRAITS[FORMAT_COUNT] = {EACH_FORMAT(TRAITS_ROW)};

INLINE int is_integer(Format format) { return TRAITS[format].arithmetic != FLOATS; }
INLINE int groups_in_block(Format format) { return TRAITS[format].block_size / GROUP; }
INLINE int64_t panel_block_bytes(Format format) { return PANEL_WIDTH * TRAITS[format].block_bytes; }

/* Where the headers start in a panel block. */
INLINE int64_t headers_start(Format format) {
    return PANEL_WIDTH * (TRAITS[format].block_bytes - TRAITS[format].header_bytes);
}

/* ---- Floats ---- */

/* In BF16, lane i of two neighbouring vectors shares one 32-bit word, so that a shift widens the one and a mask the
 * other. These go from a row of the panel to its place among the units, and back. */
INLINE int64_t paired_place(int64_t row) { return row / (2 * LANES) * 2 * LANES + row % LANES * 2 + row / LANES % 2; }

INLINE int64_t paired_row(int64_t place) {
    return place / (2 * LANES) * 2 * LANES + place % 2 * LANES + place / 2 % LANES;
}

/* Floats are read a few inputs at a time, which is called a step. */
typedef struct {
    const uint8_t *units;
    uvec fourth_codes[WORD_VECTORS]; /* For BF12. Gathering them where they are used makes a tile a fifth slower. */
} FloatStep;

INLINE int step_inputs(Format format) { return format == BF12 ? 4 : 2; }
INLINE int step_bytes(Format format) { return panel_block_bytes(format) * step_inputs(format) / GROUP; }

INLINE void begin_step(Format format, const uint8_t *units, FloatStep *step) {
    step->units = units;
    UNROLLED (int i = 0; i < WORD_VECTORS; i++)
        step->fourth_codes[i] = format == BF12 ? gather_fourth_codes((const uvec *)units + i) : (uvec){0};
}

/* Widen the bf16 that belongs to an even or an odd vector, keeping only the given bits of it. */
INLINE vec unpair(uvec words, int vector, uint32_t bits) {
    return (vec)((vector % 2 ? words : words << 16) & bits << 16);
}

/* One vector of the weights for a step's input number `input`. For BF12 they are codes, which the trailer corrects. */
INLINE vec load_floats(Format format, const FloatStep *step, int input, int vector) {
    const uvec *words = (const uvec *)step->units + input * WORD_VECTORS;
    switch (format) {
    case F16: return from_fp16(((const hvec *)step->units)[input * PANEL_VECTORS + vector]);
    case BF16: return unpair(words[vector / 2], vector, 0xffff);
    case BF12: return unpair(input < 3 ? words[vector / 2] : step->fourth_codes[vector / 2], vector, BF12_CODE_BITS);
    default: return ((const vec *)step->units)[input * PANEL_VECTORS + vector];
    }
}

/* ---- Integers ----
 *
 * Q8_0 and Q4_0 are GGUF's. Each has an fp16 scale as its header, and then 32 signed bytes, or 16 bytes of which byte i
 * holds the nibbles of inputs i and i + 16. In Q4_0, the nibble 8 stands for zero.
 *
 * INT4 has Q4_0's nibbles. Its header is a scale with a 5-bit exponent and a 5-bit fraction, and then 6 bits that say,
 * in quarters, which nibble stands for zero.
 */

enum { QUADS = GROUP / 4 }; /* A quad is four neighbouring inputs, whose codes fill one lane. */

/* A group's codes are read in parts that share their units: for nibbles, the low ones and then the high ones. */
INLINE int code_parts(Format format) { return TRAITS[format].arithmetic == NIBBLES ? 2 : 1; }
INLINE int quads_in_part(Format format) { return QUADS / code_parts(format); }

/* One vector of codes, with a byte for each, for quad number `quad` in the given part of a block's group. */
INLINE uvec load_codes(Format format, const uint8_t *block, int group, int part, int quad, int vector) {
    const uvec *units = (const uvec *)block;
    switch (format) {
    case Q4_0:
    case INT4: return units[quad * PANEL_VECTORS + vector] >> 4 * part & 0x0f0f0f0f;
    default: return units[quad * PANEL_VECTORS + vector];
    }
}

enum { INT4_LEAST_EXPONENT = 103 }; /* As fp32 stores it, so the smallest scale is 2^-24. */

INLINE vec int4_scale(hvec header) {
    return (vec)((__builtin_convertvector(header, uvec) >> 6 << 18) + (INT4_LEAST_EXPONENT << 23));
}

INLINE vec int4_zero_point(hvec header) { return to_float(__builtin_convertvector(header, ivec) & 63) * 0.25f; }

typedef struct {
    vec scale;
    vec offset;
} Scaling;

/* What the codes of a block's group mean, for one vector of rows. */
INLINE Scaling load_scaling(Format format, const uint8_t *block, int group, int vector) {
    const hvec *header = (const hvec *)(block + headers_start(format)) + vector;
    switch (format) {
    case Q4_0: return (Scaling){from_fp16(*header), -from_fp16(*header) * 8.0f};
    case INT4: return (Scaling){int4_scale(*header), -int4_scale(*header) * int4_zero_point(*header)};
    default: return (Scaling){from_fp16(*header), splat(0)};
    }
}
