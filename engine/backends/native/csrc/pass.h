/* The state of one pass through a stack of layers, which its steps share. */
#pragma once

#include "engine.h"
#include "product.h"

/* A token's place in the forest. A segment's keys are numbered: first its cached tokens, and then its rows. */
typedef struct {
    int64_t segment;
    int64_t key;      /* The number of this row's own key. */
    int64_t position; /* In a chain, it equals `key`. On a side branch of a tree, it is less. */
    int64_t parent;   /* A row of the batch, or ROOT. */
    /* The row sees every key below this number. If its own key is not among those, it is on a side branch, and sees
     * its other ancestors and itself too. */
    int64_t visible_prefix;
} Row;

/* Neighbouring rows of one segment, which attend together. */
typedef struct {
    int64_t first_row;
    int64_t rows;
} Band;

enum { MAX_BAND_ROWS = 16 };

/* The scratch memory of a mixture of experts. A pair is a row together with one of the experts that it chose. */
typedef struct {
    float *weights;         /* [rows][chosen]: how much each pair's output counts. */
    int64_t *experts;       /* [rows][chosen]: each pair's expert. */
    int64_t *sorted_places; /* [rows][chosen]: each pair's place, once the pairs are sorted by expert. */
    int64_t *sorted_rows;   /* [rows * chosen]: the row of the pair in each sorted place. */
    int64_t *expert_ends;   /* [experts]: where each expert's sorted pairs end. */
} ExpertPairs;

typedef struct {
    const Stack *stack;
    const Batch *batch; /* It may be NULL if no layer has a mixer. */
    const Layer *layer; /* The one that is running. */
    int64_t hidden;
    int64_t row_count;
    Row *rows;
    Band *bands;
    int64_t band_count;
    int64_t convolutions_done;

    float *residual;     /* [rows][hidden]: the residual stream. */
    float *block_output; /* [rows][hidden]: a block's output, where it is not added to the stream at once. */
    float *projected;    /* The output of a block's first product. */
    float *mixed;        /* The input of a mixer's last product, or the outputs of the experts. */
    float *unmodulated;  /* [rows][hidden]: the layer's input, if the batch has modulations. */
    void *product_scratch;
    uint8_t *thread_scratch; /* [threads][thread_scratch_bytes], for attention. */
    int64_t thread_scratch_bytes;
    ExpertPairs pairs;
} Pass;

/* Check the batch, lay it out, and take from `arena` what a pass of up to `row_count` rows needs, but for the residual
 * stream. Returns DONE, a fault, or the bytes that the arena needs if it is exhausted. */
int64_t plan_pass(Pass *pass, const Stack *stack, const Batch *batch, int64_t row_count, Arena *arena);

/* Run the layers on `residual`, in place. Unless `features` is NULL, each of its rows, which lie `feature_stride`
 * floats apart, gets the feature layers' inputs, one after another. */
void run_layers(Pass *pass, float *residual, float *features, int64_t feature_stride);

/* The blocks of a layer, which read `residual`. The two mixers write `mixed`, and experts write `block_output`. */
void attend(Pass *pass);
void convolve(Pass *pass);
void mix_experts(Pass *pass);

/* The first step of `attend`: project the rows, and store their keys and values. */
void project_and_store(Pass *pass);

/* The steps of uniform diffusion, for a batch that has `feedback` and `modulations`. The first is for the embeddings,
 * and the other two enclose each layer. */
void add_feedback(const Batch *batch, int64_t hidden, float *residual);
void modulate(const Pass *pass);
void gate_update(const Pass *pass);

INLINE int is_modulated(const Pass *pass) { return pass->batch && pass->batch->modulations; }

/* The scratch memory that one thread needs to attend to a segment of so many keys. */
int64_t attention_bytes(const Attention *attention, int64_t keys);
