/* A mixture of experts. Each row pairs up with its chosen experts, and the pairs are multiplied expert by expert. */
#include "pass.h"
#include "rows.h"

/* The expert with the highest score plus bias, and of equal ones the first. */
INLINE int64_t best_expert(const float *scores, const float *bias, int64_t experts) {
    int64_t best = 0;
    float best_score = -INFINITY;
    for (int64_t expert = 0; expert < experts; expert++) {
        const float score = scores[expert] + (bias ? bias[expert] : 0);
        if (score > best_score) {
            best = expert;
            best_score = score;
        }
    }
    return best;
}

/* Choose a row's experts and their weights, from the router's output. */
static void route_row(const void *argument, int64_t row, int thread) {
    const Pass *pass = argument;
    const Routing *routing = &pass->layer->routing;
    const int64_t experts = pass->layer->router.outputs;
    float *scores = pass->projected + row * experts;
    float *weights = pass->pairs.weights + row * routing->chosen;
    int64_t *chosen = pass->pairs.experts + row * routing->chosen;
    for (int64_t first = 0; first < experts; first += LANES)
        store_partial(scores + first, sigmoid(load_partial(scores + first, experts - first)), experts - first);

    /* Take the best that is left, again and again. */
    float total = 0;
    for (int64_t i = 0; i < routing->chosen; i++) {
        chosen[i] = best_expert(scores, routing->bias, experts);
        weights[i] = scores[chosen[i]];
        total += weights[i];
        scores[chosen[i]] = -INFINITY;
    }
    for (int64_t i = 0; i < routing->chosen; i++) {
        if (routing->normalised) weights[i] /= total + 1e-6f;
        weights[i] *= (float)routing->scale;
    }
}

/* Sort the pairs by expert, with a counting sort. */
static void sort_pairs(const Pass *pass) {
    const ExpertPairs *pairs = &pass->pairs;
    const int64_t chosen = pass->layer->routing.chosen;
    const int64_t pair_count = pass->row_count * chosen;
    const int64_t experts = pass->layer->up.matrices;
    int64_t *cursors = pairs->expert_ends;

    /* Count each expert's pairs, and turn the counts into the places where its pairs start. */
    memset(cursors, 0, experts * sizeof *cursors);
    for (int64_t pair = 0; pair < pair_count; pair++) cursors[pairs->experts[pair]]++;
    int64_t start = pair_count;
    for (int64_t expert = experts - 1; expert >= 0; expert--) {
        start -= cursors[expert];
        cursors[expert] = start;
    }

    /* Hand out the places, which leaves each cursor at the end of its expert's pairs. */
    for (int64_t pair = 0; pair < pair_count; pair++) {
        const int64_t place = cursors[pairs->experts[pair]]++;
        pairs->sorted_places[pair] = place;
        pairs->sorted_rows[place] = pair / chosen;
    }
}

/* Add up a row's experts in the order in which they were chosen, which no other row can change. */
static void combine_row(const void *argument, int64_t row, int thread) {
    const Pass *pass = argument;
    const int64_t hidden = pass->hidden;
    const int64_t chosen = pass->layer->routing.chosen;
    float *restrict sum = pass->block_output + row * hidden;
    memset(sum, 0, hidden * sizeof(float));
    for (int64_t pair = row * chosen; pair < (row + 1) * chosen; pair++) {
        const float *restrict output = pass->mixed + pass->pairs.sorted_places[pair] * hidden;
        const float weight = pass->pairs.weights[pair];
        for (int64_t k = 0; k < hidden; k++) sum[k] += weight * output[k];
    }
}

void mix_experts(Pass *pass) {
    const Layer *layer = pass->layer;
    multiply(&layer->router, pass->residual, pass->row_count, pass->projected, pass->product_scratch);
    parallel_for(route_row, pass, pass->row_count, ROW_GRAIN);
    sort_pairs(pass);

    /* The first product gathers its rows from the residual stream, and the second finds them sorted already. */
    const Assignment gathered = {.ends = pass->pairs.expert_ends, .sources = pass->pairs.sorted_rows};
    const Assignment sorted = {.ends = pass->pairs.expert_ends};
    multiply_assigned(&layer->up, pass->residual, gathered, pass->projected, OVERWRITE, pass->product_scratch);
    multiply_assigned(&layer->down, pass->projected, sorted, pass->mixed, OVERWRITE, pass->product_scratch);
    parallel_for(combine_row, pass, pass->row_count, ROW_GRAIN);
}
