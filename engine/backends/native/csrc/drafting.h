/* The interface to what happens between passes: picking tokens, and drafting the next ones. */
#pragma once

#include "engine.h"

/* A match is a run of tokens at the end of a text that also occurs earlier. Its length is rounded down to these. */
#define MATCH_LENGTHS 1, 2, 3, 4, 6, 10, 16

enum {
    MATCH_KINDS = 16, /* The number of values that a cue's `match` can have. */
    CANDIDATES = 7,   /* The most children that a node of a draft can have. */
    DENOISED = 3,     /* The number of canvas positions that get a state of their own. */
};

/* The cut-offs, under the names of their options in `engine/decode/params.py`. They must be applied in this order. */
enum { TOP_K, TOP_P, MIN_P, TYPICAL_P, EPSILON_CUTOFF, ETA_CUTOFF };

typedef struct {
    int64_t kind;
    double value;
} Cutoff;

/* How a sequence samples. */
typedef struct {
    int64_t key;        /* Of its noise, as `noise.h` explains. */
    double temperature; /* It must be a normal, positive float. */
    const Cutoff *cutoffs;
    int64_t cutoff_count;
} Sampling;

/* What an adapter's head is told about the text before the token that it predicts. A token that is lacking is MASK. */
typedef struct {
    int64_t previous;
    int64_t before_previous;
    int64_t copy;  /* The token that followed the longest match. */
    int64_t match; /* How many of MATCH_LENGTHS that match reaches. */
} Cue;

/* An adapter's denoiser, as `engine/model/denoiser.py` defines it. Its body turns a canvas into states, and its head
 * turns a state and a cue into logits. The head's classes are the tokens of a small draft vocabulary, then a copy of a
 * token outside it, and then all other tokens together. */
typedef struct {
    Embedding embedding; /* The backbone's. */
    Projection context;  /* Reads the backbone's states at the last cached token. */
    Projection token;    /* Reads the embedding of a token on the canvas. */
    Projection cue;      /* Reads the embeddings of a cue's three tokens. */
    Projection readout;  /* Gives the logits of the draft vocabulary. */
    Projection extra;    /* Gives the logits of the last two classes, and a bonus for the copy. */
    Stack body;
    Stack head;
    const float *canvas_embeddings; /* [canvas_length][hidden]. Any later position takes the last. */
    const float *matches;           /* [MATCH_KINDS][hidden] */
    const float *bias;              /* One for each class. */
    const int64_t *vocabulary;      /* The token of each class in the draft vocabulary. */
    const int64_t *classes;         /* The class of each token. */
    const int64_t *feature_indices; /* Which of a token's states from `forward` the context reads. */
    int64_t canvas_length;
} Adapter;

/* A node of a draft. */
typedef struct {
    int64_t token;
    int64_t parent;
    int64_t depth;
    int64_t open;             /* If set, its children are still to be found. */
    double reach_probability; /* The probability that the backbone accepts this node and all its ancestors. */
    double child_confidence;  /* The confidence that its best child is expected to have. */
} Guess;

/* The noise that will decide a draft's tokens, as `engine/drafters/judging.py` explains. */
typedef struct {
    int64_t key;
    int64_t position; /* Of the first drafted token. */
    double level;
} Noise;

/* A draft that an adapter's head grows. The call fills in `guesses`, `count` and `steps`. */
typedef struct {
    int32_t *text;          /* [length + limit]: the context, and then room for one branch. */
    int64_t length;         /* The number of tokens in the context. */
    int64_t limit;          /* The greatest depth that a node may have. */
    int64_t rows[DENOISED]; /* The rows with the states of its first canvas positions. Later ones take the last. */
    int64_t is_sampled;     /* If not, `noise` is ignored. */
    Noise noise;
    Guess *guesses; /* [capacity]. The first is the root, and a parent comes before its children. */
    int64_t capacity;
    int64_t count;
    int64_t steps; /* The number of the head's steps in which this tree took part. */
} Tree;

/* When to stop drafting. `engine/drafters/pacing.py` sets the prices. */
typedef struct {
    double floor;      /* The reach probability above which a node pays for its row. */
    double step_price; /* The reach probability that one more step of the head must gain. */
    double fresh;      /* A node's child_confidence is fresh + carried * its own confidence. */
    double carried;
} Pace;

/* Find the `count` largest in each row of logits [rows][width]. A row of `best` gets the sum of all logits, then
 * `count` indices, and then their values. The largest comes first, and of equal ones the earliest. */
API int64_t find_best(const Resources *resources, const float *logits, int64_t rows, int64_t width, int64_t count,
                      double *best);

/* Sample from each row of scores [rows][width], with the noise of its position. A row of `picks` gets the sum of all
 * scores, the token, and its score. That is NaN if any score is, or if the largest is infinite. */
API int64_t sample(const Resources *resources, const Sampling *sampling, const float *scores, int64_t rows,
                   int64_t width, const int64_t *positions, double *picks);

/* Run an adapter's body, giving states [rows][hidden]. `last_states` has, for each segment, the backbone's states at
 * its last cached token. */
API int64_t denoise(const Resources *resources, const Adapter *adapter, const Batch *batch,
                    const float *const *last_states, float *states);

/* Run an adapter's head on a state and a cue for each row, giving logits [rows][classes]. */
API int64_t adapter_logits(const Resources *resources, const Adapter *adapter, const float *states, const Cue *cues,
                           int64_t rows, float *logits);

/* Grow `count` trees, likeliest node first, for as long as that pays. */
API int64_t grow_trees(const Resources *resources, const Adapter *adapter, const float *states, const Pace *pace,
                       Tree *trees, int64_t count);
