/* The interface to a published block-diffusion drafter. `engine/drafters/dspark.py` explains what it computes. */
#pragma once

#include "drafting.h"

typedef struct {
    /* These turn the backbone's states into the context: */
    Projection features;               /* Reads some of a token's states, side by side. */
    const int64_t *feature_indices;    /* Which of them it reads. */
    int64_t states_per_row;            /* How many states `forward` gives for a token. */
    const Projection *keys_and_values; /* One for each layer of the body. They read the features. */

    /* These turn a canvas into states: */
    Embedding embedding;
    Stack body;
    Norm norm;
    int64_t block_size;     /* The length of a canvas. */
    int64_t first_position; /* The canvas position that predicts the next token. */

    /* These turn a state into candidates. Without a Markov head, its two projections are zeros. */
    Projection head;
    const int64_t *tokens;           /* The token that each of the head's outputs scores. */
    Projection markov_vectors;       /* Row t is the vector of token t. */
    Projection markov_head;          /* Turns the previous token's vector into a bias for the head's outputs. */
    const float *confidence_weights; /* For the state and then that vector, or NULL without a confidence head. */
    double confidence_bias;
    double max_odds; /* The noise changes a confidence only while the drafter's odds are within this factor of even. */
} BlockDrafter;

/* The likeliest tokens at one position, best first. */
typedef struct {
    int64_t tokens[CANDIDATES];
    double confidences[CANDIDATES];
} BlockPick;

/* One sequence's draft. The call fills in `picks` and `count`. */
typedef struct {
    double floor;     /* The draft ends with the first pick whose reach probability is not above this. */
    Noise noise;      /* Its level is 0 for greedy text. */
    BlockPick *picks; /* [block_size - first_position] */
    int64_t count;
} Block;

/* Store the drafter's keys and values for a batch, from the `states` that `forward` gave for it. */
API int64_t store_context(const Resources *resources, const BlockDrafter *drafter, const Batch *batch,
                          const float *states);

/* Draft a block for each segment of the batch, whose rows must be a whole canvas. */
API int64_t draft_blocks(const Resources *resources, const BlockDrafter *drafter, const Batch *batch, Block *blocks);
