/* An adapter's head, which turns a denoised state and a cue into the logits of the next token. */
#pragma once

#include "drafting.h"
#include "pass.h"

/* The classes that follow the draft vocabulary, counted from its end. */
enum { CLASS_OUTSIDE_COPY, CLASS_OTHER, SPECIAL_CLASSES };

INLINE int64_t class_count(const Adapter *adapter) { return adapter->readout.outputs + SPECIAL_CLASSES; }

/* The memory of the head's steps. Before a step, the caller fills in `states`. */
typedef struct {
    const Adapter *adapter;
    Pass pass;
    const Cue *cues;      /* One for each row of the current step. */
    const float **states; /* The denoised state of each row. */
    float *residual;      /* It first holds the cues' embeddings, and then the head's residual stream. */
    float *readouts;      /* The output of `Adapter.readout`. */
    float *extras;        /* The output of `Adapter.extra`. */
    void *product_scratch;
} Head;

/* Take from `arena` what steps of up to `rows` rows need. */
void plan_head(Head *head, const Adapter *adapter, int64_t rows, Arena *arena);

/* Run the head on `rows` rows. The caller must hold the pool. */
void step_head(Head *head, const Cue *cues, int64_t rows);

/* Write the logits of all classes for one row of the last step. */
void read_logits(const Head *head, int64_t row, float *logits);
