/* The interface to matrices: how they are rounded, packed and multiplied. */
#pragma once

#include "calls.h"

/* A product goes through its inputs in groups of this size. For quantised weights, each group is rounded to 8 bits. */
enum { GROUP = 32 };

/* The ways in which weights can be stored. `formats.h` describes each. */
typedef enum { F32, F16, BF16, BF12, Q8_0, Q4_0, INT4, Q5_0, Q4_K, Q5_K, Q6_K, FORMAT_COUNT } Format;

/* Some neighbouring rows of a matrix whose rows differ in format. They are packed as a matrix of their own, ungated. */
typedef struct {
    uint8_t *panels;
    int64_t format;
    int64_t rows;
    int64_t max_outliers;
} Part;

/* A linear layer with what comes before and after it: y = W (rms_norm(x) * gain) + bias. */
typedef struct {
    uint8_t *panels;      /* The weights, in the layout of `panels.h`. */
    const float *gain;    /* [inputs], or NULL for none. */
    const float *bias;    /* One for each row of W, or NULL for none. */
    float *input_squares; /* [inputs], or NULL. For calibration, the squares of what meets W are added to it. */
    int64_t format;       /* A Format. */
    int64_t inputs;
    int64_t outputs;
    int64_t gated;        /* If set, W has 2 * outputs rows, and y is silu(first half) * second half. */
    int64_t matrices;     /* 1, or the number of experts. */
    int64_t max_outliers; /* For BF12, the most outliers that one panel has. */
    int64_t normed;       /* If 0, x is not normed. */
    double eps;
    /* If there are any parts, they make up W in place of `panels`. A gated W then has two, which are its halves. */
    const Part *parts;
    int64_t part_count;
} Projection;

/* The number of bytes that a projection's `panels` need. They must start as zeros. */
API int64_t packed_bytes(const Projection *projection);

/* Put `count` rows of blocks, in the projection's format, into matrix number `matrix` from row `first` on. Unless
 * `order` is NULL, row i is taken from row order[i]. */
API int64_t pack(const Resources *resources, const Projection *projection, int64_t matrix, int64_t first, int64_t count,
                 const void *rows, const int64_t *order);

/* Undo `pack`, for Q8_0 or INT4: copy `count` rows of matrix number `matrix` to `rows`. Row i is its row chosen[i]. */
API int64_t unpack(const Resources *resources, const Projection *projection, int64_t matrix, int64_t count,
                   const int64_t *chosen, void *rows);

/* BF12 is not packed from rows, but encoded from a whole projection in BF16. The first call finds the `max_outliers`
 * that the second one's `bf12` must have. */
API int64_t count_outliers(const Resources *resources, const Projection *bf16, int64_t *max_outliers);
API int64_t encode_bf12(const Resources *resources, const Projection *bf16, const Projection *bf12);

/* Round weights [rows][groups * GROUP] to blocks of Q8_0 or INT4. Each input's error counts by its `importance`. */
API int64_t quantize(const Resources *resources, int64_t format, const float *weights, const float *importance,
                     int64_t rows, int64_t groups, uint8_t *blocks);

/* Apply a projection to x [rows][inputs], giving y [rows][outputs]. */
API int64_t project(const Resources *resources, const Projection *projection, const float *x, int64_t rows, float *y);
