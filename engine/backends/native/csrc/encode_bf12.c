/* Turning panels in BF16 into panels in BF12, whose layout `bf12.h` describes. */
#include "panels.h"
#include "pool.h"

enum {
    TOP_EXPONENT = 15, /* A code's exponent is from 1 up to this. */
    MAX_SHIFT = 200,   /* A greater shift would make a row's scale infinite. */
    PAIRED_ROWS = 2 * LANES,
};

/* A vector of words, seen as one input's bf16 weights for PAIRED_ROWS rows. */
typedef VECTOR(int16_t, PAIRED_ROWS) Shorts;

INLINE Shorts exponents_of(Shorts weights) { return weights >> 7 & 0xff; }
INLINE Shorts blend_shorts(Shorts holds, Shorts a, Shorts b) { return (holds & a) | (~holds & b); }

/* Find what to subtract from each row's exponents, so that its largest becomes TOP_EXPONENT. */
static Shorts find_shifts(const Shorts *weights, int64_t inputs) {
    const Shorts limit = (Shorts){0} + (MAX_SHIFT + TOP_EXPONENT);
    Shorts largest = (Shorts){0} + TOP_EXPONENT;
    for (int64_t k = 0; k < inputs; k++) {
        const Shorts exponents = exponents_of(weights[k * WORD_VECTORS]);
        largest = blend_shorts(exponents > largest, exponents, largest);
    }
    return blend_shorts(largest > limit, limit, largest) - TOP_EXPONENT;
}

/* The panel that is being written. While outliers are only being counted, its pointers are NULL. */
typedef struct {
    uvec *words;
    Trailer *trailer;
    int64_t outlier_count;
} Encoding;

/* Add the lanes of `weights` that `is_outlier` marks to the trailer. */
INLINE void list_outliers(Encoding *encoding, Shorts weights, Shorts is_outlier, int64_t input, int64_t first_place) {
    const Shorts none = {0};
    if (!memcmp(&is_outlier, &none, sizeof none)) return;
    for (int lane = 0; lane < PAIRED_ROWS; lane++) {
        if (!is_outlier[lane]) continue;
        const Outlier outlier = {.input = input, .row = paired_row(first_place + lane), .weight = weights[lane]};
        if (encoding->trailer) encoding->trailer->outliers[encoding->outlier_count] = outlier;
        encoding->outlier_count++;
    }
}

/* Encode the rows that share vector number `vector` of each input's words. */
static void encode_rows(Encoding *encoding, const uint8_t *bf16_panel, int vector, int64_t inputs) {
    const Shorts *all_weights = (const Shorts *)bf16_panel + vector;
    const Shorts shifts = find_shifts(all_weights, inputs);
    const int64_t first_place = vector * PAIRED_ROWS;
    uvec codes[4];
    for (int64_t k = 0; k < inputs; k++) {
        const Shorts weights = all_weights[k * WORD_VECTORS];
        const Shorts exponents = exponents_of(weights) - shifts;
        const Shorts fits = (exponents > 0) & (exponents <= TOP_EXPONENT);
        const Shorts sign_and_fraction = weights & ~0x7f80;
        codes[k % 4] = (uvec)((sign_and_fraction | (exponents & TOP_EXPONENT) << 7) & fits);
        if (encoding->words && k % 4 == 3) store_four_codes(encoding->words + k / 4 * 3 * WORD_VECTORS + vector, codes);
        /* A weight that does not fit gets the code zero, so it is an outlier unless it is zero itself. */
        list_outliers(encoding, weights, ~fits & weights & 0x7fff, k, first_place);
    }
    if (!encoding->trailer) return;
    for (int lane = 0; lane < PAIRED_ROWS; lane++)
        encoding->trailer->scales[paired_row(first_place + lane)] = power_of_two(shifts[lane] - BF12_LIFT);
}

typedef struct {
    const Projection *bf16;
    const Projection *bf12; /* If NULL, outliers are only counted. */
    int64_t *max_outliers;  /* For each thread, the most that it has found in one panel. */
} EncodeJob;

static void encode_panel(const void *argument, int64_t panel, int thread) {
    const EncodeJob *job = argument;
    Encoding encoding = {0};
    if (job->bf12) {
        uint8_t *start = panel_at(job->bf12, 0, panel);
        encoding.words = (uvec *)start;
        encoding.trailer = (Trailer *)(start + trailer_start(job->bf12));
    }
    for (int vector = 0; vector < WORD_VECTORS; vector++)
        encode_rows(&encoding, panel_at(job->bf16, 0, panel), vector, group_count(job->bf16) * GROUP);
    if (encoding.trailer) encoding.trailer->outlier_count = encoding.outlier_count;
    job->max_outliers[thread] = max64(job->max_outliers[thread], encoding.outlier_count);
}

/* Returns the most outliers that one panel has. */
static int64_t encode_panels(const Resources *resources, const Projection *bf16, const Projection *bf12) {
    int64_t max_by_thread[MAX_THREADS] = {0};
    const EncodeJob job = {bf16, bf12, max_by_thread};
    acquire_pool(resources);
    parallel_for(encode_panel, &job, bf16->matrices * panel_count(bf16), 1);
    release_pool();
    int64_t max_outliers = 0;
    for (int thread = 0; thread < MAX_THREADS; thread++) max_outliers = max64(max_outliers, max_by_thread[thread]);
    return max_outliers;
}

int64_t count_outliers(const Resources *resources, const Projection *bf16, int64_t *max_outliers) {
    *max_outliers = encode_panels(resources, bf16, NULL);
    return DONE;
}

int64_t encode_bf12(const Resources *resources, const Projection *bf16, const Projection *bf12) {
    encode_panels(resources, bf16, bf12);
    return DONE;
}
