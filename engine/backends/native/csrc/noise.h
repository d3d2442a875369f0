/* The noise that sampling adds to scores: standard Gumbel, and a pure function of a key, a position and a token.
 *
 * A sequence has one key. With a position it gives a draw, and with a token the draw gives the noise, by two nested
 * SplitMix64 generators. Nothing is stored, so a drafter can ask for any few tokens' noise. Only exactly rounded
 * arithmetic is used, so every instruction set gives the same bits. `engine/model/noise.py` computes the same.
 */
#pragma once

#include <math.h>

#include "simd.h"

/* Output number `index` of the SplitMix64 generator that starts at `seed`. */
INLINE uint64_t split_mix(uint64_t seed, int64_t index) {
    uint64_t bits = seed + ((uint64_t)index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

/* The natural logarithm of a positive, normal number. The C library's may differ from one machine to the next. */
INLINE double logarithm(double x) {
    /* Split x into a power of two and a factor between the square roots of 1/2 and 2. */
    const int64_t root_of_half = 0x3fe6a09e667f3bcd;
    int64_t bits;
    memcpy(&bits, &x, sizeof x);
    const int64_t exponent = (bits - root_of_half) >> 52;
    bits -= exponent * ((int64_t)1 << 52);
    double factor;
    memcpy(&factor, &bits, sizeof factor);

    /* The factor's logarithm is 2 atanh(ratio), whose series has the odd powers. */
    const double ratio = (factor - 1) / (factor + 1);
    double series = 0;
    UNROLLED (int power = 19; power > 0; power -= 2) series = series * (ratio * ratio) + 2.0 / power;
    return exponent * 0.6931471805599453 + ratio * series;
}

/* Turn random bits into noise, which grows with them. It takes 52 of them, and so lies between -3.7 and 36.8. */
INLINE float gumbel_of_bits(uint64_t bits) {
    const double uniform = ((int64_t)(bits >> 12) + 0.5) * 0x1p-52;
    return -logarithm(-logarithm(uniform));
}

INLINE uint64_t draw_at(uint64_t key, int64_t position) { return split_mix(key, position); }

INLINE float gumbel(uint64_t draw, int64_t token) { return gumbel_of_bits(split_mix(draw, token)); }

/* Sample from the softmax of `scores`: find the token whose score plus noise is largest, and of equal ones the
 * earliest. If no score is above -INFINITY, the result is 0.
 *
 * Few tokens need their noise, since a stretch of them can't win if its best score with its best noise does not. */
static inline int64_t noisy_argmax(const float *scores, int64_t width, uint64_t draw) {
    enum { STRETCH = 64 };
    int64_t winner = 0;
    float best = -INFINITY;
    for (int64_t first = 0; first < width; first += STRETCH) {
        const int64_t end = min64(first + STRETCH, width);
        vec maxima = splat(-INFINITY);
        int64_t token = first;
        for (; token + LANES <= end; token += LANES) maxima = vec_max(load(scores + token), maxima);
        float top_score = largest_lane(maxima);
        for (; token < end; token++) top_score = scores[token] > top_score ? scores[token] : top_score;
        if (top_score == -INFINITY) continue;

        uint64_t top_bits = 0;
        for (token = first; token < end; token++) {
            const uint64_t bits = split_mix(draw, token);
            top_bits = bits > top_bits ? bits : top_bits;
        }
        /* With z leading ones in its bits, noise is below (z + 1) ln 2, and so below (z + 1) 0.7. */
        const float top_noise = (__builtin_clzll(~top_bits | 1) + 1) * 0.7f;
        if (top_score + top_noise <= best) continue;

        for (token = first; token < end; token++) {
            if (scores[token] + top_noise <= best) continue;
            const float noisy_score = scores[token] + gumbel(draw, token);
            if (noisy_score > best) {
                best = noisy_score;
                winner = token;
            }
        }
    }
    return winner;
}
