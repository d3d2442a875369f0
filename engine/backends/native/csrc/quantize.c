/* Rounding weights to Q8_0 or INT4, whose blocks are one group long.
 *
 * For each block, several headers are tried, and the one with the least error is kept. Each lane works on a row of its
 * own, so the search needs no sums across lanes.
 */
#include <math.h>

#include "codes.h"
#include "pool.h"

/* The arguments of `quantize`. */
typedef struct {
    Format format;
    const float *weights;
    const float *importance;
    int64_t rows;
    int64_t groups;
    uint8_t *blocks;
} QuantizeJob;

/* The search for the headers of one block in each lane. */
typedef struct {
    vec weights[GROUP];
    const float *importance; /* [GROUP] */
    uvec best_header;
    vec best_error; /* The sum of the squared errors, each weighted by its input's importance. */
} Search;

INLINE hvec to_16_bits(uvec header) { return __builtin_convertvector(header, hvec); }

INLINE vec scale_of(Format format, uvec header) {
    return format == INT4 ? int4_scale(to_16_bits(header)) : from_fp16(to_16_bits(header));
}

INLINE vec zero_point_of(Format format, uvec header) {
    return format == INT4 ? int4_zero_point(to_16_bits(header)) : splat(0);
}

INLINE uvec nearest_q8_0_header(vec scale) {
    return __builtin_convertvector(to_fp16(clamp(scale, 0x1p-24f, LARGEST_FP16)), uvec);
}

/* The header that comes closest to this scale, and to `lowest` as the weight of code 0. */
INLINE uvec nearest_int4_header(vec scale, vec lowest) {
    /* Round the scale's fraction to 5 bits, and then fit the zero point to that scale. */
    const uvec scale_bits = (uvec)clamp(scale, 0x1p-24f, 0x1.f8p7f) - (INT4_LEAST_EXPONENT << 23);
    const uvec header = (scale_bits + (1 << 17)) >> 18 << 6;
    const vec quarters = clamp(-4.0f * lowest / scale_of(INT4, header), 0, 63);
    return header | ((uvec)(quarters + ROUNDING_BIAS) & 63);
}

INLINE vec nearest_code(Format format, vec weight, vec inverse_scale, vec zero_point) {
    const vec exact = multiply_add(weight, inverse_scale, zero_point);
    return round_to_nearest(format == INT4 ? clamp(exact, 0, 15) : clamp(exact, -127, 127));
}

/* Keep `header` in each lane where it beats the best so far. For INT4, this returns the header that least squares
 * would choose for the codes that this one gives. */
INLINE uvec try_header(Format format, Search *search, uvec header) {
    const vec scale = scale_of(format, header);
    const vec zero_point = zero_point_of(format, header);
    const vec inverse_scale = 1.0f / scale;
    /* Every one of these sums is weighted by importance. */
    vec error = {0};
    float total = 0;
    vec code_sum = {0};
    vec weight_sum = {0};
    vec square_sum = {0};
    vec product_sum = {0};
    for (int k = 0; k < GROUP; k++) {
        const vec weight = search->weights[k];
        const float importance = search->importance[k];
        const vec code = nearest_code(format, weight, inverse_scale, zero_point);
        const vec miss = scale * (code - zero_point) - weight;
        const vec weighted_code = code * importance;
        error = multiply_add(miss * importance, miss, error);
        total += importance;
        code_sum += weighted_code;
        weight_sum = multiply_add(weight, splat(importance), weight_sum);
        square_sum = multiply_add(weighted_code, code, square_sum);
        product_sum = multiply_add(weighted_code, weight, product_sum);
    }
    const ivec better = error < search->best_error;
    search->best_header = (uvec)blend(better, (vec)header, (vec)search->best_header);
    search->best_error = blend(better, error, search->best_error);
    if (format != INT4) return header;

    /* Fit the line weight = slope * code + lowest. If all codes are equal, the slope stays. */
    const vec spread = total * square_sum - code_sum * code_sum;
    const vec slope = blend(spread > 0, (total * product_sum - code_sum * weight_sum) / spread, scale);
    return nearest_int4_header(slope, (weight_sum - slope * code_sum) / total);
}

/* Try giving the largest magnitude each of the codes from 127 down to 120. */
INLINE void search_q8_0(Search *search, vec low, vec high) {
    for (int top_code = 127; top_code >= 120; top_code--)
        try_header(Q8_0, search, nearest_q8_0_header(vec_max(high, -low) / (float)top_code));
}

/* Try cutting each end of the range, or leaving it a little room, and refine each such header once. */
INLINE void search_int4(Search *search, vec low, vec high) {
    static const float cuts[4] = {0, -0.35f, 0.35f, 0.8f}; /* In steps between two codes. */
    for (int i = 0; i < 4 * 4; i++) {
        const float low_cut = cuts[i / 4];
        const float high_cut = cuts[i % 4];
        const vec scale = (high - low) / (15 + low_cut + high_cut);
        const uvec refined = try_header(INT4, search, nearest_int4_header(scale, low + scale * low_cut));
        try_header(INT4, search, refined);
    }
}

INLINE void find_best_header(Format format, Search *search) {
    /* The range always includes zero. */
    vec low = {0};
    vec high = {0};
    for (int k = 0; k < GROUP; k++) {
        low = vec_min(search->weights[k], low);
        high = vec_max(search->weights[k], high);
    }
    if (format == INT4) search_int4(search, low, high);
    else search_q8_0(search, low, high);
}

/* Round the weights under the best header, and put their codes into a block's units, which start as zeros. */
INLINE void encode_units(Format format, const Search *search, uvec units[QUADS]) {
    const vec inverse_scale = 1.0f / scale_of(format, search->best_header);
    const vec zero_point = zero_point_of(format, search->best_header);
    for (int k = 0; k < GROUP; k++) {
        const uvec code = (uvec)(nearest_code(format, search->weights[k], inverse_scale, zero_point) + ROUNDING_BIAS);
        if (format == INT4) units[k % 16 / 4] |= (code & 15) << (k % 4 * 8 + k / 16 * 4);
        else units[k / 4] |= (code & 255) << k % 4 * 8;
    }
}

INLINE void write_block(Format format, uvec headers, const uvec units[QUADS], int64_t lane, uint8_t *block) {
    const uint16_t header = headers[lane];
    memcpy(block, &header, sizeof header);
    for (int i = 0; i < TRAITS[format].code_bits; i++) {
        const uint32_t unit = units[i][lane];
        memcpy(block + sizeof header + i * sizeof unit, &unit, sizeof unit);
    }
}

/* Quantise LANES rows together. */
INLINE void quantize_rows_as(Format format, const QuantizeJob *job, int64_t item) {
    const int64_t first_row = item * LANES;
    const int64_t rows = min64(LANES, job->rows - first_row);
    for (int64_t group = 0; group < job->groups; group++) {
        Search search = {.importance = job->importance + group * GROUP, .best_error = splat(INFINITY)};
        for (int64_t r = 0; r < rows; r++) {
            const float *weights = job->weights + ((first_row + r) * job->groups + group) * GROUP;
            for (int k = 0; k < GROUP; k++) search.weights[k][r] = weights[k];
        }
        find_best_header(format, &search);
        uvec units[QUADS] = {{0}};
        encode_units(format, &search, units);
        for (int64_t r = 0; r < rows; r++) {
            uint8_t *block = job->blocks + ((first_row + r) * job->groups + group) * TRAITS[format].block_bytes;
            write_block(format, search.best_header, units, r, block);
        }
    }
}

static void quantize_rows(const void *argument, int64_t item, int thread) {
    const QuantizeJob *job = argument;
    if (job->format == INT4) quantize_rows_as(INT4, job, item);
    else quantize_rows_as(Q8_0, job, item);
}

int64_t quantize(const Resources *resources, int64_t format, const float *weights, const float *importance,
                 int64_t rows, int64_t groups, uint8_t *blocks) {
    const QuantizeJob job = {format, weights, importance, rows, groups, blocks};
    acquire_pool(resources);
    parallel_for(quantize_rows, &job, ceil_div(rows, LANES), 1);
    release_pool();
    return DONE;
}
