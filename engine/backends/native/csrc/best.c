/* Finding the largest few in each row of logits, in one sweep. */
#include <math.h>

#include "drafting.h"
#include "pool.h"

/* So many logits are ruled out together, if their largest is too small. */
enum { STRETCH = 4 * LANES };

/* The arguments of `find_best`. */
typedef struct {
    const float *logits;
    int64_t width;
    int64_t count;
    double *best;
} Search;

/* Put a logit into its place in a sorted list of `count`, whose last it beats. */
INLINE void insert_sorted(double *indices, double *values, int64_t count, int64_t index, float logit) {
    int64_t rank = count - 1;
    for (; rank > 0 && logit > values[rank - 1]; rank--) {
        indices[rank] = indices[rank - 1];
        values[rank] = values[rank - 1];
    }
    indices[rank] = index;
    values[rank] = logit;
}

static void search_row(const void *argument, int64_t row, int thread) {
    const Search *search = argument;
    const int64_t width = search->width;
    const int64_t count = search->count;
    const float *logits = search->logits + row * width;
    double *sum = search->best + row * (1 + 2 * count);
    double *indices = sum + 1;
    double *values = indices + count;
    for (int64_t i = 0; i < count; i++) {
        indices[i] = 0;
        values[i] = -INFINITY;
    }
    vec sums = {0};
    for (int64_t first = 0; first < width; first += STRETCH) {
        /* Zeros from beyond the row's end can only cause a needless closer look. */
        vec maxima = splat(-INFINITY);
        UNROLLED (int64_t j = 0; j < STRETCH; j += LANES) {
            const vec some_logits = load_partial(logits + min64(first + j, width), width - first - j);
            maxima = vec_max(some_logits, maxima);
            sums += some_logits;
        }
        if (largest_lane(maxima) <= values[count - 1]) continue;
        for (int64_t j = first; j < min64(first + STRETCH, width); j++)
            if (logits[j] > values[count - 1]) insert_sorted(indices, values, count, j, logits[j]);
    }
    *sum = sum_lanes(sums);
}

int64_t find_best(const Resources *resources, const float *logits, int64_t rows, int64_t width, int64_t count,
                  double *best) {
    if (count < 1) return DONE;
    const Search search = {logits, width, count, best};
    acquire_pool(resources);
    parallel_for(search_row, &search, rows, 1);
    release_pool();
    return DONE;
}
