/* BF12: bf16 weights in three quarters of the bytes, with nothing lost.
 *
 * Nearly all of a row's weights lie within 15 powers of two of its largest. So once the row is scaled, they need only
 * the lower 4 of their exponent's 8 bits. A code is such a bf16, which is tiny, or zero. The few weights that are
 * smaller still are strays: their code is zero, and they are listed at the end of their panel.
 *
 * Words pair two vectors, as in BF16. Of four inputs, three have words of their own, and the codes of the fourth lie in
 * those words' unused bits.
 */
#pragma once

#include "simd.h"

enum {
    WORDS = WIDE / 2, /* vectors of them for an input */
    LIFT = 80,        /* inputs, which must be under 2^48, are multiplied by 2^LIFT, or products would underflow */
};

#define CODE 0x87ffu /* the bits that one uses */

typedef struct {
    uint32_t input;
    uint16_t place, weight; /* among PANEL; in bf16 */
} Stray;

typedef struct {
    float scales[PANEL]; /* a weight is its code * 2^LIFT * its row's scale */
    int64_t count;
    Stray strays[];
} Trailer;

INLINE float from_bfloat(uint32_t bits) { return ((vec)(uvec){bits << 16})[0]; }
INLINE float power_of_two(int exponent) { return from_bfloat((uint32_t)(exponent + 127) << 7); }

/* `fourth_codes` leaves noise outside CODE. The rotation swaps the signs of a word's two codes, and back. */
INLINE uvec merge_bits(uint32_t mask, uvec set, uvec clear) { return ((set ^ clear) & mask) ^ clear; }

INLINE uvec fourth_codes(const uvec *words) {
    const uvec middle = merge_bits(0x00780078, words[WORDS] >> 8, words[2 * WORDS] >> 4);
    return merge_bits(0x07f807f8, middle, words[0] >> 12 | words[0] << 20);
}

INLINE void store_codes(uvec *words, const uvec codes[4]) {
    const uvec spread[] = {codes[3] << 12 | codes[3] >> 20, codes[3] << 8, codes[3] << 4};
    UNROLLED (int k = 0; k < 3; k++) words[k * WORDS] = merge_bits(CODE << 16 | CODE, codes[k], spread[k]);
}
