/* Looking up the embeddings of tokens. */
#pragma once

#include "engine.h"
#include "panels.h"
#include "rows.h"

/* Write a token's embedding to `to`. Any token below 0 gets the mask's. */
INLINE void embed(const Embedding *embedding, int64_t token, float *to) {
    if (token < 0) copy_floats(to, embedding->mask, embedding->table.inputs);
    else read_row(&embedding->table, token, to);
}

/* Check that each of a batch's tokens has an embedding, either in the table or in the batch. */
INLINE int64_t check_tokens(const Embedding *embedding, const Batch *batch) {
    int64_t from_batch = 0;
    for (int64_t row = 0; row < batch->rows; row++) {
        const int64_t token = batch->tokens[row];
        if (token >= embedding->table.outputs) return BAD_TOKEN;
        if (token == MASK && !embedding->mask) return BAD_TOKEN;
        if (token < MASK) from_batch++;
    }
    return from_batch == batch->embedding_count ? DONE : BAD_TOKEN;
}
