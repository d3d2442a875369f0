/* Random backbones, and a pass through them in float64. */
#pragma once

#include "checks.h"

enum { DEPTH = 3, VOCABULARY = 53, POSITIONS = 160, KV_SLOTS = 400 };

typedef struct {
    const char *mixers; /* a letter for each layer: (a)ttention, with the (w)indow or (n)o rotary, (c)onvolution */
    Format format;
    int64_t hidden;
    int64_t heads;
    int64_t kv_heads;
    int64_t dim;
    int64_t pairs;
    int64_t window;
    int64_t kernel;
    int64_t experts;
    int64_t chosen;
    int half; /* If set, keys and values are stored in fp16. */
    int by_row;
    int extras;      /* If set, there are biases, gates, and norms of heads and of the blocks' outputs. */
    int conditioned; /* If set, layers are modulated, and a canvas has feedback. */
} Design;

typedef struct {
    Matrix into;
    Matrix gate;
    Matrix out;
    Matrix router;
    Matrix up;
    Matrix down;
} Weights;

typedef struct {
    Design design;
    Backbone backbone;
    Layer layers[DEPTH];
    Weights weights[DEPTH];
    Matrix table;
    Angles angles;
    void *stores[DEPTH];
    int64_t convolutions;
    const float *clean_modulation; /* [3][hidden], or NULL. It is for the tokens outside a canvas. */
} Model;

/* All layers but the second are feature layers. */
enum { STATES = DEPTH };
Model *random_model(Design design);

/* A token, with all that later ones read of it. */
typedef struct Node {
    const struct Node *parent;
    int64_t token;
    int64_t position;
    int64_t silent;
    const float *embedding;  /* For a token below MASK. */
    const float *modulation; /* [3][hidden], or NULL. */
    const float *feedback;   /* [hidden], or NULL. */
    double *x;
    double *layer_input;
    double *modulated_input;
    double *mixed[DEPTH]; /* Queries, keys and values, or a convolution's three parts. */
    double *states;
    const float *computed; /* the engine's states */
} Node;

/* Read new nodes, of which the last `canvas` also see each other. */
void read_nodes(const Model *model, Node *nodes, int64_t count, int64_t canvas);

/* What follows a pass of uniform diffusion. `check_forests` calls it. */
void check_beliefs(void);
