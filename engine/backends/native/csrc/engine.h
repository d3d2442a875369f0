/* The native engine's interface. `abi.py` mirrors it, and every field takes 8 bytes so that no compiler adds padding.
 *
 * The caller owns all memory. Activations are fp32. A row holds one token's values, and rows lie one after another.
 *
 * The engine is invariant: no sum's order depends on which rows share a call, on where keys lie, or on the number of
 * threads. The compiler must therefore not fuse or reorder arithmetic by itself, so build with -ffp-contract=off.
 * Vectors are read through pointers of other types, which needs -fno-strict-aliasing.
 */
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API __attribute__((visibility("default")))
#endif

/* ---- Calls ---- */

/* A call returns DONE or one of these faults. If its scratch memory is too small, it does nothing, and returns the
 * number of bytes that it needs. */
enum { DONE = 0, BAD_TOKEN = -1, BAD_PARENT = -2, BAD_KV_SLOT = -3, BAD_POSITION = -4, BAD_SEGMENT = -5 };

/* Scratch memory and packed matrices must start at a multiple of this many bytes. */
enum { ALIGNMENT = 64 };

/* What a call may use. */
typedef struct {
    uint8_t *scratch;
    int64_t bytes; /* The size of `scratch`. */
    int64_t threads;
} Resources;

/* ---- Layers ---- */

/* A product goes through its inputs in groups of this size. For quantised weights, each group is rounded to 8 bits. */
enum { GROUP = 32 };

/* The ways in which weights can be stored. `formats.h` describes each. */
typedef enum { F32, F16, BF16, BF12, Q8_0, Q4_0, INT4, FORMAT_COUNT } Format;

/* A linear layer with what comes before and after it: y = W (rms_norm(x) * gain) + bias. */
typedef struct {
    uint8_t *panels;      /* The weights, in the layout of `panels.h`. */
    const float *gain;    /* [inputs], or NULL for none. */
    const float *bias;    /* One for each row of W, or NULL for none. */
    float *input_squares; /* [inputs], or NULL. For calibration, the squares of what meets W are added to it. */
    int64_t format;       /* A Format. */
    int64_t inputs;
    int64_t outputs;
    int64_t gated;        /* If set, W has 2 * outputs rows, and y is silu(first half) * second half. */
    int64_t matrices;     /* 1, or the number of experts. */
    int64_t max_outliers; /* For BF12, the most outliers that one panel has. */
    int64_t normed;       /* If 0, x is not normed. */
    double eps;
} Projection;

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
    int64_t window;       /* How many positions a token sees, itself included. 0 means all. */
    int64_t rotary;       /* If 0, queries and keys get no rotary embedding. */
    int64_t gated;        /* If set, each head's output is scaled by the sigmoid of the layer's `gate`. */
    int64_t store_index;  /* Which of `Batch.stores` holds this layer's keys and values. */
    int64_t angles_index; /* Which of `Batch.angles` rotates them, if `rotary`. */
    Norm head_norm;       /* For queries and keys. Its weight is [heads + kv_heads][head_dim]. */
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
    int64_t silent;          /* This many of the first rows, but never all, get zeros as final states, unless probed. */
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
    /* If not NULL, this is shown the output [rows][hidden] at each ProbePlace of each layer, and may change it. */
    void (*probe)(int64_t layer, int64_t place, float *value);
} Batch;

/* ---- Adapters ---- */

/* A match is a run of tokens at the end of a text that also occurs earlier. Its length is rounded down to these. */
#define MATCH_LENGTHS 1, 2, 3, 4, 6, 10, 16

enum {
    MATCH_KINDS = 16, /* The number of values that a cue's `match` can have. */
    CANDIDATES = 7,   /* The most children that a node of a draft can have. */
    DENOISED = 3,     /* The number of canvas positions that get a state of their own. */
};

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

/* A draft that an adapter's head grows. The call fills in `guesses`, `count` and `steps`. */
typedef struct {
    int32_t *text;          /* [length + limit]: the context, and then room for one branch. */
    int64_t length;         /* The number of tokens in the context. */
    int64_t limit;          /* The greatest depth that a node may have. */
    int64_t rows[DENOISED]; /* The rows with the states of its first canvas positions. Later ones take the last. */
    Guess *guesses;         /* [capacity]. The first is the root, and a parent comes before its children. */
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

/* ---- Functions ---- */

/* The name of the instruction set that this build uses. */
API const char *instruction_set(void);

/* Compute a digest of `data` that shows accidental damage. */
API int64_t checksum(const Resources *resources, const void *data, int64_t bytes, uint64_t *digest);

/* The number of bytes that a projection's `panels` need. They must start as zeros. */
API int64_t packed_bytes(const Projection *projection);

/* Put `count` rows of blocks, in the projection's format, into matrix number `matrix` from row `first` on. Unless
 * `order` is NULL, row i is taken from row order[i]. */
API int64_t pack(const Resources *resources, const Projection *projection, int64_t matrix, int64_t first, int64_t count,
                 const void *rows, const int64_t *order);

/* BF12 is not packed from rows, but encoded from a whole projection in BF16. The first call finds the `max_outliers`
 * that the second one's `bf12` must have. */
API int64_t count_outliers(const Resources *resources, const Projection *bf16, int64_t *max_outliers);
API int64_t encode_bf12(const Resources *resources, const Projection *bf16, const Projection *bf12);

/* Round weights [rows][groups * GROUP] to blocks of Q8_0 or INT4. Each input's error counts by its `importance`. */
API int64_t quantize(const Resources *resources, int64_t format, const float *weights, const float *importance,
                     int64_t rows, int64_t groups, uint8_t *blocks);

/* Apply a projection to x [rows][inputs], giving y [rows][outputs]. */
API int64_t project(const Resources *resources, const Projection *projection, const float *x, int64_t rows, float *y);

/* Find the `count` largest in each row of logits [rows][width]. A row of `best` gets the sum of all logits, then
 * `count` indices, and then their values. The largest comes first, and of equal ones the earliest. */
API int64_t find_best(const Resources *resources, const float *logits, int64_t rows, int64_t width, int64_t count,
                      double *best);

/* Run the layers on x [rows][hidden], in place. The batch's tokens are not read. */
API int64_t run_stack(const Resources *resources, const Stack *stack, const Batch *batch, float *x);

/* Run the backbone. Its states [rows][feature layers + 1][hidden] end with the final one, after its norm. */
API int64_t forward(const Resources *resources, const Backbone *backbone, const Batch *batch, float *states);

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
