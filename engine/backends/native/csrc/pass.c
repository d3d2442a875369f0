/* Running a pass: the embeddings, then each layer's two blocks, and then the final norm. */
#include "pass.h"

#include "embedding.h"
#include "rows.h"

/* ---- Adding a block's output to the residual stream ---- */

INLINE int is_probed(const Pass *pass) { return pass->batch && pass->batch->probe; }

static void probe(const Pass *pass, ProbePlace place, float *value) {
    if (is_probed(pass)) pass->batch->probe(pass->layer - pass->stack->layers, place, value);
}

typedef struct {
    const Pass *pass;
    const Norm *norm;
} ResidualJob;

static void add_output_row(const void *argument, int64_t row, int thread) {
    const ResidualJob *job = argument;
    const int64_t hidden = job->pass->hidden;
    float *output = job->pass->block_output + row * hidden;
    if (job->norm->enabled) normalise(output, hidden, job->norm->weight, job->norm->eps, output);
    add_row(job->pass->residual + row * hidden, output, hidden);
}

/* Norm `block_output` if the layer does so, and add it to the residual stream. */
static void add_block_output(const Pass *pass, ProbePlace place, const Norm *norm) {
    probe(pass, place, pass->block_output);
    const ResidualJob job = {pass, norm};
    parallel_for(add_output_row, &job, pass->row_count, ROW_GRAIN);
}

/* Run a block's last product. Unless its output is normed or probed, the product adds it to the stream itself. */
static void finish_block(const Pass *pass, ProbePlace place, const Projection *projection, const float *x,
                         const Norm *norm) {
    if (norm->enabled || is_probed(pass)) {
        multiply(projection, x, pass->row_count, pass->block_output, pass->product_scratch);
        add_block_output(pass, place, norm);
    } else {
        const Assignment all_rows = {.ends = &pass->row_count};
        multiply_assigned(projection, x, all_rows, pass->residual, ACCUMULATE, pass->product_scratch);
    }
}

/* ---- Silent rows ----
 *
 * Nothing reads the final states of most of a prompt's rows. After the last mixer no row reads another, so those rows
 * can skip the rest of the last layer. Their states are then zeros, or in a modulated layer meaningless.
 */

INLINE int is_silent(const Pass *pass, int64_t row) {
    const Segment *segment = pass->batch->segments + pass->rows[row].segment;
    return pass->rows[row].key < segment->cached + segment->silent;
}

/* Move the other rows together, and go on with those alone. */
static void drop_silent_rows(Pass *pass) {
    const int64_t hidden = pass->hidden;
    const int64_t mixed_width = pass->layer->out.inputs;
    int64_t kept = 0;
    for (int64_t row = 0; row < pass->row_count; row++) {
        if (is_silent(pass, row)) continue;
        if (kept != row) {
            copy_floats(pass->residual + kept * hidden, pass->residual + row * hidden, hidden);
            copy_floats(pass->mixed + kept * mixed_width, pass->mixed + row * mixed_width, mixed_width);
        }
        kept++;
    }
    pass->row_count = kept;
}

/* Move the rows that were kept back to their places among `all_rows`, and give the silent ones zeros. */
static void restore_silent_rows(Pass *pass, int64_t all_rows) {
    const int64_t hidden = pass->hidden;
    int64_t kept = pass->row_count;
    for (int64_t row = all_rows - 1; row >= kept; row--) {
        if (is_silent(pass, row)) {
            memset(pass->residual + row * hidden, 0, hidden * sizeof(float));
        } else {
            kept--;
            copy_floats(pass->residual + row * hidden, pass->residual + kept * hidden, hidden);
        }
    }
    pass->row_count = all_rows;
}

/* ---- Layers ---- */

static void run_mixer(Pass *pass) {
    const Layer *layer = pass->layer;
    switch ((MixerKind)layer->mixer) {
    case MIXER_NONE: return;
    case MIXER_ATTENTION: attend(pass); break;
    case MIXER_CONVOLUTION: convolve(pass); break;
    }
    const int is_last_layer = layer == pass->stack->layers + pass->stack->depth - 1;
    if (is_last_layer && !is_probed(pass)) drop_silent_rows(pass);
    finish_block(pass, PROBE_MIXER, &layer->out, pass->mixed, &layer->after_mixer);
}

static void run_feed_forward(Pass *pass) {
    const Layer *layer = pass->layer;
    switch ((FeedForwardKind)layer->feed_forward) {
    case FEED_FORWARD_DENSE:
        multiply(&layer->up, pass->residual, pass->row_count, pass->projected, pass->product_scratch);
        finish_block(pass, PROBE_FEED_FORWARD, &layer->down, pass->projected, &layer->after_feed_forward);
        break;
    case FEED_FORWARD_EXPERTS:
        mix_experts(pass);
        add_block_output(pass, PROBE_FEED_FORWARD, &layer->after_feed_forward);
        break;
    }
}

void run_layers(Pass *pass, float *residual, float *features, int64_t feature_stride) {
    const int64_t hidden = pass->hidden;
    const int64_t all_rows = pass->row_count;
    pass->residual = residual;
    for (int64_t depth = 0; depth < pass->stack->depth; depth++) {
        pass->layer = pass->stack->layers + depth;
        if (features && pass->layer->is_feature_layer) {
            for (int64_t row = 0; row < all_rows; row++)
                copy_floats(features + row * feature_stride, residual + row * hidden, hidden);
            features += hidden;
        }
        if (is_modulated(pass)) modulate(pass);
        run_mixer(pass);
        run_feed_forward(pass);
        restore_silent_rows(pass, all_rows);
        if (is_modulated(pass)) gate_update(pass);
        probe(pass, PROBE_LAYER, residual);
    }
}

/* ---- The whole backbone ---- */

typedef struct {
    const Backbone *backbone;
    const Batch *batch;
    float *residual;
    float *states;
    int64_t state_floats; /* The size of one row's states, of which the final one is the last. */
} ForwardJob;

static void embed_row(const void *argument, int64_t row, int thread) {
    const ForwardJob *job = argument;
    const int64_t token = job->batch->tokens[row];
    if (token >= MASK) embed(&job->backbone->embedding, token, job->residual + row * job->backbone->stack.hidden);
}

/* Fill in the rows whose embeddings come with the batch. */
static void copy_batch_embeddings(const ForwardJob *job) {
    const int64_t hidden = job->backbone->stack.hidden;
    const float *next = job->batch->embeddings;
    for (int64_t row = 0; row < job->batch->rows; row++) {
        if (job->batch->tokens[row] >= MASK) continue;
        copy_floats(job->residual + row * hidden, next, hidden);
        next += hidden;
    }
}

static void write_final_state(const void *argument, int64_t row, int thread) {
    const ForwardJob *job = argument;
    const Norm norm = job->backbone->norm;
    const int64_t hidden = job->backbone->stack.hidden;
    float *final_state = job->states + (row + 1) * job->state_floats - hidden;
    normalise(job->residual + row * hidden, hidden, norm.weight, norm.eps, final_state);
}

static int64_t count_feature_layers(const Stack *stack) {
    int64_t count = 0;
    for (int64_t depth = 0; depth < stack->depth; depth++)
        if (stack->layers[depth].is_feature_layer) count++;
    return count;
}

int64_t forward(const Resources *resources, const Backbone *backbone, const Batch *batch, float *states) {
    const Stack *stack = &backbone->stack;
    if (check_tokens(&backbone->embedding, batch) != DONE) return BAD_TOKEN;
    Arena arena = {resources, 0};
    const ForwardJob job = {
        .backbone = backbone,
        .batch = batch,
        .residual = take_floats(&arena, batch->rows * stack->hidden),
        .states = states,
        .state_floats = (count_feature_layers(stack) + 1) * stack->hidden,
    };
    Pass pass;
    const int64_t status = plan_pass(&pass, stack, batch, batch->rows, &arena);
    if (status != DONE) return status;

    copy_batch_embeddings(&job);
    acquire_pool(resources);
    parallel_for(embed_row, &job, batch->rows, 1);
    if (batch->feedback) add_feedback(batch, stack->hidden, job.residual);
    run_layers(&pass, job.residual, states, job.state_floats);
    parallel_for(write_final_state, &job, batch->rows, 2 * ROW_GRAIN);
    release_pool();
    return DONE;
}
