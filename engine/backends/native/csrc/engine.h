/* The interface to a pass: the layers, and the batch that they read. */
#pragma once

#include "weights.h"

/* ---- Layers ---- */

/* An RMS norm. */
typedef struct {
    int64_t enabled; /* If 0, the layer has no norm in this place. */
    const float *weight;
    double eps;
} Norm;

typedef struct {
    int64_t heads;
    int64_t kv_heads;
    int64_t head_dim;
    int64_t window;         /* How many positions a token sees, itself included. 0 means all. */
    int64_t forward_window; /* How many positions of a canvas a token sees from its own on. 0 means all. */
    int64_t rotary;         /* If 0, queries and keys get no rotary embedding. */
    int64_t gated;          /* If set, each head's output is scaled by the sigmoid of the layer's `gate`. */
    int64_t store_index;    /* Which of `Batch.stores` holds this layer's keys and values. */
    int64_t angles_index;   /* Which of `Batch.angles` rotates them, if `rotary`. */
    Norm head_norm;         /* For queries and keys. Its weight is [heads + kv_heads][head_dim]. */
} Attention;

/* LFM's short convolution, which has a kernel for each channel. */
typedef struct {
    const float *kernel; /* [size][hidden] */
    const float *bias;   /* [hidden], or NULL for none. */
    int64_t size;
} Convolution;

/* How a mixture of experts chooses among them. An expert's score is the sigmoid of the router's output. */
typedef struct {
    const float *bias;  /* [experts], or NULL for none. It counts in the choice, but not in the weights. */
    int64_t chosen;     /* The number of experts for each row. */
    int64_t normalised; /* If set, the chosen scores are divided by their sum. */
    double scale;
} Routing;

/* A mixer is the block of a layer through which a token reads other tokens. */
typedef enum { MIXER_NONE, MIXER_ATTENTION, MIXER_CONVOLUTION } MixerKind;
typedef enum { FEED_FORWARD_DENSE, FEED_FORWARD_EXPERTS } FeedForwardKind;

/* A mixer and then a feed-forward block, each of which adds its output to the residual stream. The fields that a
 * layer's kinds do not use are zeros. */
typedef struct {
    int64_t mixer;        /* A MixerKind. */
    int64_t feed_forward; /* A FeedForwardKind. */
    Projection into;      /* Gives queries, keys and values, or a convolution's two gates and its value. */
    Projection gate;      /* Gives a gate for each head of attention. */
    Projection out;       /* Gives the mixer's output. */
    Projection router;    /* Gives a score for each expert. */
    Projection up;
    Projection down;
    Attention attention;
    Convolution convolution;
    Routing routing;
    Norm after_mixer;
    Norm after_feed_forward;
    int64_t is_feature_layer; /* If set, `forward` returns this layer's input, for a drafter to read. */
} Layer;

typedef struct {
    const Layer *layers;
    int64_t depth;
    int64_t hidden;
    const float *layer_offsets; /* [depth][3][hidden], if batches have `modulations`. */
} Stack;

typedef struct {
    Projection table;  /* Row t of its matrix is the embedding of token t. */
    const float *mask; /* [hidden]: the embedding of MASK, or NULL if the model has none. */
} Embedding;

typedef struct {
    Embedding embedding;
    Stack stack;
    Norm norm;
} Backbone;

/* ---- Batches ---- */

enum {
    MASK = -1, /* The token that stands for a position that is still to be filled. */
    ROOT = -1, /* The parent of a row that directly follows its sequence's cached tokens. */
};

/* The rows that one sequence adds to a batch. Each sees the sequence's cached tokens, its ancestors and itself. */
typedef struct {
    int64_t rows;
    int64_t cached;          /* The number of tokens that the sequence has already read. */
    int64_t canvas;          /* This many of the last rows also see each other. */
    int64_t silent;          /* This many of the first rows, but never all, need no final states. See `pass.c`. */
    const int64_t *kv_slots; /* [cached + rows]: where each token's key and value lie in the stores. */
} Segment;

/* The angles of a rotary embedding, which turns each dimension i < pairs of a head together with i + pairs. */
typedef struct {
    const float *table; /* [length][2][pairs]: the cosines, and then the sines. */
    int64_t length;
    int64_t pairs;
    int64_t by_row; /* If set, the table is indexed by a token's row in the batch, and not by its position. */
} Angles;

/* The places in a layer at which the self-test may look. */
typedef enum { PROBE_MIXER, PROBE_FEED_FORWARD, PROBE_LAYER } ProbePlace;

/* The tokens of one pass, which form a forest, and the cache that they read and write. */
typedef struct {
    const Segment *segments;
    const int64_t *tokens;  /* [rows]. Each token below MASK stands for the next of `embeddings`. */
    const int64_t *parents; /* [rows]. A parent is counted within its segment, or is ROOT. */
    int64_t segment_count;
    int64_t rows;
    const float *embeddings; /* [embedding_count][hidden], such as an image's. */
    int64_t embedding_count;
    void *const *stores; /* Each is [2 * kv_heads][capacity][head_dim]: a layer's keys, and then its values. */
    int64_t capacity;    /* The number of KV slots in a store. */
    int64_t kv_in_fp16;  /* If 0, the stores hold fp32. */
    const Angles *angles;
    /* [convolutions][segment_count * (size - 1)][hidden]: the inputs that came just before each segment. */
    const float *conv_tails;
    /* [convolutions][segment_count * (size - 1) + rows][hidden]: receives the tails, and then each row's input. */
    float *conv_inputs;
    /* For uniform diffusion, or else NULL. It is [the rows of all canvases][hidden], and added to their embeddings. */
    const float *feedback;
    /* For uniform diffusion, or else NULL. It is [1 + segment_count][3][hidden]: a scale, a shift and a gate for the
     * rows outside the canvases, and then for each segment's canvas. Each layer adds its `layer_offsets` to them. */
    const float *modulations;
    /* If not NULL, this is shown the output [rows][hidden] at each ProbePlace of each layer, and may change it. */
    void (*probe)(int64_t layer, int64_t place, float *value);
} Batch;

/* ---- Functions ---- */

/* Run the backbone. Its states [rows][feature layers + 1][hidden] end with the final one, after its norm. */
API int64_t forward(const Resources *resources, const Backbone *backbone, const Batch *batch, float *states);
