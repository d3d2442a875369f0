/* A step of uniform diffusion after its pass: the draw against the published posterior, and the feedback. */
#include "beliefs.h"

#include "model.h"

enum { TOKENS = 37, STRIDE = 41, HIDDEN = 19, PIECE_TOKENS = 16, PIECES = 3 };

/* The scores beyond the vocabulary are NaNs, which must not be read. */
static Beliefs random_beliefs(int64_t rows) {
    float *scores = NEW(float, (rows * STRIDE));
    EACH (row, rows) memcpy(scores + row * STRIDE, floats(TOKENS, 0, 3), TOKENS * sizeof(float));
    return (Beliefs){.scores = scores, .rows = rows, .stride = STRIDE, .vocabulary = TOKENS, .temperature = 0.6};
}

static void softmax(const Beliefs *beliefs, int64_t row, double *belief) {
    double total = 0;
    EACH (token, TOKENS) {
        belief[token] = exp(beliefs->scores[row * STRIDE + token] / beliefs->temperature);
        total += belief[token];
    }
    EACH (token, TOKENS) belief[token] /= total;
}

static void check_draws(Transition transition) {
    enum { RUNS = 4000, CURRENT = TOKENS - 1 };
    Beliefs beliefs = random_beliefs(1);
    beliefs.rows = RUNS;
    beliefs.stride = 0; /* Every run has the same scores. */
    int64_t *canvas = NEW(int64_t, RUNS);
    uint64_t *draws = NEW(uint64_t, RUNS);
    EACH (run, RUNS) {
        canvas[run] = CURRENT;
        draws[run] = run;
    }
    RUN(3, redraw, &beliefs, &transition, NULL, 0, draws, canvas);

    double posterior[TOKENS];
    softmax(&beliefs, 0, posterior);
    const double ratio = transition.alpha / transition.next_alpha;
    double total = 0;
    EACH (token, TOKENS) {
        const double noised = (token == CURRENT ? ratio : 0) + (1 - ratio) / TOKENS;
        posterior[token] = noised * (transition.next_alpha * posterior[token] + (1 - transition.next_alpha) / TOKENS);
        total += posterior[token];
    }
    EACH (token, TOKENS) {
        int64_t count = 0;
        EACH (run, RUNS)
            if (canvas[run] == token) count++;
        const double expected = RUNS * posterior[token] / total;
        REQUIRE(fabs(count - expected) < 5 * sqrt(expected) + 2, "token %d came %d times, not %g", (int)token,
                (int)count, expected);
    }
}

static void check_cutoff(void) {
    const Beliefs beliefs = random_beliefs(3);
    const Cutoff top_1 = {TOP_K, 1};
    const uint64_t draws[] = {1, 2, 3};
    int64_t canvas[] = {0, 1, 2};
    const Transition last_step = {0.5, 1};
    RUN(2, redraw, &beliefs, &last_step, &top_1, 1, draws, canvas);
    EACH (row, 3)
        EACH (token, TOKENS)
            REQUIRE(beliefs.scores[row * STRIDE + token] <= beliefs.scores[row * STRIDE + canvas[row]],
                    "a better token");
}

static void check_bad_rows(void) {
    const Beliefs beliefs = random_beliefs(3);
    const Transition transition = {0.1, 0.2};
    const uint64_t draws[] = {1, 2, 3};
    int64_t canvas[] = {0, TOKENS, 0};
    REQUIRE(CALL(1, redraw, &beliefs, &transition, NULL, 0, draws, canvas) == BAD_TOKEN,
            "a token beyond the vocabulary");
    canvas[1] = 0;
    ((float *)beliefs.scores)[TOKENS - 1] = NAN;
    ((float *)beliefs.scores)[STRIDE] = INFINITY;
    RUN(2, redraw, &beliefs, &transition, NULL, 0, draws, canvas);
    REQUIRE(canvas[0] == NO_TOKEN && canvas[1] == NO_TOKEN && canvas[2] >= 0, "scores that are not finite");
}

static void check_feedback(Format format, int64_t rows) {
    Matrix pieces[PIECES];
    Projection *projections = NEW(Projection, PIECES);
    EACH (i, PIECES) {
        const int64_t tokens = i < PIECES - 1 ? PIECE_TOKENS : TOKENS % PIECE_TOKENS;
        pieces[i] = random_matrix((Projection){.format = format, .inputs = tokens, .outputs = HIDDEN});
        projections[i] = pieces[i].p;
    }
    const Projection plain = {.format = F32, .inputs = HIDDEN, .outputs = HIDDEN};
    Projection normed = plain;
    normed.normed = 1;
    normed.eps = 0.1; /* It is large, so that a belief that does not add up to 1 shows. */
    normed.bias = floats(HIDDEN, 0, 0.3);
    const Matrix up = random_matrix(normed);
    const Matrix down = random_matrix(plain);
    const Feedback feedback = {.pieces = projections, .piece_count = PIECES, .up = up.p, .down = down.p};
    const Beliefs beliefs = random_beliefs(rows);
    float *output = NEW(float, (rows * HIDDEN));
    RUN(2, feed_back, &feedback, &beliefs, output);

    EACH (row, rows) {
        double belief[TOKENS];
        softmax(&beliefs, row, belief);
        double expected[HIDDEN] = {0};
        EACH (token, TOKENS) {
            const Matrix *piece = pieces + token / PIECE_TOKENS;
            EACH (k, HIDDEN) expected[k] += belief[token] * piece->weights[k * piece->p.inputs + token % PIECE_TOKENS];
        }
        double inner[HIDDEN];
        double wanted[HIDDEN];
        apply(&up, 0, expected, inner, NULL);
        EACH (k, HIDDEN) inner[k] /= 1 + exp(-inner[k]);
        apply(&down, 0, inner, wanted, NULL);
        const double allowed = format == Q8_0 ? 2e-2 : 1e-4; /* For integers, the belief is rounded too. */
        EACH (k, HIDDEN)
            REQUIRE(fabs(output[row * HIDDEN + k] - wanted[k]) < allowed, "row %d, float %d: %g is not %g", (int)row,
                    (int)k, output[row * HIDDEN + k], wanted[k]);
    }
}

void check_beliefs(void) {
    check_draws((Transition){0.08, 0.2});
    check_draws((Transition){0.5, 1});
    check_cutoff();
    check_bad_rows();
    check_feedback(F32, 1);
    check_feedback(BF16, 19);
    check_feedback(Q8_0, 9);
}
