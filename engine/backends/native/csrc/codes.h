/* The loaders of the formats whose weights are integer codes. All but INT4 are GGUF's.
 *
 * Each format has a case in `stored_quad` and one in `load_scaling`. Packing rearranges a block's codes in a way that
 * depends only on their number of bits, so the other functions serve all formats.
 */
#pragma once

#include "formats.h"

enum {
    QUADS = GROUP / 4, /* A quad is four neighbouring inputs, whose codes fill one lane with a byte each. */
    MAX_SPANS_IN_GROUP = 2,
};

INLINE uint32_t in_each_byte(uint32_t bits) { return bits * 0x01010101; }

INLINE int spans_in_group(Format format) { return GROUP / TRAITS[format].span; }

INLINE int header_bytes(Format format) {
    return TRAITS[format].block_bytes - TRAITS[format].block_size * TRAITS[format].code_bits / 8;
}

/* ---- Codes, as files store them ---- */

/* The `bits` bits from bit number `shift` on, in each of four neighbouring bytes. */
INLINE uint32_t bit_fields(const uint8_t *bytes, int shift, int bits) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word >> shift & in_each_byte((1 << bits) - 1);
}

/* The codes of quad number `quad` in a stored block's group. */
INLINE uint32_t stored_quad(Format format, const uint8_t *block, int group, int quad) {
    const int input = 4 * quad;
    switch (format) {
    case Q8_0: return bit_fields(block + 2 + input, 0, 8);
    case Q5_0: {
        /* Four bytes have each input's fifth bit, and then come Q4_0's nibbles. The product gives each bit a byte. */
        const uint32_t fifth_bits = (block[2 + input / 8] >> input % 8 & 15) * 0x00204081 & in_each_byte(1);
        return bit_fields(block + 6 + input % 16, input / 16 * 4, 4) | fifth_bits << 4;
    }
    case Q4_K:
        /* Two groups share 32 bytes, of which the first has the low nibbles. */
        return bit_fields(block + 16 + group / 2 * 32 + input, group % 2 * 4, 4);
    case Q5_K: {
        /* All groups share 32 bytes for their fifth bits, and then come Q4_K's nibbles. */
        const uint32_t fifth_bits = bit_fields(block + 16 + input, group, 1);
        return bit_fields(block + 48 + group / 2 * 32 + input, group % 2 * 4, 4) | fifth_bits << 4;
    }
    case Q6_K: {
        /* Four groups share 64 bytes of nibbles, and from byte 128 on they share 32 bytes for their two top bits. */
        const uint32_t top_bits = bit_fields(block + 128 + group / 4 * 32 + input, group % 4 * 2, 2);
        return bit_fields(block + group / 4 * 64 + group % 2 * 32 + input, group % 4 / 2 * 4, 4) | top_bits << 4;
    }
    default:
        /* In Q4_0 and INT4, byte i after the header holds the nibbles of inputs i and i + 16. */
        return bit_fields(block + 2 + input % 16, input / 16 * 4, 4);
    }
}

/* ---- Codes, as panels hold them ----
 *
 * A group has as many units as a code has bits.
 *
 * - With 8 bits, each unit is a quad.
 * - With 4 bits, unit i has quad i in its low nibbles, and quad i + 4 in its high ones.
 * - With 5 bits, a fifth unit follows those. Bit i of its bytes is the fifth bit of quad i.
 * - With 6 bits, each half of the group has three units. They hold three quads, and in their top bits the fourth.
 */

INLINE void encode_group(Format format, const uint32_t quads[QUADS], uint32_t units[QUADS]) {
    const int bits = TRAITS[format].code_bits;
    if (bits == 8) {
        memcpy(units, quads, GROUP);
    } else if (bits == 6) {
        UNROLLED (int i = 0; i < 6; i++) {
            const uint32_t *half = quads + i / 3 * 4;
            units[i] = half[i % 3] | (half[3] >> i % 3 * 2 & in_each_byte(3)) << 6;
        }
    } else {
        const uint32_t nibbles = in_each_byte(15);
        UNROLLED (int i = 0; i < 4; i++) units[i] = (quads[i] & nibbles) | (quads[i + 4] & nibbles) << 4;
        units[4] = 0;
        UNROLLED (int i = 0; i < QUADS; i++) units[4] |= (quads[i] >> 4 & in_each_byte(1)) << i;
    }
}

/* The units of a panel block's group, as [code_bits][PANEL_VECTORS]. */
INLINE const uvec *group_units(Format format, const uint8_t *block, int group) {
    const uvec *units = (const uvec *)(block + PANEL_WIDTH * header_bytes(format));
    return units + group * TRAITS[format].code_bits * PANEL_VECTORS;
}

/* One vector of codes, with a byte for each, for quad number `quad` of a panel block's group. */
INLINE uvec load_codes(Format format, const uint8_t *block, int group, int quad, int vector) {
    const uvec *units = group_units(format, block, group) + vector;
    switch (TRAITS[format].code_bits) {
    case 4: return units[quad % 4 * PANEL_VECTORS] >> quad / 4 * 4 & in_each_byte(15);
    case 5: {
        const uvec nibbles = units[quad % 4 * PANEL_VECTORS] >> quad / 4 * 4 & in_each_byte(15);
        const uvec fifth_bits = units[4 * PANEL_VECTORS];
        return nibbles | ((quad < 4 ? fifth_bits << (4 - quad) : fifth_bits >> (quad - 4)) & in_each_byte(16));
    }
    case 6: {
        const uvec *half = units + quad / 4 * 3 * PANEL_VECTORS;
        if (quad % 4 < 3) return half[quad % 4 * PANEL_VECTORS] & in_each_byte(63);
        return (half[0] >> 6 & in_each_byte(3)) | (half[PANEL_VECTORS] >> 4 & in_each_byte(3 << 2)) |
               (half[2 * PANEL_VECTORS] >> 2 & in_each_byte(3 << 4));
    }
    default: return units[quad * PANEL_VECTORS];
    }
}

/* ---- Headers ----
 *
 * A panel block has first its headers' factors, as [factor][PANEL_WIDTH], and then their small scales likewise.
 */

enum { FACTOR_BYTES = 2 };

INLINE int factor_bytes(Format format) { return TRAITS[format].factors * FACTOR_BYTES; }

/* A stored block starts with its factors and its small scales, except in Q6_K. */
INLINE const uint8_t *stored_factors(Format format, const uint8_t *block) {
    return format == Q6_K ? block + 208 : block;
}

INLINE const uint8_t *stored_scales(Format format, const uint8_t *block) {
    return format == Q6_K ? block + 192 : block + factor_bytes(format);
}

INLINE hvec load_factor(const uint8_t *block, int index, int vector) {
    return ((const hvec *)block)[index * PANEL_VECTORS + vector];
}

/* Where one vector of the small scales' byte number `index` lies. */
INLINE const uint8_t *scale_bytes(Format format, const uint8_t *block, int index, int vector) {
    return block + (factor_bytes(format) + index) * PANEL_WIDTH + vector * LANES;
}

/* INT4's header is a scale with a 5-bit exponent and a 5-bit fraction, and then 6 bits that say, in quarters, which
 * code stands for zero. */
enum {
    INT4_LEAST_EXPONENT = 103, /* As fp32 stores it, so the smallest scale is 2^-24. */
    INT4_MAX_QUARTERS = 63,
};

INLINE vec int4_scale(hvec header) { return (vec)((widen_halves(header) >> 6 << 18) + (INT4_LEAST_EXPONENT << 23)); }
INLINE uvec int4_quarters(hvec header) { return widen_halves(header) & INT4_MAX_QUARTERS; }
INLINE vec int4_zero_point(hvec header) { return to_float((ivec)int4_quarters(header)) * 0.25f; }

typedef struct {
    vec scale;
    vec offset;
} Scaling;

/* The header of Q4_K and Q5_K has two fp16 factors, and then 12 bytes with each span's scale and minimum in 6 bits.
 * The first four spans have theirs in the low bits of bytes 0 to 3 and 4 to 7. The others have their low nibbles in
 * bytes 8 to 11, and their top bits in what the first spans leave free. */
INLINE Scaling load_scale_and_minimum(Format format, const uint8_t *block, unsigned span, int vector) {
    ivec scale = widen_bytes(scale_bytes(format, block, span % 4, vector));
    ivec minimum = widen_bytes(scale_bytes(format, block, 4 + span % 4, vector));
    if (span >= 4) {
        const ivec nibbles = widen_bytes(scale_bytes(format, block, 8 + span % 4, vector));
        scale = (scale >> 2 & ~15) | (nibbles & 15);
        minimum = (minimum >> 2 & ~15) | (nibbles >> 4 & 15);
    }
    return (Scaling){
        .scale = from_fp16(load_factor(block, 0, vector)) * to_float(scale & 63),
        .offset = -(from_fp16(load_factor(block, 1, vector)) * to_float(minimum & 63)),
    };
}

INLINE Scaling symmetric_scaling(Format format, vec scale) {
    return (Scaling){scale, scale * (float)-TRAITS[format].centre};
}

/* What the codes of a block's span mean, for one vector of rows. */
INLINE Scaling load_scaling(Format format, const uint8_t *block, int span, int vector) {
    const hvec factor = load_factor(block, 0, vector);
    switch (format) {
    case INT4: return (Scaling){int4_scale(factor), -int4_scale(factor) * int4_zero_point(factor)};
    case Q4_K:
    case Q5_K: return load_scale_and_minimum(format, block, span, vector);
    case Q6_K: {
        /* Each span has a signed byte, which is multiplied with the fp16 factor. */
        const ivec scale = widen_bytes(scale_bytes(format, block, span, vector));
        return symmetric_scaling(format, from_fp16(factor) * to_float(scale));
    }
    default: return symmetric_scaling(format, from_fp16(factor));
    }
}
