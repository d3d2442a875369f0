/* The engine's interface. `abi.py` mirrors it, and every field takes 8 bytes so that no compiler adds padding.
 *
 * The caller owns all memory. Activations are fp32, and rows lie one after another.
 *
 * Invariance: no sum's order depends on which rows share a call, on where keys lie, or on the number of threads. The
 * compiler must therefore not fuse or reorder arithmetic by itself: build with -ffp-contract=off. Vectors
 * are read through pointers of other types, which needs -fno-strict-aliasing.
 */
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API __attribute__((visibility("default")))
#endif

/* A call that computes returns one of these, or, before it has done anything, the bytes of scratch that it needs. */
enum { DONE = 0, BAD_TOKEN = -1, BAD_PARENT = -2, BAD_CELL = -3, BAD_POSITION = -4, BAD_SEGMENT = -5 };

typedef struct {
    uint8_t *scratch; /* aligned to 64 bytes */
    int64_t bytes, threads;
} Resources;

/* Weights come in blocks of GROUP inputs. Q8_0 and Q4_0 are GGUF's. INT4 is Q4_0 with a zero point in its header.
 * BF12 holds BF16's values in 12 bits: see `squeeze.h`. */
enum { GROUP = 32 };
typedef enum { F32, F16, BF16, BF12, Q8_0, Q4_0, INT4 } Format;

/* y = W (norm(x) * gain) + bias. If `gated`, W has 2 * outputs rows, and y is silu(first half) * second half. */
typedef struct {
    uint8_t *panels;
    const float *gain, *bias; /* each may be NULL */
    float *squares;           /* if not NULL, [inputs]: gets the squares of what W is multiplied with, added */
    int64_t format, inputs, outputs, gated;
    int64_t count;  /* of matrices: 1, or one for each expert. 0 marks a projection that a layer lacks. */
    int64_t strays; /* for BF12: the most that a panel has */
    int64_t normed;
    double eps;
} Projection;

/* An RMS norm. With no weight, a layer lacks it. */
typedef struct {
    const float *weight;
    double eps;
} Norm;

typedef struct {
    int64_t heads, kv_heads, dim, window; /* a window of 0 has no limit */
    int64_t rotary;                       /* if 0, queries and keys get no rotary embedding, and `angles` is not read */
    int64_t store, angles;                /* its places in `Batch.stores` and `Batch.angles` */
    Norm norm;                            /* [heads + kv_heads][dim] */
} Attention;

typedef struct {
    const float *kernel, *bias; /* [size][hidden], and [hidden] or NULL */
    int64_t size;
} Convolution;

typedef struct {
    const float *bias;
    int64_t chosen, normalised;
    double scale;
} Routing;

typedef enum { MIXER_NONE, MIXER_ATTENTION, MIXER_CONVOLUTION } MixerKind;
typedef enum { FEED_FORWARD_DENSE, FEED_FORWARD_EXPERTS } FeedForwardKind;

typedef struct {
    int64_t mixer, feed_forward; /* a MixerKind and a FeedForwardKind */
    Projection into, gate, out, router, up, down;
    Attention attention;
    Convolution convolution;
    Routing routing;
    Norm after_mixer, after_feed_forward;
    int64_t tapped; /* its input is returned */
} Layer;

typedef struct {
    const Layer *layers;
    int64_t depth, hidden;
} Stack;

/* One sequence's rows. The last `canvas` of them also see each other. The first `silent`, which are not all, are only
 * there to be seen: unless the pass is probed, their final states are zeros. */
typedef struct {
    int64_t rows, cached, canvas, silent;
    const int64_t *cells; /* [cached + rows] */
} Segment;

typedef struct {
    const float *table;    /* [length][2][pairs]: cosines and sines, for each position or else for each row */
    int64_t length, pairs; /* dimension i turns with i + pairs */
    int64_t by_row;
} Angles;

enum { MASK = -1, ROOT = -1 };

typedef struct {
    const Segment *segments;
    const int64_t *tokens;  /* [rows]; each token under MASK takes the next of `given` */
    const int64_t *parents; /* [rows], counted within the segment, or ROOT */
    int64_t count, rows;
    const float *given; /* [given_rows][hidden] */
    int64_t given_rows;
    void *const *stores; /* each [2 * kv_heads][capacity][dim], in fp16 if `half` */
    int64_t capacity, half;
    const Angles *angles;
    const float *tails; /* [convolutions][count * (size - 1)][hidden] */
    float *conv_inputs; /* out: [convolutions][count * (size - 1) + rows][hidden] */
    /* If not NULL, it sees and may change [rows][hidden]: each layer's mixer, feed-forward block and output. */
    void (*probe)(int64_t layer, int64_t place, float *value);
} Batch;

typedef struct {
    Projection table;
    const float *mask; /* [hidden], for MASK; may be NULL */
} Embedding;

typedef struct {
    Embedding embedding;
    Stack stack;
    Norm norm;
} Backbone;

/* An adapter's denoiser: see `engine/model/denoiser.py`. */
typedef struct {
    Embedding embedding;
    Projection context, token, cue, readout, extra;
    Stack body, head;
    const float *slots, *matches, *bias;
    const int64_t *vocabulary, *classes; /* class -> token, and token -> class */
    const int64_t *taps;                 /* which of a pass's `states` it starts from */
    int64_t slot_count;
} Adapter;

enum { CANDIDATES = 7, DENOISED = 3 };

/* A node of a draft. */
typedef struct {
    int64_t token, parent, depth;
    int64_t open;           /* its children are still to be found */
    double chance, promise; /* that it is reached and holds; the confidence to expect of its best child */
} Guess;

/* A draft that an adapter's head grows. */
typedef struct {
    int32_t *text;          /* [length + limit]: the context, and room for a branch */
    int64_t length, limit;  /* `limit` is the greatest depth */
    int64_t rows[DENOISED]; /* the states of its first slots; the last serves for all further ones */
    Guess *guesses;         /* out: [capacity]; the first is the root, and a parent comes before its children */
    int64_t capacity;
    int64_t count, steps; /* out */
} Tree;

/* When to stop drafting: see `engine/drafters/pacing.py`. */
typedef struct {
    double floor, step_price, fresh, carried;
} Pace;

API const char *instruction_set(void);
API int64_t checksum(const Resources *resources, const void *data, int64_t bytes, uint64_t *digest);

/* The size of `panels`, which must start as zeros. `pack` puts rows [count][blocks], in the projection's own format,
 * at row `first` of matrix number `matrix`. With `order`, row i is taken from row order[i]. */
API int64_t packed_bytes(const Projection *projection);
API int64_t pack(const Resources *resources, const Projection *projection, int64_t matrix, int64_t first, int64_t count,
                 const void *rows, const int64_t *order);

/* BF12 is not packed from rows, but from a whole projection in BF16. The first gives the `strays` that it will need. */
API int64_t count_strays(const Resources *resources, const Projection *wide, int64_t *strays);
API int64_t squeeze(const Resources *resources, const Projection *wide, const Projection *narrow);

/* weights: [rows][groups * GROUP] -> blocks of Q8_0 or INT4. The error at each input counts by its `importance`. */
API int64_t quantize(const Resources *resources, int64_t format, const float *weights, const float *importance,
                     int64_t rows, int64_t groups, uint8_t *blocks);

/* [rows][inputs] -> [rows][outputs]. */
API int64_t project(const Resources *resources, const Projection *projection, const float *x, int64_t rows, float *y);

/* logits: [rows][width] -> best: [rows][1 + 2 * count]: the sum of all, the places of the `count` largest, and their
 * values. The largest comes first, and of equal ones the earliest. */
API int64_t find_best(const Resources *resources, const float *logits, int64_t rows, int64_t width, int64_t count,
                      double *best);

/* x: [rows][hidden], in place. The batch's tokens are not read. */
API int64_t run_stack(const Resources *resources, const Stack *stack, const Batch *batch, float *x);

/* states: [rows][tapped layers + 1][hidden]; the last is the final one, after its norm. */
API int64_t forward(const Resources *resources, const Backbone *backbone, const Batch *batch, float *states);

/* last: for each segment, the backbone's states at its last cached token. -> states: [rows][hidden]. */
API int64_t denoise(const Resources *resources, const Adapter *adapter, const Batch *batch, const float *const *last,
                    float *states);

/* states: [rows][hidden], cues: [rows][4] -> logits: [rows][classes]. */
API int64_t adapter_logits(const Resources *resources, const Adapter *adapter, const float *states, const int64_t *cues,
                           int64_t rows, float *logits);

/* Grow the trees best first, for as long as that pays. */
API int64_t grow_trees(const Resources *resources, const Adapter *adapter, const float *states, const Pace *pace,
                       Tree *trees, int64_t count);
