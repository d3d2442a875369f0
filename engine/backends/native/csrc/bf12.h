/* The layout of BF12, which holds bf16 weights in three quarters of the bytes, and loses nothing.
 *
 * Nearly all of a row's weights lie within 15 powers of two of its largest. So once the row is scaled, they need only
 * the lower 4 of their exponent's 8 bits. Such a scaled weight is called a code: it is a bf16 that is tiny, or zero.
 * The few weights that are smaller still are outliers. Their code is zero, and their panel's trailer lists them.
 *
 * As in BF16, a 32-bit word holds one input's codes for two rows. Of every four inputs, three have words of their own,
 * and the codes of the fourth are spread over those words' unused bits.
 */
#pragma once

#include "simd.h"

enum {
    WORD_VECTORS = PANEL_VECTORS / 2, /* The vectors of words that a panel has for one input. */
    BF12_LIFT = 80, /* Inputs, which must be under 2^48, are multiplied by 2^BF12_LIFT, or products would underflow. */
};

/* The bits of a bf16 that a code uses: the sign, 4 bits of the exponent, and the fraction. */
#define BF12_CODE_BITS 0x87ffu

typedef struct {
    uint32_t input;
    uint16_t row;    /* Counted within the panel. */
    uint16_t weight; /* In bf16. */
} Outlier;

/* What follows the blocks of a panel. */
typedef struct {
    float scales[PANEL_WIDTH]; /* A weight is its code * 2^BF12_LIFT * its row's scale. */
    int64_t outlier_count;
    Outlier outliers[];
} Trailer;

INLINE float from_bf16(uint32_t bits) { return ((vec)(uvec){bits << 16})[0]; }
INLINE float power_of_two(int exponent) { return from_bf16((uint32_t)(exponent + 127) << 7); }

/* Take `inside` where the mask has a bit, and `outside` elsewhere. */
INLINE uvec merge_bits(uint32_t mask, uvec inside, uvec outside) { return ((inside ^ outside) & mask) ^ outside; }

/* Store the codes of four inputs in three words, each WORD_VECTORS after the last. Each word takes 4 bits of the
 * fourth codes. The rotation swaps the signs of a word's two codes, and `gather_fourth_codes` swaps them back. */
INLINE void store_four_codes(uvec *words, const uvec codes[4]) {
    const uvec pieces[] = {codes[3] << 12 | codes[3] >> 20, codes[3] << 8, codes[3] << 4};
    const uint32_t both_codes = BF12_CODE_BITS << 16 | BF12_CODE_BITS;
    UNROLLED (int k = 0; k < 3; k++) words[k * WORD_VECTORS] = merge_bits(both_codes, codes[k], pieces[k]);
}

/* The words that the fourth input would have. Their bits outside BF12_CODE_BITS are noise. */
INLINE uvec gather_fourth_codes(const uvec *words) {
    const uvec middle = merge_bits(0x00780078, words[WORD_VECTORS] >> 8, words[2 * WORD_VECTORS] >> 4);
    return merge_bits(0x07f807f8, middle, words[0] >> 12 | words[0] << 20);
}
