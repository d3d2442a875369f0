/* An adapter's denoising pass and its head. `engine/model/denoiser.py` computes the same in torch. */
#include "adapter.h"

#include "embedding.h"
#include "rows.h"

static const double NORM_EPS = 1e-6;
static const float IMPOSSIBLE_LOGIT = -1e4f;

/* ---- The denoising pass ---- */

/* Norm the backbone's states that the adapter reads, and lay them side by side for each segment. */
static void gather_features(const Adapter *adapter, const float *const *last_states, int64_t segments, float *to) {
    const int64_t backbone_hidden = adapter->token.inputs;
    const int64_t features = adapter->context.inputs / backbone_hidden;
    for (int64_t segment = 0; segment < segments; segment++) {
        for (int64_t i = 0; i < features; i++) {
            const float *state = last_states[segment] + adapter->feature_indices[i] * backbone_hidden;
            normalise(state, backbone_hidden, NULL, NORM_EPS, to + (segment * features + i) * backbone_hidden);
        }
    }
}

int64_t denoise(const Resources *resources, const Adapter *adapter, const Batch *batch, const float *const *last_states,
                float *states) {
    const int64_t backbone_hidden = adapter->token.inputs;
    const int64_t hidden = adapter->body.hidden;
    const int64_t rows = batch->rows;
    const int64_t segments = batch->segment_count;
    if (check_tokens(&adapter->embedding, batch) != DONE) return BAD_TOKEN;
    Arena arena = {resources, 0};
    float *contexts = take_floats(&arena, segments * adapter->context.inputs);
    float *embeddings = take_floats(&arena, rows * backbone_hidden);
    const int64_t scratch_bytes =
        max64(product_bytes(&adapter->context, segments), product_bytes(&adapter->token, rows));
    void *product_scratch = take_bytes(&arena, scratch_bytes);
    Pass pass;
    const int64_t status = plan_pass(&pass, &adapter->body, batch, rows, &arena);
    if (status != DONE) return status;

    acquire_pool(resources);
    /* A segment's context comes from the backbone's states at its last cached token. */
    gather_features(adapter, last_states, segments, contexts);
    multiply(&adapter->context, contexts, segments, contexts, product_scratch);

    /* A row's input is the sum of its token, its segment's context and its position on the canvas. */
    for (int64_t r = 0; r < rows; r++) embed(&adapter->embedding, batch->tokens[r], embeddings + r * backbone_hidden);
    multiply(&adapter->token, embeddings, rows, states, product_scratch);
    for (int64_t r = 0; r < rows; r++) {
        const Row row = pass.rows[r];
        const int64_t position = min64(row.key - batch->segments[row.segment].cached, adapter->canvas_length - 1);
        add_row(states + r * hidden, contexts + row.segment * hidden, hidden);
        add_row(states + r * hidden, adapter->canvas_embeddings + position * hidden, hidden);
    }
    run_layers(&pass, states, NULL, 0);
    release_pool();
    return DONE;
}

/* ---- The head ---- */

enum { CUE_TOKENS = 3 };

/* The outputs of `Adapter.extra`. */
enum { EXTRA_OUTSIDE_COPY, EXTRA_OTHER, EXTRA_COPY_BONUS, EXTRAS };

void plan_head(Head *head, const Adapter *adapter, int64_t rows, Arena *arena) {
    head->adapter = adapter;
    head->states = TAKE(arena, const float *, rows);
    head->residual = take_floats(arena, rows * adapter->cue.inputs);
    head->readouts = take_floats(arena, rows * adapter->readout.outputs);
    head->extras = take_floats(arena, rows * EXTRAS);
    const int64_t output_bytes = max64(product_bytes(&adapter->readout, rows), product_bytes(&adapter->extra, rows));
    head->product_scratch = take_bytes(arena, max64(product_bytes(&adapter->cue, rows), output_bytes));
    /* With no batch there can be no fault, and the caller asks the arena whether it is exhausted. */
    plan_pass(&head->pass, &adapter->head, NULL, rows, arena);
}

static void embed_cue_token(const void *argument, int64_t item, int thread) {
    const Head *head = argument;
    const Cue cue = head->cues[item / CUE_TOKENS];
    const int64_t tokens[CUE_TOKENS] = {cue.previous, cue.before_previous, cue.copy};
    const int64_t backbone_hidden = head->adapter->token.inputs;
    float *embedding = head->residual + item * backbone_hidden;
    embed(&head->adapter->embedding, tokens[item % CUE_TOKENS], embedding);
    normalise(embedding, backbone_hidden, NULL, NORM_EPS, embedding);
}

void step_head(Head *head, const Cue *cues, int64_t rows) {
    const Adapter *adapter = head->adapter;
    const int64_t hidden = adapter->head.hidden;
    head->cues = cues;
    head->pass.row_count = rows;

    /* A row's input is the sum of its cue's tokens, its denoised state and the length of its match. */
    parallel_for(embed_cue_token, head, CUE_TOKENS * rows, 1);
    multiply(&adapter->cue, head->residual, rows, head->residual, head->product_scratch);
    for (int64_t r = 0; r < rows; r++) {
        add_row(head->residual + r * hidden, head->states[r], hidden);
        add_row(head->residual + r * hidden, adapter->matches + cues[r].match * hidden, hidden);
    }
    run_layers(&head->pass, head->residual, NULL, 0);
    multiply(&adapter->readout, head->residual, rows, head->readouts, head->product_scratch);
    multiply(&adapter->extra, head->residual, rows, head->extras, head->product_scratch);
}

void read_logits(const Head *head, int64_t row, float *logits) {
    const Adapter *adapter = head->adapter;
    const int64_t size = adapter->readout.outputs;
    const float *readout = head->readouts + row * size;
    const float *extra = head->extras + row * EXTRAS;

    /* The draft vocabulary's logits are centred on zero. */
    vec sums = {0};
    for (int64_t j = 0; j < size; j += LANES) sums += load_partial(readout + j, size - j);
    const float mean = sum_lanes(sums) / size;
    for (int64_t j = 0; j < size; j++) logits[j] = readout[j] - mean + adapter->bias[j];

    /* The cue's copy gets a bonus if it is in the draft vocabulary, and a class of its own if it is not. */
    const int64_t copy = head->cues[row].copy;
    float outside_copy = IMPOSSIBLE_LOGIT;
    if (copy != MASK) {
        if (adapter->classes[copy] < size) logits[adapter->classes[copy]] += extra[EXTRA_COPY_BONUS];
        else outside_copy = extra[EXTRA_OUTSIDE_COPY];
    }
    logits[size + CLASS_OUTSIDE_COPY] = outside_copy + adapter->bias[size + CLASS_OUTSIDE_COPY];
    logits[size + CLASS_OTHER] = extra[EXTRA_OTHER] + adapter->bias[size + CLASS_OTHER];
}

static int is_valid_cue(const Adapter *adapter, Cue cue) {
    const int64_t tokens[CUE_TOKENS] = {cue.previous, cue.before_previous, cue.copy};
    for (int i = 0; i < CUE_TOKENS; i++)
        if (tokens[i] < MASK || tokens[i] >= adapter->embedding.table.outputs) return 0;
    return cue.match >= 0 && cue.match < MATCH_KINDS;
}

int64_t adapter_logits(const Resources *resources, const Adapter *adapter, const float *states, const Cue *cues,
                       int64_t rows, float *logits) {
    for (int64_t r = 0; r < rows; r++)
        if (!is_valid_cue(adapter, cues[r])) return BAD_TOKEN;
    Arena arena = {resources, 0};
    Head head;
    plan_head(&head, adapter, rows, &arena);
    if (is_exhausted(&arena)) return arena.used;
    for (int64_t r = 0; r < rows; r++) head.states[r] = states + r * adapter->head.hidden;
    acquire_pool(resources);
    step_head(&head, cues, rows);
    release_pool();
    for (int64_t r = 0; r < rows; r++) read_logits(&head, r, logits + r * class_count(adapter));
    return DONE;
}
