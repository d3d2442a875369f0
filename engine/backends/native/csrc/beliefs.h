/* The interface to a step of uniform diffusion, after its pass. `backends/beliefs.py` has the terms and the rule. */
#pragma once

#include "drafting.h"

/* A canvas's beliefs, each of which is the softmax of one row of scores over the temperature. */
typedef struct {
    const float *scores; /* [rows][stride], of which the first `vocabulary` in each row count. */
    int64_t rows;
    int64_t stride;
    int64_t vocabulary;
    double temperature;
} Beliefs;

/* A step from one share of clean tokens to a higher one. */
typedef struct {
    double alpha;
    double next_alpha;
} Transition;

/* What turns a belief into feedback: down(silu(up(x))) of its expected embedding x. */
typedef struct {
    const Projection *pieces; /* The transposed embeddings. Each piece's inputs are the next tokens, up to the last. */
    int64_t piece_count;
    Projection up;
    Projection down;
} Feedback;

enum { NO_TOKEN = -1 }; /* What a position draws if its scores are not finite. */

/* Replace each token of `canvas` [rows] by a new one. Each row has a draw, as in `noise.h`. The cut-offs narrow the
 * beliefs first. */
API int64_t redraw(const Resources *resources, const Beliefs *beliefs, const Transition *transition,
                   const Cutoff *cutoffs, int64_t cutoff_count, const uint64_t *draws, int64_t *canvas);

/* Compute what the next step adds to the canvas's embeddings, as `output` [rows][hidden]. */
API int64_t feed_back(const Resources *resources, const Feedback *feedback, const Beliefs *beliefs, float *output);
