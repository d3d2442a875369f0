/* Judging a drafter's likeliest tokens by the sampling noise that they will get. */
#pragma once

#include "drafting.h"
#include "noise.h"

/* `engine/drafters/judging.py` explains these. */
static const double NOISE_WEIGHT = 0.66;
static const double LISTED_POWER = 0.87;
static const double UNLISTED_POWER = 0.66;
enum { SHORTLIST = 16 };

typedef struct {
    int64_t token;
    float confidence;
} Candidate;

/* Put a candidate into its place in a sorted list of `count`, whose last it replaces. */
static inline void insert_sorted(Candidate *candidates, int count, Candidate candidate) {
    int rank = count - 1;
    for (; rank > 0 && candidate.confidence > candidates[rank - 1].confidence; rank--)
        candidates[rank] = candidates[rank - 1];
    candidates[rank] = candidate;
}

/* Rank the likeliest tokens anew, by the noise that they will get after `depth` drafted ones. */
static inline void judge_shortlist(Noise noise, int64_t depth, Candidate candidates[SHORTLIST]) {
    const uint64_t draw = draw_at(noise.key, noise.position + depth);
    double odds[SHORTLIST];
    double total = 0;
    double unlisted = 1;
    for (int i = 0; i < SHORTLIST; i++) {
        const double factor = exp(NOISE_WEIGHT * noise.level * gumbel(draw, candidates[i].token));
        odds[i] = pow(candidates[i].confidence, LISTED_POWER) * factor;
        total += odds[i];
        unlisted -= candidates[i].confidence;
    }
    total += pow(fmax(unlisted, 0), UNLISTED_POWER) * exp(noise.level * noise.level);
    for (int i = 0; i < SHORTLIST; i++)
        insert_sorted(candidates, i + 1, (Candidate){candidates[i].token, odds[i] / total});
}
