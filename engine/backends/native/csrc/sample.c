/* Sampling a token from each row of scores: the temperature, the cut-offs, and then the noise. */
#include "cutoffs.h"
#include "noise.h"
#include "pool.h"

/* The numbers in a row of `picks`. */
enum { PICK_SUM, PICK_TOKEN, PICK_SCORE, PICK_SIZE };

/* The arguments of `sample`, and the threads' scratch memory. */
typedef struct {
    const Sampling *sampling;
    const float *scores;
    int64_t width;
    const int64_t *positions;
    double *picks;
    float *scratch;
} Job;

/* A thread needs a padded copy of its row, and then what the cut-offs need. */
static int64_t floats_per_thread(int64_t width) { return round_up(width, LANES) + cutoff_floats(width); }

/* Copy a row and pad it with -INFINITY. Returns the sum of its scores, and writes the largest to `best`. */
static float copy_row(const float *scores, int64_t width, float *to, float *best) {
    vec sums = {0};
    vec maxima = splat(-INFINITY);
    for (int64_t j = 0; j < width; j += LANES) {
        const vec some_scores = load_partial(scores + j, width - j);
        sums += some_scores;
        store(to + j, some_scores);
        for (int64_t padding = width; padding < j + LANES; padding++) to[padding] = -INFINITY;
        maxima = vec_max(load(to + j), maxima);
    }
    *best = largest_lane(maxima);
    return sum_lanes(sums);
}

static void sample_row(const void *argument, int64_t row, int thread) {
    const Job *job = argument;
    const Sampling *sampling = job->sampling;
    const int64_t width = job->width;
    const float *scores = job->scores + row * width;
    float *scaled = job->scratch + thread * floats_per_thread(width);
    double *pick = job->picks + row * PICK_SIZE;

    float best;
    pick[PICK_SUM] = copy_row(scores, width, scaled, &best);
    pick[PICK_TOKEN] = 0;
    pick[PICK_SCORE] = NAN;
    if (!isfinite(best) || isnan(pick[PICK_SUM])) return;

    const float temperature = sampling->temperature;
    for (int64_t j = 0; j < width; j += LANES) store(scaled + j, (load(scaled + j) - best) / temperature);
    cut_off_row(scaled, width, sampling->cutoffs, sampling->cutoff_count, scaled + round_up(width, LANES));
    const int64_t token = noisy_argmax(scaled, width, draw_at(sampling->key, job->positions[row]));
    pick[PICK_TOKEN] = token;
    pick[PICK_SCORE] = scores[token];
}

int64_t sample(const Resources *resources, const Sampling *sampling, const float *scores, int64_t rows, int64_t width,
               const int64_t *positions, double *picks) {
    const int64_t threads = rows == 1 ? 1 : thread_count(resources);
    Arena arena = {resources, 0};
    const Job job = {sampling,  scores, width,
                     positions, picks,  take_floats(&arena, threads * floats_per_thread(width))};
    if (is_exhausted(&arena)) return arena.used;
    if (rows == 1) { /* A single row need not wait for the pool. */
        sample_row(&job, 0, 0);
        return DONE;
    }
    acquire_pool(resources);
    parallel_for(sample_row, &job, rows, 1);
    release_pool();
    return DONE;
}
