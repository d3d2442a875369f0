/* A step of uniform diffusion, after its pass: each position's new token, and the feedback for the next step.
 *
 * No belief is ever stored whole. A token's weight is its probability, but for the division by the row's total.
 */
#include "beliefs.h"

#include "cutoffs.h"
#include "noise.h"
#include "product.h"
#include "rows.h"

/* ---- Weights ---- */

INLINE const float *scores_of(const Beliefs *beliefs, int64_t row) { return beliefs->scores + row * beliefs->stride; }

/* Load the first `count` lanes. The others get a score that has no weight. */
INLINE vec load_scores(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec scores = splat(-INFINITY);
    memcpy(&scores, from, count * sizeof(float));
    return scores;
}

static float largest_score(const Beliefs *beliefs, int64_t row) {
    const float *scores = scores_of(beliefs, row);
    vec maxima = splat(-INFINITY);
    for (int64_t token = 0; token < beliefs->vocabulary; token += LANES)
        maxima = vec_max(load_scores(scores + token, beliefs->vocabulary - token), maxima);
    return largest_lane(maxima);
}

/* A negligible weight becomes an exact 0, since its products could be denormal, and those are slow. */
INLINE vec weights_of(vec log_weights) { return blend(log_weights < -60.0f, splat(0), exponential(log_weights)); }

/* ---- The new tokens ---- */

typedef struct {
    const Beliefs *beliefs;
    const Transition *transition;
    const Cutoff *cutoffs;
    int64_t cutoff_count;
    const uint64_t *draws;
    int64_t *canvas;
    float *log_weights;    /* [threads][the vocabulary, rounded up to LANES] */
    float *cutoff_scratch; /* [threads][cutoff_floats] */
} RedrawJob;

/* A number from 0 up to 1. A draw's indices below the vocabulary's size belong to the tokens' Gumbel noise. */
INLINE double uniform_number(uint64_t draw, int64_t index) { return (int64_t)(split_mix(draw, index) >> 11) * 0x1p-53; }

/* Write the logarithms of a row's weights, and return the total of those weights. */
static float weigh_row(const Beliefs *beliefs, int64_t row, float *log_weights) {
    const float *scores = scores_of(beliefs, row);
    const int64_t vocabulary = beliefs->vocabulary;
    const float largest = largest_score(beliefs, row);
    const float sharpness = 1 / beliefs->temperature;
    vec totals = {0};
    for (int64_t token = 0; token < vocabulary; token += LANES) {
        const vec logarithms = (load_scores(scores + token, vocabulary - token) - largest) * sharpness;
        store(log_weights + token, logarithms);
        totals += weights_of(logarithms);
    }
    return sum_lanes(totals);
}

/* Apply the cut-offs to the logarithms of a row's weights, and return the total of the weights that are left. */
static float narrow_row(const RedrawJob *job, float *log_weights, int thread) {
    const int64_t vocabulary = job->beliefs->vocabulary;
    float *scratch = job->cutoff_scratch + thread * cutoff_floats(vocabulary);
    cut_off_row(log_weights, vocabulary, job->cutoffs, job->cutoff_count, scratch);
    vec totals = {0};
    for (int64_t token = 0; token < vocabulary; token += LANES) totals += weights_of(load(log_weights + token));
    return sum_lanes(totals);
}

static void redraw_row(const void *argument, int64_t row, int thread) {
    const RedrawJob *job = argument;
    const int64_t vocabulary = job->beliefs->vocabulary;
    const uint64_t draw = job->draws[row];
    int64_t *token = job->canvas + row;
    float *log_weights = job->log_weights + thread * round_up(vocabulary, LANES);
    float total = weigh_row(job->beliefs, row, log_weights);
    if (!isfinite(total)) {
        *token = NO_TOKEN;
        return;
    }
    if (job->cutoff_count) total = narrow_row(job, log_weights, thread);

    const double belief_in_current = weights_of(splat(log_weights[*token]))[0] / total;
    const double next_alpha = job->transition->next_alpha;
    const double ratio = job->transition->alpha / next_alpha;
    const double keep = ratio * (next_alpha * belief_in_current + (1 - next_alpha) / vocabulary);
    const double from_belief = (1 - ratio) * next_alpha / vocabulary;
    const double from_uniform = (1 - ratio) * (1 - next_alpha) / vocabulary;

    const double choice = uniform_number(draw, vocabulary) * (keep + from_belief + from_uniform);
    if (choice >= keep + from_belief) *token = uniform_number(draw, vocabulary + 1) * vocabulary;
    else if (choice >= keep) *token = noisy_argmax(log_weights, vocabulary, draw);
}

int64_t redraw(const Resources *resources, const Beliefs *beliefs, const Transition *transition, const Cutoff *cutoffs,
               int64_t cutoff_count, const uint64_t *draws, int64_t *canvas) {
    for (int64_t row = 0; row < beliefs->rows; row++)
        if (canvas[row] < 0 || canvas[row] >= beliefs->vocabulary) return BAD_TOKEN;
    Arena arena = {resources, 0};
    float *log_weights = take_floats(&arena, thread_count(resources) * round_up(beliefs->vocabulary, LANES));
    float *cutoff_scratch = take_floats(&arena, thread_count(resources) * cutoff_floats(beliefs->vocabulary));
    if (is_exhausted(&arena)) return arena.used;
    const RedrawJob job = {beliefs, transition, cutoffs, cutoff_count, draws, canvas, log_weights, cutoff_scratch};
    acquire_pool(resources);
    parallel_for(redraw_row, &job, beliefs->rows, 1);
    release_pool();
    return DONE;
}

/* ---- The feedback ---- */

typedef struct {
    const Beliefs *beliefs;
    float *largest_scores; /* [rows] */
    float *totals;         /* [rows]: the total of the weights so far. */
    float *weights;        /* [rows][piece_tokens]: those of the current piece. */
    int64_t first_token;   /* Of the current piece. */
    int64_t piece_tokens;
} FeedbackJob;

static void begin_row(const void *argument, int64_t row, int thread) {
    const FeedbackJob *job = argument;
    job->largest_scores[row] = largest_score(job->beliefs, row);
    job->totals[row] = 0;
}

static void weigh_piece(const void *argument, int64_t row, int thread) {
    const FeedbackJob *job = argument;
    const int64_t count = job->piece_tokens;
    const float *scores = scores_of(job->beliefs, row) + job->first_token;
    const float largest = job->largest_scores[row];
    const float sharpness = 1 / job->beliefs->temperature;
    float *row_weights = job->weights + row * count;
    vec totals = {0};
    /* The last product has pushed the scores out of the cache, so each row asks for the next one's. */
    const float *next_scores = row + 1 < job->beliefs->rows ? scores + job->beliefs->stride : scores;
    for (int64_t token = 0; token < count; token += LANES) {
        __builtin_prefetch(next_scores + token);
        const vec weights = weights_of((load_scores(scores + token, count - token) - largest) * sharpness);
        store_partial(row_weights + token, weights, count - token);
        totals += weights;
    }
    job->totals[row] += sum_lanes(totals);
}

/* Write each belief's expected embedding to `expected` [rows][hidden]. */
static void expect_embeddings(const Feedback *feedback, FeedbackJob *job, float *expected, void *product_scratch) {
    const int64_t rows = job->beliefs->rows;
    const int64_t hidden = feedback->up.inputs;
    parallel_for(begin_row, job, rows, 1);
    for (int64_t i = 0; i < feedback->piece_count; i++) {
        job->piece_tokens = feedback->pieces[i].inputs;
        parallel_for(weigh_piece, job, rows, ROW_GRAIN);
        const Assignment all_rows = {.ends = &rows};
        const OutputMode mode = i == 0 ? OVERWRITE : ACCUMULATE;
        multiply_assigned(feedback->pieces + i, job->weights, all_rows, expected, mode, product_scratch);
        job->first_token += job->piece_tokens;
    }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t k = 0; k < hidden; k++) expected[row * hidden + k] /= job->totals[row];
}

int64_t feed_back(const Resources *resources, const Feedback *feedback, const Beliefs *beliefs, float *output) {
    const int64_t rows = beliefs->rows;
    int64_t most_tokens = 0;
    int64_t most_bytes = max64(product_bytes(&feedback->up, rows), product_bytes(&feedback->down, rows));
    for (int64_t i = 0; i < feedback->piece_count; i++) {
        most_tokens = max64(most_tokens, feedback->pieces[i].inputs);
        most_bytes = max64(most_bytes, product_bytes(feedback->pieces + i, rows));
    }
    Arena arena = {resources, 0};
    FeedbackJob job = {.beliefs = beliefs};
    job.largest_scores = take_floats(&arena, rows);
    job.totals = take_floats(&arena, rows);
    job.weights = take_floats(&arena, rows * most_tokens);
    const int64_t inner_floats = rows * feedback->up.outputs;
    float *inner = take_floats(&arena, inner_floats);
    void *product_scratch = take_bytes(&arena, most_bytes);
    if (is_exhausted(&arena)) return arena.used;

    acquire_pool(resources);
    expect_embeddings(feedback, &job, output, product_scratch);
    multiply(&feedback->up, output, rows, inner, product_scratch);
    for (int64_t k = 0; k < inner_floats; k += LANES)
        store_partial(inner + k, silu(load_partial(inner + k, inner_floats - k)), inner_floats - k);
    multiply(&feedback->down, inner, rows, output, product_scratch);
    release_pool();
    return DONE;
}
