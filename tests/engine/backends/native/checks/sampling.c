/* Sampling stays within its memory, and gives the same picks on any threads. Python's tests check its distribution. */
#include "checks.h"

enum { ROWS = 5, PICK_SIZE = 3 };

void check_sampling(void) {
    static const Cutoff cutoffs[] = {{TOP_K, 40},      {TOP_P, 0.9},           {MIN_P, 0.01},
                                     {TYPICAL_P, 0.8}, {EPSILON_CUTOFF, 1e-3}, {ETA_CUTOFF, 1e-2}};
    static const int64_t positions[ROWS] = {0, 1, 1, 7, 1 << 30};
    EACH (trial, 60) {
        const int64_t width = 1 + below(trial % 2 ? 5000 : 70);
        const int64_t first = below(COUNT(cutoffs));
        const Sampling sampling = {-trial, 0.7, cutoffs + first, below(COUNT(cutoffs) - first + 1)};
        float *scores = floats(ROWS * width, 0, trial % 7);
        if (trial % 3 == 0)
            EACH (i, ROWS * width) scores[i] = roundf(scores[i]);
        EACH (i, ROWS * width)
            if (i % width && !below(3)) scores[i] = -INFINITY;
        double *picks = NEW(double, (ROWS * PICK_SIZE));
        double *alone = NEW(double, PICK_SIZE);
        RUN(3, sample, &sampling, scores, ROWS, width, positions, picks);
        EACH (r, ROWS) {
            RUN(1, sample, &sampling, scores + r * width, 1, width, positions + r, alone);
            REQUIRE(!memcmp(alone, picks + r * PICK_SIZE, PICK_SIZE * sizeof *alone), "trial %d", (int)trial);
            const int64_t token = alone[1];
            REQUIRE(token >= 0 && token < width, "a pick is no token");
            REQUIRE(isfinite(alone[2]) && alone[2] == scores[r * width + token], "a banned token was picked");
        }
        release();
    }
}
