/* Random backbones, and a pass through them in float64. */
#pragma once

#include "checks.h"

enum { DEPTH = 3, VOCABULARY = 53, POSITIONS = 160, CELLS = 400 };

typedef struct {
    const char *mixers; /* a letter for each layer: (a)ttention, with the (w)indow or (n)o rotary, (c)onvolution */
    Format format;
    int64_t hidden, heads, kv_heads, dim, pairs, window, kernel, experts, chosen;
    int half, by_row, extras; /* the extras are biases, gates, and norms of heads and of the blocks' outputs */
} Design;

typedef struct {
    Matrix into, gate, out, router, up, down;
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
} Model;

/* All layers but the second are tapped. */
enum { STATES = DEPTH };
Model *random_model(Design design);

/* A token, with all that later ones read of it. */
typedef struct Node {
    const struct Node *parent;
    int64_t token, position, silent;
    const float *given;
    double *x, *mixed[DEPTH], *states; /* `mixed` has queries, keys and values, or a convolution's three parts */
    const float *found;                /* the engine's states */
} Node;

/* Read new nodes, of which the last `canvas` also see each other. */
void read_nodes(const Model *model, Node *nodes, int64_t count, int64_t canvas);
