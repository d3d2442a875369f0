/* Rounding a row of inputs to 8 bits, for a product with weights that are integers.
 *
 * LANES groups are rounded together, so that one vector has a maximum, a scale or a sum for each of them.
 */
#pragma once

#include "codes.h"

enum { GROUP_VECTORS = GROUP / LANES };

/* A group of one row's inputs, rounded so that the largest becomes 127 or -127. */
typedef struct {
    uint32_t quads[QUADS]; /* Four signed bytes each. */
    float scale;           /* An input is its byte times this. */
    float sum;             /* The sum of the bytes, which is what the weights' offset is multiplied with. */
    uint32_t starts[2];    /* What each span's dot product starts from, so that it counts each code as centred. */
} IntegerGroup;

/* The sum of each group's whole numbers in the vectors from `first` up to `end`, each lane times its `factors`. */
INLINE ivec sum_groups(vec x[LANES][GROUP_VECTORS], int first, int end, vec factors) {
    vec sums[LANES];
    UNROLLED (int group = 0; group < LANES; group++) {
        sums[group] = x[group][first];
        UNROLLED (int i = first + 1; i < end; i++) sums[group] += x[group][i];
        sums[group] *= factors;
    }
    return (ivec)((uvec)(sum_each(sums) + ROUNDING_BIAS) - (uvec)splat(ROUNDING_BIAS));
}

/* For each group, what a dot product with those vectors must start from to count each code as `centre` lower. */
INLINE uvec dot_starts(vec x[LANES][GROUP_VECTORS], int first, int end, uint32_t centre) {
    const uvec total = (uvec)sum_groups(x, first, end, splat(1)) * -centre;
    if (!SHORT_SUMS) return total;
    /* The first two inputs of each quad go to the low sum, and the other two to the high one. */
    vec in_low_sum = {0};
    UNROLLED (int lane = 0; lane < LANES; lane++) in_low_sum[lane] = lane % 4 < 2 ? 1 : 0;
    const uvec low = (uvec)sum_groups(x, first, end, in_low_sum) * -centre;
    return (low & 0xffff) | (total - low) << 16;
}

/* Round the first `count` groups of `x`, which is overwritten, and write them `stride` apart from `to` on. The weights
 * have `spans` spans in a group, and their codes are `centre` too high. */
INLINE void round_groups(vec x[LANES][GROUP_VECTORS], int64_t count, int spans, int centre, IntegerGroup *to,
                         int64_t stride) {
    /* Find each group's largest magnitude. A group that is not finite has a NaN among its products with zero. */
    vec magnitudes[LANES];
    vec zeros[LANES];
    UNROLLED (int group = 0; group < LANES; group++) {
        magnitudes[group] = splat(0);
        zeros[group] = splat(0);
        UNROLLED (int i = 0; i < GROUP_VECTORS; i++) {
            magnitudes[group] = vec_max(vec_abs(x[group][i]), magnitudes[group]);
            zeros[group] = multiply_add(x[group][i], splat(0), zeros[group]);
        }
    }
    const vec largest = reduce_each(MAXIMUM, magnitudes);
    const vec factors = blend(largest > 1e-30f, 127.0f / largest, splat(0));
    const vec scales = largest / 127.0f + sum_each(zeros); /* Bytes can't hold a NaN, so the scale passes it on. */

    for (int64_t group = 0; group < count; group++) {
        UNROLLED (int i = 0; i < GROUP_VECTORS; i++) {
            const vec biased = x[group][i] * factors[group] + ROUNDING_BIAS;
            store_low_bytes((int8_t *)to[group * stride].quads + i * LANES, (uvec)biased);
            x[group][i] = biased - ROUNDING_BIAS;
        }
    }

    const vec sums = to_float(sum_groups(x, 0, GROUP_VECTORS, splat(1)));
    uvec starts[2] = {{0}};
    if (centre && spans == 1) starts[0] = dot_starts(x, 0, GROUP_VECTORS, centre);
    if (centre && spans == 2) {
        starts[0] = dot_starts(x, 0, GROUP_VECTORS / 2, centre);
        starts[1] = dot_starts(x, GROUP_VECTORS / 2, GROUP_VECTORS, centre);
    }
    for (int64_t group = 0; group < count; group++, to += stride) {
        to->scale = scales[group];
        to->sum = sums[group];
        to->starts[0] = starts[0][group];
        to->starts[1] = starts[1][group];
    }
}
