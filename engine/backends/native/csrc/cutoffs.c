/* The cut-offs, without a sort. They keep the same tokens as their namesakes in `engine/decode/processors.py`. */
#include "cutoffs.h"

#include <float.h>

#include "rows.h"

enum {
    SUMMED_IN_FLOATS = 16 * LANES, /* A longer sum goes on in a double, which does not lose the small weights. */
    FIRST_RADIUS = 4,              /* A search for a cut-off starts this far from the best score. */
    SHRINKING = 32,                /* A search moves its open tokens together once they are so many times fewer. */
};

/* Some tokens, in no particular order. `count` is a multiple of LANES, and a dropped token's score is -INFINITY. */
typedef struct {
    float *scores;
    float *weights; /* In proportion to the probabilities. */
    int64_t count;
} Tokens;

/* A row, and room for a search through it. */
typedef struct {
    Tokens all;
    Tokens spare;
} Workspace;

/* ---- Sweeps over tokens ---- */

static float best_score(Tokens tokens) {
    vec maxima = splat(-INFINITY);
    for (int64_t j = 0; j < tokens.count; j += LANES) maxima = vec_max(load(tokens.scores + j), maxima);
    return largest_lane(maxima);
}

typedef struct {
    double weight;
    int64_t count;
} Tally;

/* Add up the tokens whose scores are at most `radius` from `centre`. */
static Tally tally_within(Tokens tokens, float centre, float radius) {
    Tally tally = {0, 0};
    ivec counts = {0};
    for (int64_t first = 0; first < tokens.count; first += SUMMED_IN_FLOATS) {
        vec sums = {0};
        for (int64_t j = first; j < min64(first + SUMMED_IN_FLOATS, tokens.count); j += LANES) {
            const ivec is_within = vec_abs(load(tokens.scores + j) - centre) <= radius;
            sums += blend(is_within, load(tokens.weights + j), splat(0));
            counts -= is_within; /* A true comparison is -1. */
        }
        tally.weight += sum_lanes(sums);
    }
    for (int lane = 0; lane < LANES; lane++) tally.count += counts[lane];
    return tally;
}

/* Set the weights so that the best token's is 1, and return their sum. */
static double weigh(Tokens tokens) {
    copy_floats(tokens.weights, tokens.scores, tokens.count);
    exponentiate(tokens.weights, tokens.count);
    return tally_within(tokens, 0, FLT_MAX).weight;
}

/* The mean of the scores by the tokens' probabilities. `total` is the sum of their weights. */
static double mean_score(Tokens tokens, double total) {
    double sum = 0;
    for (int64_t first = 0; first < tokens.count; first += SUMMED_IN_FLOATS) {
        vec sums = {0};
        for (int64_t j = first; j < min64(first + SUMMED_IN_FLOATS, tokens.count); j += LANES) {
            const vec weights = load(tokens.weights + j);
            sums += blend(weights > 0, weights * load(tokens.scores + j), splat(0));
        }
        sum += sum_lanes(sums);
    }
    return sum / total;
}

static void keep_within(Tokens tokens, float centre, float radius) {
    for (int64_t j = 0; j < tokens.count; j += LANES) {
        const vec scores = load(tokens.scores + j);
        store(tokens.scores + j, blend(vec_abs(scores - centre) <= radius, scores, splat(-INFINITY)));
    }
}

/* Drop the tokens that weigh less than `least`, but never the best. */
static void keep_heavy(Tokens tokens, double least) {
    const float bound = fmin(least, 1);
    for (int64_t j = 0; j < tokens.count; j += LANES)
        store(tokens.scores + j, blend(load(tokens.weights + j) >= bound, load(tokens.scores + j), splat(-INFINITY)));
}

/* ---- Finding where a cut-off falls ---- */

/* The tokens that are further than `inner` from a centre, and at most `outer`. */
typedef struct {
    float inner;
    float outer;
} Ring;

/* Copy the tokens of a ring to the start of `to`, which may be where they are. */
static Tokens gather_ring(Tokens from, float centre, Ring ring, Tokens to) {
    to.count = 0;
    for (int64_t first = 0; first < from.count; first += LANES) {
        const vec distances = vec_abs(load(from.scores + first) - centre);
        const ivec is_in_ring = (distances > ring.inner) & (distances <= ring.outer);
        if (!largest_lane(blend(is_in_ring, splat(1), splat(0)))) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!is_in_ring[lane]) continue;
            to.scores[to.count] = from.scores[first + lane];
            to.weights[to.count] = from.weights[first + lane];
            to.count++;
        }
    }
    for (; to.count % LANES; to.count++) {
        to.scores[to.count] = -INFINITY;
        to.weights[to.count] = 0;
    }
    return to;
}

/* A radius at which to split a ring, or one of its edges if no float lies between them.
 *
 * Halving the number of floats between the edges ends any search in about 32 steps. But nearly all cut-offs fall near
 * FIRST_RADIUS, so the search starts there, and at first moves away from it by squares. */
static float split_radius(Ring ring) {
    if (ring.inner < 0) {
        if (ring.outer > FIRST_RADIUS) return FIRST_RADIUS;
        return ring.outer * ring.outer / (2 * FIRST_RADIUS); /* This reaches zero in a few steps. */
    }
    uint32_t edges[2];
    memcpy(edges, &ring, sizeof edges);
    const uint32_t middle_bits = edges[0] + (edges[1] - edges[0]) / 2;
    float middle;
    memcpy(&middle, &middle_bits, sizeof middle);
    return ring.inner >= FIRST_RADIUS ? fminf(middle, ring.inner * ring.inner) : middle;
}

/* Find by bisection the least radius around `centre` within which the tokens weigh `wanted`, which is above zero. If
 * they never do, it is FLT_MAX. */
static float radius_that_holds(const Workspace *workspace, float centre, double wanted) {
    Tokens open = workspace->all;
    Ring ring = {-1, FLT_MAX};
    /* These count the open tokens that are within the ring's inner edge, and within its outer one. */
    int64_t inside = 0;
    int64_t reached = open.count;
    double gathered_weight = 0; /* Of the tokens within the inner edge that are no longer open. */
    double inside_weight = 0;
    for (float radius = split_radius(ring); radius > ring.inner && radius < ring.outer; radius = split_radius(ring)) {
        const Tally tally = tally_within(open, centre, radius);
        if (gathered_weight + tally.weight >= wanted) {
            ring.outer = radius;
            reached = tally.count;
        } else {
            ring.inner = radius;
            inside = tally.count;
            inside_weight = tally.weight;
        }
        if (open.count > LANES && (reached - inside) * SHRINKING <= open.count) {
            open = gather_ring(open, centre, ring, workspace->spare);
            gathered_weight += inside_weight;
            inside_weight = 0;
            inside = 0;
            reached = open.count;
        }
    }
    return ring.outer;
}

/* ---- The cut-offs ---- */

static void top_k(const Workspace *workspace, double count) {
    const Tokens tokens = workspace->all;
    for (int64_t j = 0; j < tokens.count; j += LANES) store(tokens.weights + j, splat(1));
    keep_within(tokens, 0, radius_that_holds(workspace, 0, count));
}

/* Where the cut falls among equal scores, the tokens with the lowest ids go. */
static void top_p(const Workspace *workspace, double mass) {
    const Tokens tokens = workspace->all;
    const double wanted = mass * weigh(tokens);
    const float radius = radius_that_holds(workspace, 0, wanted);
    keep_within(tokens, 0, radius);
    const Tally kept = tally_within(tokens, 0, radius);
    const double edge_weight = exp(-radius);
    double surplus = kept.weight - wanted;
    int64_t droppable = kept.count - 1;
    for (int64_t j = 0; j < tokens.count && surplus >= edge_weight && droppable; j++) {
        if (tokens.scores[j] != -radius) continue;
        tokens.scores[j] = -INFINITY;
        surplus -= tokens.weights[j];
        droppable--;
    }
}

/* A token's surprisal is as far from the entropy as its score is from the mean score. */
static void typical_p(const Workspace *workspace, double mass) {
    const double total = weigh(workspace->all);
    const float centre = mean_score(workspace->all, total);
    keep_within(workspace->all, centre, radius_that_holds(workspace, centre, mass * total));
}

static void eta_cutoff(Tokens tokens, double least) {
    const double total = weigh(tokens);
    const double entropy = log(total) + best_score(tokens) - mean_score(tokens, total);
    keep_heavy(tokens, total * fmin(least, sqrt(least) * exp(-entropy)));
}

/* `top_k` and `top_p` need the best score to be zero, so they come before any cut-off that may drop the best token. */
static void cut_off(const Workspace *workspace, Cutoff cutoff) {
    const Tokens tokens = workspace->all;
    switch (cutoff.kind) {
    case TOP_K: top_k(workspace, cutoff.value); break;
    case TOP_P: top_p(workspace, cutoff.value); break;
    case MIN_P:
        weigh(tokens);
        keep_heavy(tokens, cutoff.value);
        break;
    case TYPICAL_P: typical_p(workspace, cutoff.value); break;
    case EPSILON_CUTOFF: keep_heavy(tokens, cutoff.value * weigh(tokens)); break;
    case ETA_CUTOFF: eta_cutoff(tokens, cutoff.value); break;
    }
}

/* A search moves at most so many tokens, with their padding. */
static int64_t spare_count(int64_t width) { return round_up(width / SHRINKING + 1, LANES) + LANES; }

int64_t cutoff_floats(int64_t width) { return round_up(width, LANES) + 2 * spare_count(width); }

void cut_off_row(float *scores, int64_t width, const Cutoff *cutoffs, int64_t count, float *scratch) {
    const int64_t padded = round_up(width, LANES);
    const Workspace workspace = {
        .all = {.scores = scores, .weights = scratch, .count = padded},
        .spare = {.scores = scratch + padded, .weights = scratch + padded + spare_count(width)},
    };
    for (int64_t i = 0; i < count; i++) cut_off(&workspace, cutoffs[i]);
}
