/* Arithmetic on one row of floats. */
#pragma once

#include <math.h>

#include "simd.h"

/* Threads take so many rows at a time. Fewer are not worth waking another core for. */
enum { ROW_GRAIN = 8 };

/* The factor by which an RMS norm scales `x`: one over its root mean square. */
INLINE float inverse_rms(const float *x, int64_t width, double eps) {
    vec squares = {0};
    for (int64_t k = 0; k < width; k += LANES) {
        const vec values = load_partial(x + k, width - k);
        squares = multiply_add(values, values, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) / width + (float)eps);
}

/* Write the RMS norm of `x` to `to`, which may be `x`. `weight` may be NULL. */
INLINE void normalise(const float *x, int64_t width, const float *weight, double eps, float *to) {
    const float scale = inverse_rms(x, width, eps);
    for (int64_t k = 0; k < width; k += LANES) {
        vec normed = load_partial(x + k, width - k) * scale;
        if (weight) normed *= load_partial(weight + k, width - k);
        store_partial(to + k, normed, width - k);
    }
}

INLINE void add_row(float *restrict to, const float *restrict x, int64_t width) {
    for (int64_t k = 0; k < width; k++) to[k] += x[k];
}

INLINE void copy_floats(float *to, const float *from, int64_t count) { memcpy(to, from, count * sizeof(float)); }

/* Do a softmax in place, but for its division, and return the sum to divide by. `count` is a multiple of LANES. */
INLINE float exponentiate(float *scores, int64_t count) {
    /* Subtracting the largest score keeps the powers finite. */
    vec maxima = splat(-INFINITY);
    for (int64_t j = 0; j < count; j += LANES) maxima = vec_max(load(scores + j), maxima);
    const float largest = largest_lane(maxima);
    vec sums = {0};
    for (int64_t j = 0; j < count; j += LANES) {
        const vec gap = load(scores + j) - largest;
        /* A negligible weight becomes an exact 0, since its products could be denormal, and those are slow. */
        const vec weights = blend(gap < -60.0f, splat(0), exponential(gap));
        store(scores + j, weights);
        sums += weights;
    }
    return sum_lanes(sums);
}
