/* A published block-diffusion drafter: its context, its denoising pass, and its head's loop from left to right. */
#include "dspark.h"

#include "embedding.h"
#include "judging.h"
#include "pass.h"

/* ---- The context ---- */

/* Copy the states that the drafter reads side by side, for each row. */
static void gather_states(const BlockDrafter *drafter, const float *states, int64_t rows, float *to) {
    const int64_t hidden = drafter->body.hidden;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < drafter->features.inputs / hidden; i++) {
            copy_floats(to, states + (row * drafter->states_per_row + drafter->feature_indices[i]) * hidden, hidden);
            to += hidden;
        }
    }
}

/* A layer of the body as the context meets it, which is without queries. */
static Layer context_layer(const BlockDrafter *drafter, int64_t depth) {
    Layer layer = drafter->body.layers[depth];
    layer.into = drafter->keys_and_values[depth];
    layer.attention.head_norm.weight += layer.attention.heads * layer.attention.head_dim;
    layer.attention.heads = 0;
    return layer;
}

int64_t store_context(const Resources *resources, const BlockDrafter *drafter, const Batch *batch,
                      const float *states) {
    const int64_t rows = batch->rows;
    int64_t scratch_bytes = product_bytes(&drafter->features, rows);
    for (int64_t depth = 0; depth < drafter->body.depth; depth++)
        scratch_bytes = max64(scratch_bytes, product_bytes(drafter->keys_and_values + depth, rows));
    Arena arena = {resources, 0};
    void *scratch = take_bytes(&arena, scratch_bytes);
    float *gathered = take_floats(&arena, rows * drafter->features.inputs);
    float *features = take_floats(&arena, rows * drafter->body.hidden);
    Pass pass;
    const int64_t status = plan_pass(&pass, &drafter->body, batch, rows, &arena);
    if (status != DONE) return status;
    pass.residual = features;
    pass.product_scratch = scratch;

    gather_states(drafter, states, rows, gathered);
    acquire_pool(resources);
    multiply(&drafter->features, gathered, rows, features, scratch);
    for (int64_t depth = 0; depth < drafter->body.depth; depth++) {
        const Layer layer = context_layer(drafter, depth);
        pass.layer = &layer;
        project_and_store(&pass);
    }
    release_pool();
    return DONE;
}

/* ---- Picking at one position ---- */

/* Find the likeliest tokens, best first. This overwrites the logits, which need room up to a multiple of LANES. */
static void make_shortlist(const BlockDrafter *drafter, float *logits, Candidate shortlist[SHORTLIST]) {
    const int64_t width = drafter->head.outputs;
    const int64_t padded = round_up(width, LANES);
    for (int64_t j = width; j < padded; j++) logits[j] = -INFINITY;
    const float total = exponentiate(logits, padded);
    const float *weights = logits;

    for (int i = 0; i < SHORTLIST; i++) shortlist[i] = (Candidate){0, 0};
    const Candidate *last = shortlist + SHORTLIST - 1;
    for (int64_t first = 0; first < width; first += LANES) {
        if (!(largest_lane(load(weights + first)) > last->confidence)) continue;
        for (int64_t j = first; j < min64(first + LANES, width); j++)
            if (weights[j] > last->confidence)
                insert_sorted(shortlist, SHORTLIST, (Candidate){drafter->tokens[j], weights[j]});
    }
    for (int i = 0; i < SHORTLIST; i++) shortlist[i].confidence /= total;
}

static double dot(const float *x, const float *y, int64_t width) {
    vec sums = {0};
    for (int64_t k = 0; k < width; k += LANES)
        sums = multiply_add(load_partial(x + k, width - k), load_partial(y + k, width - k), sums);
    return sum_lanes(sums);
}

/* The log odds that the confidence head gives a position's best guess. */
static double head_log_odds(const BlockDrafter *drafter, const float *state, const float *markov_vector) {
    const int64_t hidden = drafter->body.hidden;
    const double from_state = dot(drafter->confidence_weights, state, hidden);
    const double from_token = dot(drafter->confidence_weights + hidden, markov_vector, drafter->markov_head.inputs);
    return from_state + from_token + drafter->confidence_bias;
}

INLINE double bounded_log_odds(double probability, double max_odds) {
    return log(fmin(fmax(probability / fmax(1 - probability, 0), 1 / max_odds), max_odds));
}

/* Correct a pick's confidences, which are the drafter's probabilities so far, by the confidence head's log odds. */
static void apply_confidence_head(BlockPick *pick, double log_odds, double best_without_noise, double max_odds) {
    const double best = pick->confidences[0];
    /* The head does not know the noise, so it is told how far that has moved the odds. */
    log_odds += bounded_log_odds(best, max_odds) - bounded_log_odds(best_without_noise, max_odds);
    const double confidence = 1 / (1 + exp(-log_odds));
    /* The runners-up share the head's doubt of the drafter, and have at most what it leaves for them. */
    const double scale = fmin(confidence / best, (1 - confidence) / fmax(1 - best, 0));
    pick->confidences[0] = confidence;
    for (int i = 1; i < CANDIDATES; i++) pick->confidences[i] *= scale;
}

/* ---- The loop ---- */

/* What all blocks share while they grow. Each step adds one position to those that have not ended. */
typedef struct {
    const BlockDrafter *drafter;
    const Batch *batch;
    Block *blocks;
    int64_t positions;           /* The most picks that a block can have. */
    float *states;               /* [blocks][positions][hidden] */
    float *logits;               /* [blocks][positions][head's outputs], without the Markov head's bias. */
    double *reach_probabilities; /* Of each block's last pick. */
    void *product_scratch;
    /* These have a row for each block that takes part in the step: */
    int64_t *growing; /* The block's index. */
    float *markov_vectors;
    float *biases;
    float *step_logits; /* Its rows are padded to a multiple of LANES. */
} Drafting;

static void pick_next(const void *argument, int64_t row, int thread) {
    const Drafting *drafting = argument;
    const BlockDrafter *drafter = drafting->drafter;
    const int64_t width = drafter->head.outputs;
    const int64_t index = drafting->growing[row];
    Block *block = drafting->blocks + index;
    const int64_t state_row = index * drafting->positions + block->count;

    float *logits = drafting->step_logits + row * round_up(width, LANES);
    copy_floats(logits, drafting->logits + state_row * width, width);
    if (drafter->markov_head.outputs) add_row(logits, drafting->biases + row * width, width);
    Candidate shortlist[SHORTLIST];
    make_shortlist(drafter, logits, shortlist);
    const double best_without_noise = shortlist[0].confidence;
    if (block->noise.level) judge_shortlist(block->noise, block->count, shortlist);

    BlockPick *pick = block->picks + block->count;
    for (int i = 0; i < CANDIDATES; i++) {
        pick->tokens[i] = shortlist[i].token;
        pick->confidences[i] = shortlist[i].confidence;
    }
    if (drafter->confidence_weights) {
        const float *state = drafting->states + state_row * drafter->body.hidden;
        const float *markov_vector = drafting->markov_vectors + row * drafter->markov_head.inputs;
        apply_confidence_head(pick, head_log_odds(drafter, state, markov_vector), best_without_noise,
                              drafter->max_odds);
    }
    drafting->reach_probabilities[index] *= pick->confidences[0];
    block->count++;
}

/* List the blocks that go on, and return their number. */
static int64_t list_growing(const Drafting *drafting) {
    int64_t rows = 0;
    for (int64_t i = 0; i < drafting->batch->segment_count; i++) {
        const Block *block = drafting->blocks + i;
        if (block->count < drafting->positions && drafting->reach_probabilities[i] > block->floor)
            drafting->growing[rows++] = i;
    }
    return rows;
}

/* Run the Markov head on the last token of each growing block. */
static void compute_biases(const Drafting *drafting, int64_t rows) {
    const BlockDrafter *drafter = drafting->drafter;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t index = drafting->growing[row];
        const Block *block = drafting->blocks + index;
        const int64_t last_settled = drafting->batch->tokens[index * drafter->block_size];
        const int64_t previous = block->count ? block->picks[block->count - 1].tokens[0] : last_settled;
        read_row(&drafter->markov_vectors, previous, drafting->markov_vectors + row * drafter->markov_head.inputs);
    }
    multiply(&drafter->markov_head, drafting->markov_vectors, rows, drafting->biases, drafting->product_scratch);
}

static void pick_in_order(const Drafting *drafting) {
    for (int64_t i = 0; i < drafting->batch->segment_count; i++) {
        drafting->blocks[i].count = 0;
        drafting->reach_probabilities[i] = 1;
    }
    for (int64_t rows = list_growing(drafting); rows; rows = list_growing(drafting)) {
        if (drafting->drafter->markov_head.outputs) compute_biases(drafting, rows);
        parallel_for(pick_next, drafting, rows, 1);
    }
}

/* ---- A whole draft ---- */

static int64_t check_canvases(const BlockDrafter *drafter, const Batch *batch) {
    if (batch->rows != batch->segment_count * drafter->block_size) return BAD_SEGMENT;
    for (int64_t i = 0; i < batch->segment_count; i++)
        if (batch->segments[i].rows != drafter->block_size || batch->segments[i].silent) return BAD_SEGMENT;
    for (int64_t row = 0; row < batch->rows; row++)
        if (batch->tokens[row] < 0 || batch->tokens[row] >= drafter->embedding.table.outputs) return BAD_TOKEN;
    return DONE;
}

static Drafting plan_drafting(const BlockDrafter *drafter, const Batch *batch, Block *blocks, Arena *arena) {
    const int64_t count = batch->segment_count;
    const int64_t width = drafter->head.outputs;
    const int64_t positions = drafter->block_size - drafter->first_position;
    const int64_t head_bytes = product_bytes(&drafter->head, count * positions);
    Drafting drafting = {.drafter = drafter, .batch = batch, .blocks = blocks, .positions = positions};
    drafting.states = take_floats(arena, count * positions * drafter->body.hidden);
    drafting.logits = take_floats(arena, count * positions * width);
    drafting.reach_probabilities = TAKE(arena, double, count);
    drafting.product_scratch = take_bytes(arena, max64(head_bytes, product_bytes(&drafter->markov_head, count)));
    drafting.growing = TAKE(arena, int64_t, count);
    drafting.markov_vectors = take_floats(arena, count * drafter->markov_head.inputs);
    drafting.biases = take_floats(arena, count * drafter->markov_head.outputs);
    drafting.step_logits = take_floats(arena, count * round_up(width, LANES));
    return drafting;
}

/* Run the body on the canvases, and keep the final states of the positions that predict a token. */
static void denoise_canvases(const Drafting *drafting, Pass *pass, float *residual) {
    const BlockDrafter *drafter = drafting->drafter;
    const Batch *batch = drafting->batch;
    const int64_t hidden = drafter->body.hidden;
    for (int64_t row = 0; row < batch->rows; row++)
        embed(&drafter->embedding, batch->tokens[row], residual + row * hidden);
    run_layers(pass, residual, NULL, 0);
    float *state = drafting->states;
    for (int64_t row = 0; row < batch->rows; row++) {
        if (row % drafter->block_size < drafter->first_position) continue;
        normalise(residual + row * hidden, hidden, drafter->norm.weight, drafter->norm.eps, state);
        state += hidden;
    }
}

int64_t draft_blocks(const Resources *resources, const BlockDrafter *drafter, const Batch *batch, Block *blocks) {
    const int64_t fault = check_canvases(drafter, batch);
    if (fault) return fault;
    Arena arena = {resources, 0};
    const Drafting drafting = plan_drafting(drafter, batch, blocks, &arena);
    float *residual = take_floats(&arena, batch->rows * drafter->body.hidden);
    Pass pass;
    const int64_t status = plan_pass(&pass, &drafter->body, batch, batch->rows, &arena);
    if (status != DONE) return status;

    acquire_pool(resources);
    denoise_canvases(&drafting, &pass, residual);
    const int64_t rows = batch->segment_count * drafting.positions;
    multiply(&drafter->head, drafting.states, rows, drafting.logits, drafting.product_scratch);
    pick_in_order(&drafting);
    release_pool();
    return DONE;
}
