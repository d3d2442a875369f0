/* The weight formats: one table of their traits, and the loaders of floats. `codes.h` has the loaders of integers.
 *
 * A format cuts each row of a matrix into blocks. A block has a header, which may be empty, and some units. A unit is
 * what one lane of a vector reads: one float, or four bytes of integer codes.
 *
 * A loader reads a panel block, which interleaves one block of each of PANEL_WIDTH rows. It has first the headers and
 * then the units, as [unit][PANEL_WIDTH]. So one load gives the same unit of LANES rows.
 *
 * `engine/model/weight_formats.py` has the same table, and docs/native.md says how to add a format.
 */
#pragma once

#include "bf12.h"
#include "weights.h"

/* In a format of integers, a weight is scale * code + offset. Codes of 8 bits are signed, and shorter ones are not. */
typedef struct {
    int block_size; /* The number of weights in a block: GROUP, or for integers GROUP times a power of two. */
    int block_bytes;
    int unit_bytes;
    int code_bits; /* It is 0 for floats. */
    int factors;   /* A header has so many 16-bit numbers. Its other bytes are small scales for the spans. */
    int span;      /* So many neighbouring weights share a scale and an offset: a group, or half of one. */
    int centre;    /* A product subtracts this from each code, to keep the sums of wide codes small. */
    int symmetric; /* If set, the code `centre` always stands for zero, so that a product needs no offset. */
} FormatTraits;

/* Each use of this table defines ROW, and so gets a piece of code for every format. */
/* clang-format off */
#define EACH_FORMAT(ROW)                                                                                               \
    /*  name  block_size  block_bytes  unit_bytes  code_bits  factors  span  centre  symmetric */                      \
    ROW(F32,  32,         128,         4,          0,         0,       32,   0,      1)                                \
    ROW(F16,  32,         64,          2,          0,         0,       32,   0,      1)                                \
    ROW(BF16, 32,         64,          2,          0,         0,       32,   0,      1)                                \
    ROW(BF12, 32,         48,          2,          0,         0,       32,   0,      1)                                \
    ROW(Q8_0, 32,         34,          4,          8,         1,       32,   0,      1)                                \
    ROW(Q4_0, 32,         18,          4,          4,         1,       32,   8,      1)                                \
    ROW(INT4, 32,         18,          4,          4,         1,       32,   0,      0)                                \
    ROW(Q5_0, 32,         22,          4,          5,         1,       32,   16,     1)                                \
    ROW(Q4_K, 256,        144,         4,          4,         2,       32,   0,      0)                                \
    ROW(Q5_K, 256,        176,         4,          5,         2,       32,   16,     0)                                \
    ROW(Q6_K, 256,        210,         4,          6,         1,       16,   32,     1)
/* clang-format on */

#define TRAITS_ROW(format, ...) [format] = {__VA_ARGS__},
static const FormatTraits TRAITS[FORMAT_COUNT] = {EACH_FORMAT(TRAITS_ROW)};

INLINE int is_integer(Format format) { return TRAITS[format].code_bits != 0; }
INLINE int groups_in_block(Format format) { return TRAITS[format].block_size / GROUP; }
INLINE int64_t panel_block_bytes(Format format) { return PANEL_WIDTH * TRAITS[format].block_bytes; }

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
