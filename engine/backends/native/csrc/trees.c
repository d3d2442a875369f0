/* Growing drafts with an adapter's head. Each step of the head finds the children of the most promising nodes. */
#include "adapter.h"
#include "judging.h"
#include "rows.h"

static const int64_t MATCH_STEPS[] = {MATCH_LENGTHS};

enum {
    BEST_MATCH = sizeof MATCH_STEPS / sizeof *MATCH_STEPS,
    NODES_PER_STEP = 3,                              /* A step finds the children of so many of a tree's nodes. */
    ROWS_PER_STEP = NODES_PER_STEP - 1 + BEST_MATCH, /* The first of those nodes may take several rows. */
    GAIN_DEPTH = 3,                                  /* A step's gain is estimated so many tokens deep. */
};

enum {
    NO_NODE = -1,
    COPY_OF_ROW_BEFORE = -2, /* The row is for the copy that the row before it offers, if that becomes a node. */
};

/* What all trees share while they grow. A step has a row for each node whose children it finds. */
typedef struct {
    Head head;
    const Pace *pace;
    const float *states;
    Cue *cues;      /* One for each row. */
    int64_t *nodes; /* The node of each row, or COPY_OF_ROW_BEFORE. */
    float *logits;  /* Room for one row's classes, padded to a multiple of LANES. */
} Growth;

/* The cue for the token after `text`. Its copy is what followed the latest of the best matches of the text's end. */
static Cue next_cue(const int32_t *text, int64_t length) {
    Cue cue = {.previous = text[length - 1], .before_previous = MASK, .copy = MASK, .match = 0};
    if (length > 1) cue.before_previous = text[length - 2];
    for (int64_t end = length - 1; end > 0 && cue.match < BEST_MATCH; end--) {
        /* Count how many tokens before `end` equal those at the end of the text. */
        const int64_t longest = min64(end, MATCH_STEPS[BEST_MATCH - 1]);
        int64_t equal = 0;
        while (equal < longest && text[end - 1 - equal] == text[length - 1 - equal]) equal++;
        while (cue.match < BEST_MATCH && equal >= MATCH_STEPS[cue.match]) {
            cue.match++;
            cue.copy = text[end];
        }
    }
    return cue;
}

/* The open node whose best child is expected to have the highest reach probability, if that is above `floor`. */
static int64_t most_promising_node(const Tree *tree, double floor) {
    if (tree->count >= tree->capacity) return NO_NODE;
    int64_t best = NO_NODE;
    double best_probability = floor;
    for (int64_t node = 0; node < tree->count; node++) {
        const Guess guess = tree->guesses[node];
        const double probability = guess.reach_probability * guess.child_confidence;
        if (guess.open && probability > best_probability) {
            best = node;
            best_probability = probability;
        }
    }
    return best;
}

/* ---- Before a step: choose its rows ---- */

/* Write the tokens on the way to a node behind the tree's context. */
static void write_branch(Tree *tree, int64_t node) {
    int32_t *branch = tree->text + tree->length;
    for (const Guess *guess = tree->guesses + node; guess->depth; guess = tree->guesses + guess->parent)
        branch[guess->depth - 1] = guess->token;
}

/* Fill in a row that predicts the token after `depth` tokens of the branch, and extend the branch by its copy. */
static void plan_row(Growth *growth, Tree *tree, int64_t row, int64_t node, int64_t depth) {
    const int64_t state_row = tree->rows[min64(depth, DENOISED - 1)];
    growth->nodes[row] = node;
    growth->cues[row] = next_cue(tree->text, tree->length + depth);
    growth->head.states[row] = growth->states + state_row * growth->head.adapter->head.hidden;
    tree->text[tree->length + depth] = growth->cues[row].copy;
}

/* Give a tree the step's rows from `row` on, and return where they end.
 *
 * The head's weights cost more to read than to use, so a step takes several nodes. It also looks ahead along the first
 * node's copy, and the longer that one's match is, the further it looks. */
static int64_t plan_rows(Growth *growth, Tree *tree, int64_t row) {
    for (int taken = 0; taken < NODES_PER_STEP; taken++) {
        const int64_t node = most_promising_node(tree, growth->pace->floor);
        if (node == NO_NODE) break;
        tree->guesses[node].open = 0;
        write_branch(tree, node);
        const int64_t depth = tree->guesses[node].depth;
        plan_row(growth, tree, row, node, depth);
        const int64_t rows = taken == 0 ? min64(growth->cues[row].match, tree->limit - depth) : 1;
        row++;
        for (int64_t ahead = 1; ahead < rows; ahead++) {
            plan_row(growth, tree, row, COPY_OF_ROW_BEFORE, depth + ahead);
            row++;
        }
    }
    return row;
}

/* ---- After a step: add the children ---- */

/* Find a row's `count` likeliest tokens, best first. */
static void rank_candidates(const Growth *growth, int64_t row, Candidate *candidates, int count) {
    const Adapter *adapter = growth->head.adapter;
    const int64_t size = adapter->readout.outputs;
    const int64_t padded = round_up(class_count(adapter), LANES);
    float *weights = growth->logits;
    read_logits(&growth->head, row, weights);
    for (int64_t j = class_count(adapter); j < padded; j++) weights[j] = -INFINITY;
    const float total = exponentiate(weights, padded);

    /* Keep a sorted list. The last class stands for many tokens, so it is no candidate. */
    for (int i = 0; i < count; i++) candidates[i] = (Candidate){0, 0};
    for (int64_t j = 0; j <= size + CLASS_OUTSIDE_COPY; j++) {
        if (!(weights[j] > candidates[count - 1].confidence)) continue;
        const int64_t token = j < size ? adapter->vocabulary[j] : max64(growth->cues[row].copy, 0);
        insert_sorted(candidates, count, (Candidate){token, weights[j]});
    }
    for (int i = 0; i < count; i++) candidates[i].confidence /= total;
}

/* Add those of a row's candidates that pay for a row in the backbone. Returns the child that is the row's copy. */
static int64_t add_children(const Growth *growth, Tree *tree, int64_t row, int64_t node) {
    const Pace *pace = growth->pace;
    Guess *parent = tree->guesses + node;
    parent->open = 0;
    Candidate candidates[SHORTLIST];
    rank_candidates(growth, row, candidates, tree->is_sampled ? SHORTLIST : CANDIDATES);
    if (tree->is_sampled) judge_shortlist(tree->noise, parent->depth, candidates);
    int64_t copy_node = NO_NODE;
    for (int i = 0; i < CANDIDATES && tree->count < tree->capacity; i++) {
        const double reach_probability = parent->reach_probability * candidates[i].confidence;
        if (!(reach_probability > pace->floor)) break;
        if (candidates[i].token == growth->cues[row].copy && copy_node == NO_NODE) copy_node = tree->count;
        tree->guesses[tree->count++] = (Guess){
            .token = candidates[i].token,
            .parent = node,
            .depth = parent->depth + 1,
            .open = parent->depth + 1 < tree->limit,
            .reach_probability = reach_probability,
            .child_confidence = pace->fresh + pace->carried * candidates[i].confidence,
        };
    }
    return copy_node;
}

static void extend_tree(const Growth *growth, Tree *tree, int64_t first_row, int64_t end_row) {
    int64_t copy_node = NO_NODE;
    for (int64_t row = first_row; row < end_row; row++) {
        const int64_t node = growth->nodes[row] == COPY_OF_ROW_BEFORE ? copy_node : growth->nodes[row];
        copy_node = node == NO_NODE ? NO_NODE : add_children(growth, tree, row, node);
    }
}

/* The reach probability that one more step may gain, beyond what only pays for the new nodes' rows. */
static double expected_gain(const Tree *tree, const Pace *pace) {
    const int64_t node = most_promising_node(tree, pace->floor);
    if (node == NO_NODE) return 0;
    double gain = 0;
    double reach_probability = tree->guesses[node].reach_probability;
    for (int ahead = 0; ahead < GAIN_DEPTH; ahead++) {
        reach_probability *= tree->guesses[node].child_confidence;
        gain += fmax(reach_probability - pace->floor, 0);
    }
    return gain;
}

/* ---- The loop ---- */

static int64_t check_trees(const Adapter *adapter, const Tree *trees, int64_t count) {
    for (const Tree *tree = trees; tree < trees + count; tree++) {
        if (tree->length < 1 || tree->limit < 1 || tree->capacity < 1) return BAD_SEGMENT;
        for (int64_t i = 0; i < tree->length; i++)
            if (tree->text[i] < 0 || tree->text[i] >= adapter->embedding.table.outputs) return BAD_TOKEN;
    }
    return DONE;
}

static void plant_root(Tree *tree) {
    tree->guesses[0] =
        (Guess){.token = MASK, .parent = NO_NODE, .open = 1, .reach_probability = 1, .child_confidence = 1};
    tree->count = 1;
    tree->steps = 0;
}

int64_t grow_trees(const Resources *resources, const Adapter *adapter, const float *states, const Pace *pace,
                   Tree *trees, int64_t count) {
    const int64_t fault = check_trees(adapter, trees, count);
    if (fault) return fault;
    const int64_t max_rows = count * ROWS_PER_STEP;
    Arena arena = {resources, 0};
    Growth growth = {.pace = pace, .states = states};
    plan_head(&growth.head, adapter, max_rows, &arena);
    growth.cues = TAKE(&arena, Cue, max_rows);
    growth.nodes = TAKE(&arena, int64_t, max_rows);
    growth.logits = take_floats(&arena, round_up(class_count(adapter), LANES));
    int64_t *first_rows = TAKE(&arena, int64_t, count + 1); /* Each tree's rows end where the next one's start. */
    if (is_exhausted(&arena)) return arena.used;

    for (int64_t i = 0; i < count; i++) plant_root(trees + i);
    first_rows[0] = 0;
    acquire_pool(resources);
    double gain = INFINITY;
    while (gain > pace->step_price) {
        for (int64_t i = 0; i < count; i++) first_rows[i + 1] = plan_rows(&growth, trees + i, first_rows[i]);
        const int64_t rows = first_rows[count];
        if (!rows) break;
        step_head(&growth.head, growth.cues, rows);
        gain = 0;
        for (int64_t i = 0; i < count; i++) {
            extend_tree(&growth, trees + i, first_rows[i], first_rows[i + 1]);
            if (first_rows[i + 1] > first_rows[i]) trees[i].steps++;
            gain += expected_gain(trees + i, pace);
        }
    }
    release_pool();
    return DONE;
}
