/* Whole passes: against the reference, against themselves in other company, and with faulty batches. */
#include "model.h"

enum { SEQUENCES = 3, ROUNDS = 4, MOST_ROWS = 33, SEQUENCE_KV_SLOTS = KV_SLOTS / SEQUENCES };

/* What a cache knows of a sequence. Its KV slots are scattered, and hold NaNs until they are written. */
typedef struct {
    const Node *last;
    int64_t length;
    int64_t *kv_slots;
    float *tails; /* [convolutions][kernel - 1][hidden] */
} Sequence;

/* What a sequence reads in one pass. */
typedef struct {
    Sequence *sequence;
    int64_t rows;
    int64_t canvas;
    int64_t silent;
    int64_t parents[SEQUENCE_KV_SLOTS];
    Node *nodes;
    const float *conv_inputs; /* of its first row, in the first convolution */
} Reading;

static int64_t tail_floats(const Model *model) {
    return model->convolutions ? (model->design.kernel - 1) * model->design.hidden : 0;
}

static Sequence new_sequence(const Model *model, int64_t *kv_slots) {
    return (Sequence){NULL, 0, kv_slots, floats(model->convolutions * tail_floats(model), 0, 0)};
}

/* A chain, a tree or a canvas. */
static Reading random_reading(const Model *model, Sequence *sequence) {
    const int64_t rows = below(4) ? 1 + below(MOST_ROWS) : 1;
    const int64_t kind = below(4);
    const int64_t trunk = below(rows);
    Reading reading = {sequence,        rows, kind == 0 ? 1 + below(rows) : 0, below(2) * below(rows), {0},
                       NEW(Node, rows), NULL};
    const int64_t hidden = model->design.hidden;
    const float *noisy_modulation = model->design.conditioned ? floats(3 * hidden, 0, 0.2) : NULL;
    EACH (i, rows) {
        reading.parents[i] = kind < 2 || i < trunk || below(3) ? i - 1 : below(i + 1) - 1;
        const Node *parent = reading.parents[i] == ROOT ? sequence->last : reading.nodes + reading.parents[i];
        const int64_t token = below(6) ? below(VOCABULARY) : MASK - below(3);
        reading.nodes[i] = (Node){.parent = parent,
                                  .token = token,
                                  .position = parent ? parent->position + 1 : 0,
                                  .silent = i < reading.silent};
        if (token < MASK) reading.nodes[i].embedding = floats(hidden, 0, 1);
        const int is_noisy = noisy_modulation && i >= rows - reading.canvas;
        reading.nodes[i].modulation = is_noisy ? noisy_modulation : model->clean_modulation;
        if (is_noisy) reading.nodes[i].feedback = floats(hidden, 0, 1);
    }
    return reading;
}

static void describe_conditioning(const Model *model, const Reading *readings, Batch *batch) {
    const int64_t hidden = model->design.hidden;
    int64_t canvas_rows = 0;
    EACH (s, batch->segment_count) canvas_rows += readings[s].canvas;
    float *feedback = NEW(float, (canvas_rows * hidden));
    float *modulations = NEW(float, (1 + batch->segment_count) * 3 * hidden);
    batch->feedback = feedback;
    batch->modulations = memcpy(modulations, model->clean_modulation, 3 * hidden * sizeof(float));
    EACH (s, batch->segment_count)
        EACH (i, readings[s].canvas) {
            const Node *node = readings[s].nodes + readings[s].rows - readings[s].canvas + i;
            memcpy(modulations + (1 + s) * 3 * hidden, node->modulation, 3 * hidden * sizeof(float));
            memcpy(feedback, node->feedback, hidden * sizeof(float));
            feedback += hidden;
        }
}

static Batch describe(const Model *model, const Reading *readings, int64_t count) {
    const int64_t hidden = model->design.hidden;
    const int64_t tail = tail_floats(model);
    const int64_t turning = 2 * model->angles.pairs;
    Batch batch = {.segment_count = count,
                   .stores = model->stores,
                   .capacity = KV_SLOTS,
                   .kv_in_fp16 = model->design.half,
                   .angles = &model->angles};
    EACH (s, count)
        EACH (i, readings[s].rows) {
            batch.rows++;
            batch.embedding_count += readings[s].nodes[i].token < MASK;
        }
    Segment *segments = NEW(Segment, count);
    int64_t *tokens = NEW(int64_t, batch.rows);
    int64_t *parents = NEW(int64_t, batch.rows);
    int64_t row = 0;
    int64_t next = 0;
    float *embeddings = NEW(float, (batch.embedding_count * hidden));
    float *tails = NEW(float, model->convolutions * count * tail);
    float *angles = NEW(float, (batch.rows * turning));
    EACH (s, count) {
        const Reading *reading = readings + s;
        const int64_t keys = reading->sequence->length + reading->rows;
        segments[s] = (Segment){.rows = reading->rows,
                                .cached = reading->sequence->length,
                                .canvas = reading->canvas,
                                .silent = reading->silent};
        segments[s].kv_slots = memcpy(NEW(int64_t, keys), reading->sequence->kv_slots, keys * sizeof(int64_t));
        EACH (c, model->convolutions)
            memcpy(tails + (c * count + s) * tail, reading->sequence->tails + c * tail, tail * 4);
        for (const Node *node = reading->nodes; node < reading->nodes + reading->rows; node++, row++) {
            tokens[row] = node->token;
            parents[row] = reading->parents[node - reading->nodes];
            if (node->token < MASK) memcpy(embeddings + next++ * hidden, node->embedding, hidden * 4);
            memcpy(angles + row * turning, model->angles.table + node->position * turning, turning * 4);
        }
    }
    const Angles by_row = {.table = angles, .length = batch.rows, .pairs = model->angles.pairs, .by_row = 1};
    if (model->design.by_row) batch.angles = memcpy(NEW(Angles, 1), &by_row, sizeof by_row);
    batch.segments = segments;
    batch.tokens = tokens;
    batch.parents = parents;
    batch.embeddings = embeddings;
    batch.conv_tails = tails;
    batch.conv_inputs = NEW(float, model->convolutions *(count * tail + batch.rows * hidden));
    if (model->design.conditioned) describe_conditioning(model, readings, &batch);
    return batch;
}

/* Returns the floats that lie between one convolution's inputs and the next one's. */
static int64_t run_pass(const Model *model, Reading *readings, int64_t count) {
    const Batch batch = describe(model, readings, count);
    const int64_t hidden = model->design.hidden;
    float *states = NEW(float, batch.rows * STATES * hidden);
    RUN(1 + below(3), forward, &model->backbone, &batch, states);
    int64_t row = 0;
    EACH (s, count) {
        readings[s].conv_inputs =
            batch.conv_inputs + (model->convolutions ? count * tail_floats(model) + row * hidden : 0);
        EACH (i, readings[s].rows) readings[s].nodes[i].computed = states + row++ * STATES * hidden;
    }
    return count * tail_floats(model) + batch.rows * hidden;
}

/* Keep the path to `row`. Its KV slots trade places with those that were next. */
static void commit(const Model *model, const Reading *reading, int64_t row, int64_t cached, int64_t stride) {
    if (row == ROOT) return;
    commit(model, reading, reading->parents[row], cached, stride);
    Sequence *s = reading->sequence;
    const int64_t hidden = model->design.hidden;
    const int64_t tail = tail_floats(model);
    const int64_t kv_slot = s->kv_slots[cached + row];
    s->kv_slots[cached + row] = s->kv_slots[s->length];
    s->kv_slots[s->length++] = kv_slot;
    s->last = reading->nodes + row;
    EACH (c, tail ? model->convolutions : 0) {
        memmove(s->tails + c * tail, s->tails + c * tail + hidden, (tail - hidden) * 4);
        memcpy(s->tails + (c + 1) * tail - hidden, reading->conv_inputs + c * stride + row * hidden, hidden * 4);
    }
}

/* Integer formats round their inputs, and one flipped rounding moves all that follows. So only their embeddings count.
 */
static void compare(const Model *model, const Reading *reading) {
    const Design *d = &model->design;
    for (const Node *node = reading->nodes; node < reading->nodes + reading->rows; node++)
        EACH (k, (d->format < Q8_0 ? STATES : 1) * d->hidden) {
            const int silent = node->silent && k >= (STATES - 1) * d->hidden;
            if (silent && d->conditioned) continue;
            const double wanted = silent ? 0 : node->states[k];
            const double allowed = silent || k < d->hidden ? 0 : (d->half ? 5e-3 : 1e-4) * (1 + fabs(wanted));
            REQUIRE(fabs(node->computed[k] - wanted) <= allowed, "%s of %d, position %d, float %d: %g is not %g",
                    d->mixers, (int)d->hidden, (int)node->position, (int)k, node->computed[k], wanted);
        }
}

/* The same pass with no silent rows has the same bits, and the final states that those lacked. */
static void read_aloud(const Model *model, const Reading *readings) {
    Reading loud[SEQUENCES];
    EACH (s, SEQUENCES) {
        loud[s] = readings[s];
        loud[s].silent = 0;
        loud[s].nodes = memcpy(NEW(Node, loud[s].rows), readings[s].nodes, loud[s].rows * sizeof(Node));
    }
    run_pass(model, loud, SEQUENCES);
    EACH (s, SEQUENCES)
        EACH (i, loud[s].rows) {
            Node *node = readings[s].nodes + i;
            REQUIRE(
                !memcmp(node->computed, loud[s].nodes[i].computed, (STATES - node->silent) * model->design.hidden * 4),
                "%s of %d: silent rows change row %d", model->design.mixers, (int)model->design.hidden, (int)i);
            node->computed = loud[s].nodes[i].computed;
        }
}

/* The sequence's text, read alone as one chain, has the bits that it had in its trees. */
static void read_again(const Model *model, const Sequence *old) {
    Sequence fresh = new_sequence(model, shuffled(KV_SLOTS));
    Reading chain = {&fresh, old->length, 0, 0, {0}, NEW(Node, old->length), NULL};
    for (const Node *node = old->last; node; node = node->parent) {
        chain.nodes[node->position] = *node;
        chain.parents[node->position] = node->position - 1;
    }
    run_pass(model, &chain, 1);
    for (const Node *node = old->last; node; node = node->parent)
        REQUIRE(!memcmp(node->computed, chain.nodes[node->position].computed, STATES * model->design.hidden * 4),
                "%s of %d: position %d has other bits", model->design.mixers, (int)model->design.hidden,
                (int)node->position);
}

static const Design designs[] = {
    {"aca", F32, .hidden = 37, .heads = 6, .kv_heads = 2, .dim = 10, .pairs = 5, .kernel = 3},
    {"wcw", BF16, .hidden = 21, .heads = 3, .kv_heads = 3, .dim = 7, .pairs = 2, .window = 5, .kernel = 4, .extras = 1},
    {"awa", F16, .hidden = 16, .heads = 2, .kv_heads = 1, .dim = 64, .pairs = 32, .window = 19, .half = 1},
    {"wac", F32, .hidden = 9, .heads = 1, .kv_heads = 1, .dim = 83, .pairs = 40, .window = 1, .kernel = 1, .half = 1},
    {"cac", F16, .hidden = 33, .heads = 5, .kv_heads = 1, .dim = 2, .pairs = 1, .kernel = 2, .experts = 7, .chosen = 3},
    {"acc", F32, .hidden = 17, .heads = 2, .kv_heads = 2, .dim = 16, .pairs = 8, .kernel = 3, .experts = 19,
     .chosen = 1, .by_row = 1, .extras = 1},
    {"caa", BF12, .hidden = 70, .heads = 2, .kv_heads = 1, .dim = 12, .pairs = 6, .kernel = 3, .experts = 5,
     .chosen = 2},
    {"caw", Q8_0, .hidden = 45, .heads = 4, .kv_heads = 2, .dim = 6, .pairs = 3, .window = 17, .kernel = 3, .half = 1},
    {"aca", Q4_0, .hidden = 35, .heads = 2, .kv_heads = 1, .dim = 8, .pairs = 4, .kernel = 3, .extras = 1},
    {"aac", INT4, .hidden = 40, .heads = 2, .kv_heads = 2, .dim = 18, .pairs = 9, .kernel = 3, .experts = 4,
     .chosen = 4, .half = 1},
    {"ana", F32, .hidden = 19, .heads = 4, .kv_heads = 2, .dim = 8, .pairs = 4},
    {"nan", BF16, .hidden = 23, .heads = 2, .kv_heads = 1, .dim = 10, .pairs = 5, .by_row = 1, .extras = 1},
    {"cac", F32, .hidden = 29, .heads = 2, .kv_heads = 1, .dim = 8, .pairs = 4, .kernel = 3, .conditioned = 1},
    {"aca", BF16, .hidden = 18, .heads = 2, .kv_heads = 2, .dim = 6, .pairs = 3, .kernel = 3, .conditioned = 1},
};

void check_forests(void) {
    EACH (trial, COUNT(designs)) {
        const Model *model = random_model(designs[trial]);
        int64_t *kv_slots = shuffled(KV_SLOTS);
        Sequence sequences[SEQUENCES];
        EACH (s, SEQUENCES) sequences[s] = new_sequence(model, kv_slots + s * SEQUENCE_KV_SLOTS);
        EACH (round, ROUNDS) {
            Reading readings[SEQUENCES];
            EACH (s, SEQUENCES) readings[s] = random_reading(model, sequences + s);
            const int64_t stride = run_pass(model, readings, SEQUENCES);
            for (const Reading *reading = readings; reading < readings + SEQUENCES; reading++) {
                read_nodes(model, reading->nodes, reading->rows, reading->canvas);
                compare(model, reading);
            }
            read_aloud(model, readings);
            /* A convolution or a later layer of the rows before a canvas does not see node, so those can be kept. */
            for (const Reading *reading = readings; reading < readings + SEQUENCES; reading++)
                commit(model, reading, reading->rows - 1 - reading->canvas, reading->sequence->length, stride);
        }
        EACH (s, SEQUENCES)
            if (sequences[s].length) read_again(model, sequences + s);
        release();
    }
    check_beliefs();
}

/* With `change` made to a sound batch of two chains, a pass gives `fault`, and has written nothing. */
#define FAULT(fault, change)                                                                                           \
    do {                                                                                                               \
        int64_t tokens[] = {1, 2, 3, 4, 5}, parents[] = {ROOT, 0, 1, ROOT, 0}, kv_slots[] = {0, 1, 2, 3, 4};           \
        Segment segments[] = {{.rows = 3, .kv_slots = kv_slots}, {.rows = 2, .kv_slots = kv_slots + 3}};               \
        Angles angles = model->angles;                                                                                 \
        Backbone backbone = model->backbone;                                                                           \
        Batch batch = {.segments = segments, .tokens = tokens, .parents = parents, .segment_count = 2, .rows = 5};     \
        batch.stores = model->stores, batch.capacity = KV_SLOTS, batch.angles = &angles;                               \
        float *states = floats(5 * STATES * model->design.hidden, 7, 0);                                               \
        change;                                                                                                        \
        REQUIRE(CALL(2, forward, &backbone, &batch, states) == fault, #change);                                        \
        REQUIRE((states[0] == 7) == (fault != DONE), #change);                                                         \
    } while (0)

void check_faults(void) {
    const Model *model =
        random_model((Design){"awa", F32, .hidden = 8, .heads = 2, .kv_heads = 1, .dim = 4, .pairs = 2});
    FAULT(DONE, (tokens[0] = VOCABULARY - 1, tokens[1] = MASK, kv_slots[4] = KV_SLOTS - 1, angles.length = 3));
    FAULT(BAD_TOKEN, tokens[4] = VOCABULARY);
    FAULT(BAD_TOKEN, tokens[0] = INT64_MIN);
    FAULT(BAD_TOKEN, batch.embedding_count = 1);
    FAULT(BAD_TOKEN, (tokens[2] = MASK, backbone.embedding.mask = NULL));
    FAULT(BAD_PARENT, parents[1] = 1);
    FAULT(BAD_PARENT, parents[3] = 0);
    FAULT(BAD_PARENT, parents[4] = ROOT - 1);
    FAULT(BAD_PARENT, (parents[2] = 0, segments[0].canvas = 1));
    FAULT(BAD_KV_SLOT, kv_slots[4] = KV_SLOTS);
    FAULT(BAD_KV_SLOT, kv_slots[0] = -1);
    FAULT(BAD_KV_SLOT, (segments[0].cached = 1, kv_slots[0] = INT64_MAX));
    FAULT(BAD_POSITION, angles.length = 2);
    FAULT(BAD_POSITION, (angles.length = 4, angles.by_row = 1));
    FAULT(BAD_POSITION, angles.pairs = 3);
    FAULT(BAD_SEGMENT, segments[1].rows = 0);
    FAULT(BAD_SEGMENT, segments[1].rows = 1);
    FAULT(BAD_SEGMENT, segments[1].rows = INT64_MAX);
    FAULT(BAD_SEGMENT, batch.segment_count = 1);
    FAULT(BAD_SEGMENT, segments[0].cached = -1);
    FAULT(BAD_SEGMENT, segments[0].canvas = -1);
    FAULT(BAD_SEGMENT, segments[1].canvas = 3);
    FAULT(BAD_SEGMENT, segments[0].silent = -1);
    FAULT(BAD_SEGMENT, segments[1].silent = 2);
    model = random_model((Design){"nnn", F32, .hidden = 8, .heads = 2, .kv_heads = 1, .dim = 4, .pairs = 2});
    FAULT(DONE, batch.angles = NULL); /* layers with no rotary embedding need no angles */
}
