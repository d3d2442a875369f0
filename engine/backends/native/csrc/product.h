/* Matrix products, as the layers use them. */
#pragma once

#include "pool.h"
#include "weights.h"

/* Which rows go through which of a projection's matrices. */
typedef struct {
    const int64_t *ends;    /* The output's rows from ends[m - 1] up to ends[m] come from matrix m. */
    const int64_t *sources; /* The input's row for each row of the output, or NULL if they are the same. */
} Assignment;

/* What a product does with the values that `y` already has. A gated projection can only overwrite them. */
typedef enum {
    OVERWRITE,
    ACCUMULATE,
    GATE, /* They are gates: each result is multiplied with the silu of the value that it replaces. */
} OutputMode;

/* The bytes of scratch memory that a product of so many rows needs. */
int64_t product_bytes(const Projection *projection, int64_t rows);

/* Apply a projection, and write the result to `y` or add it to `y`. The caller must hold the pool. */
void multiply_assigned(const Projection *projection, const float *x, Assignment assignment, float *y, OutputMode mode,
                       void *scratch);

/* Apply a projection with one matrix to x [rows][inputs], giving y [rows][outputs]. Without parts, `y` may be `x`. */
INLINE void multiply(const Projection *projection, const float *x, int64_t rows, float *y, void *scratch) {
    multiply_assigned(projection, x, (Assignment){.ends = &rows}, y, OVERWRITE, scratch);
}
