/* Whole passes: against the reference, against themselves in other company, and with faulty batches. */
#include "model.h"

enum { SEQUENCES = 3, ROUNDS = 4, MOST_ROWS = 33, OWN_CELLS = CELLS / SEQUENCES };

/* What a cache knows of a sequence. Its cells are scattered, and hold NaNs until they are written. */
typedef struct {
    const Node *last;
    int64_t length, *cells;
    float *tails; /* [convolutions][kernel - 1][hidden] */
} Sequence;

/* What a sequence reads in one pass. */
typedef struct {
    Sequence *sequence;
    int64_t rows, canvas, silent, parents[OWN_CELLS];
    Node *nodes;
    const float *conv_inputs; /* of its first row, in the first convolution */
} Reading;

static int64_t tail_floats(const Model *m) { return m->convolutions ? (m->design.kernel - 1) * m->design.hidden : 0; }

static Sequence new_sequence(const Model *m, int64_t *cells) {
    return (Sequence){NULL, 0, cells, floats(m->convolutions * tail_floats(m), 0, 0)};
}

/* A chain, a tree or a canvas. */
static Reading random_reading(const Model *m, Sequence *sequence) {
    const int64_t rows = below(4) ? 1 + below(MOST_ROWS) : 1, kind = below(4), trunk = below(rows);
    Reading r = {sequence, rows, kind == 0 ? 1 + below(rows) : 0, below(2) * below(rows), {0}, NEW(Node, rows), NULL};
    EACH (i, rows) {
        r.parents[i] = kind < 2 || i < trunk || below(3) ? i - 1 : below(i + 1) - 1;
        const Node *parent = r.parents[i] == ROOT ? sequence->last : r.nodes + r.parents[i];
        const int64_t token = below(6) ? below(VOCABULARY) : MASK - below(3);
        r.nodes[i] = (Node){
            .parent = parent, .token = token, .position = parent ? parent->position + 1 : 0, .silent = i < r.silent};
        if (token < MASK) r.nodes[i].given = floats(m->design.hidden, 0, 1);
    }
    return r;
}

static Batch describe(const Model *m, const Reading *readings, int64_t count) {
    const int64_t hidden = m->design.hidden, tail = tail_floats(m), turning = 2 * m->angles.pairs;
    Batch b = {.count = count, .stores = m->stores, .capacity = CELLS, .half = m->design.half, .angles = &m->angles};
    EACH (s, count)
        EACH (i, readings[s].rows) b.rows++, b.given_rows += readings[s].nodes[i].token < MASK;
    Segment *segments = NEW(Segment, count);
    int64_t *tokens = NEW(int64_t, b.rows), *parents = NEW(int64_t, b.rows), row = 0, next = 0;
    float *given = NEW(float, b.given_rows *hidden), *tails = NEW(float, m->convolutions * count * tail);
    float *angles = NEW(float, b.rows *turning);
    EACH (s, count) {
        const Reading *r = readings + s;
        const int64_t keys = r->sequence->length + r->rows;
        segments[s] =
            (Segment){.rows = r->rows, .cached = r->sequence->length, .canvas = r->canvas, .silent = r->silent};
        segments[s].cells = memcpy(NEW(int64_t, keys), r->sequence->cells, keys * sizeof(int64_t));
        EACH (c, m->convolutions) memcpy(tails + (c * count + s) * tail, r->sequence->tails + c * tail, tail * 4);
        for (const Node *it = r->nodes; it < r->nodes + r->rows; it++, row++) {
            tokens[row] = it->token, parents[row] = r->parents[it - r->nodes];
            if (it->token < MASK) memcpy(given + next++ * hidden, it->given, hidden * 4);
            memcpy(angles + row * turning, m->angles.table + it->position * turning, turning * 4);
        }
    }
    const Angles by_row = {.table = angles, .length = b.rows, .pairs = m->angles.pairs, .by_row = 1};
    if (m->design.by_row) b.angles = memcpy(NEW(Angles, 1), &by_row, sizeof by_row);
    b.segments = segments, b.tokens = tokens, b.parents = parents, b.given = given, b.tails = tails;
    b.conv_inputs = NEW(float, m->convolutions *(count * tail + b.rows * hidden));
    return b;
}

/* Returns the floats that lie between one convolution's inputs and the next one's. */
static int64_t run_pass(const Model *m, Reading *readings, int64_t count) {
    const Batch batch = describe(m, readings, count);
    const int64_t hidden = m->design.hidden;
    float *states = NEW(float, batch.rows * STATES * hidden);
    RUN(1 + below(3), forward, &m->backbone, &batch, states);
    int64_t row = 0;
    EACH (s, count) {
        readings[s].conv_inputs = batch.conv_inputs + (m->convolutions ? count * tail_floats(m) + row * hidden : 0);
        EACH (i, readings[s].rows) readings[s].nodes[i].found = states + row++ * STATES * hidden;
    }
    return count * tail_floats(m) + batch.rows * hidden;
}

/* Keep the path to `row`. Its cells trade places with those that were next. */
static void commit(const Model *m, const Reading *r, int64_t row, int64_t cached, int64_t stride) {
    if (row == ROOT) return;
    commit(m, r, r->parents[row], cached, stride);
    Sequence *s = r->sequence;
    const int64_t hidden = m->design.hidden, tail = tail_floats(m), cell = s->cells[cached + row];
    s->cells[cached + row] = s->cells[s->length], s->cells[s->length++] = cell, s->last = r->nodes + row;
    EACH (c, tail ? m->convolutions : 0) {
        memmove(s->tails + c * tail, s->tails + c * tail + hidden, (tail - hidden) * 4);
        memcpy(s->tails + (c + 1) * tail - hidden, r->conv_inputs + c * stride + row * hidden, hidden * 4);
    }
}

/* Integer formats round their inputs, and one flipped rounding moves all that follows. So only their embeddings count.
 */
static void compare(const Model *m, const Reading *r) {
    const Design *d = &m->design;
    for (const Node *it = r->nodes; it < r->nodes + r->rows; it++)
        EACH (k, (d->format < Q8_0 ? STATES : 1) * d->hidden) {
            const int silent = it->silent && k >= (STATES - 1) * d->hidden;
            const double wanted = silent ? 0 : it->states[k];
            const double allowed = silent || k < d->hidden ? 0 : (d->half ? 5e-3 : 1e-4) * (1 + fabs(wanted));
            REQUIRE(fabs(it->found[k] - wanted) <= allowed, "%s of %d, position %d, float %d: %g is not %g", d->mixers,
                    (int)d->hidden, (int)it->position, (int)k, it->found[k], wanted);
        }
}

/* The same pass with no silent rows has the same bits, and the final states that those lacked. */
static void read_aloud(const Model *m, const Reading *readings) {
    Reading loud[SEQUENCES];
    EACH (s, SEQUENCES) {
        loud[s] = readings[s], loud[s].silent = 0;
        loud[s].nodes = memcpy(NEW(Node, loud[s].rows), readings[s].nodes, loud[s].rows * sizeof(Node));
    }
    run_pass(m, loud, SEQUENCES);
    EACH (s, SEQUENCES)
        EACH (i, loud[s].rows) {
            Node *it = readings[s].nodes + i;
            REQUIRE(!memcmp(it->found, loud[s].nodes[i].found, (STATES - it->silent) * m->design.hidden * 4),
                    "%s of %d: silent rows change row %d", m->design.mixers, (int)m->design.hidden, (int)i);
            it->found = loud[s].nodes[i].found;
        }
}

/* The sequence's text, read alone as one chain, has the bits that it had in its trees. */
static void read_again(const Model *m, const Sequence *old) {
    Sequence fresh = new_sequence(m, shuffled(CELLS));
    Reading chain = {&fresh, old->length, 0, 0, {0}, NEW(Node, old->length), NULL};
    for (const Node *it = old->last; it; it = it->parent)
        chain.nodes[it->position] = *it, chain.parents[it->position] = it->position - 1;
    run_pass(m, &chain, 1);
    for (const Node *it = old->last; it; it = it->parent)
        REQUIRE(!memcmp(it->found, chain.nodes[it->position].found, STATES * m->design.hidden * 4),
                "%s of %d: position %d has other bits", m->design.mixers, (int)m->design.hidden, (int)it->position);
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
};

void check_forests(void) {
    EACH (trial, COUNT(designs)) {
        const Model *m = random_model(designs[trial]);
        int64_t *cells = shuffled(CELLS);
        Sequence sequences[SEQUENCES];
        EACH (s, SEQUENCES) sequences[s] = new_sequence(m, cells + s * OWN_CELLS);
        EACH (round, ROUNDS) {
            Reading readings[SEQUENCES];
            EACH (s, SEQUENCES) readings[s] = random_reading(m, sequences + s);
            const int64_t stride = run_pass(m, readings, SEQUENCES);
            for (const Reading *r = readings; r < readings + SEQUENCES; r++) {
                read_nodes(m, r->nodes, r->rows, r->canvas);
                compare(m, r);
            }
            read_aloud(m, readings);
            /* A convolution or a later layer of the rows before a canvas does not see it, so those can be kept. */
            for (const Reading *r = readings; r < readings + SEQUENCES; r++)
                commit(m, r, r->rows - 1 - r->canvas, r->sequence->length, stride);
        }
        EACH (s, SEQUENCES)
            if (sequences[s].length) read_again(m, sequences + s);
        release();
    }
}

/* With `change` made to a sound batch of two chains, a pass gives `fault`, and has written nothing. */
#define FAULT(fault, change)                                                                                           \
    do {                                                                                                               \
        int64_t tokens[] = {1, 2, 3, 4, 5}, parents[] = {ROOT, 0, 1, ROOT, 0}, cells[] = {0, 1, 2, 3, 4};              \
        Segment segments[] = {{.rows = 3, .cells = cells}, {.rows = 2, .cells = cells + 3}};                           \
        Angles angles = m->angles;                                                                                     \
        Backbone backbone = m->backbone;                                                                               \
        Batch batch = {.segments = segments, .tokens = tokens, .parents = parents, .count = 2, .rows = 5};             \
        batch.stores = m->stores, batch.capacity = CELLS, batch.angles = &angles;                                      \
        float *states = floats(5 * STATES * m->design.hidden, 7, 0);                                                   \
        change;                                                                                                        \
        REQUIRE(CALL(2, forward, &backbone, &batch, states) == fault, #change);                                        \
        REQUIRE((states[0] == 7) == (fault != DONE), #change);                                                         \
    } while (0)

void check_faults(void) {
    const Model *m = random_model((Design){"awa", F32, .hidden = 8, .heads = 2, .kv_heads = 1, .dim = 4, .pairs = 2});
    FAULT(DONE, (tokens[0] = VOCABULARY - 1, tokens[1] = MASK, cells[4] = CELLS - 1, angles.length = 3));
    FAULT(BAD_TOKEN, tokens[4] = VOCABULARY);
    FAULT(BAD_TOKEN, tokens[0] = INT64_MIN);
    FAULT(BAD_TOKEN, batch.given_rows = 1);
    FAULT(BAD_TOKEN, (tokens[2] = MASK, backbone.embedding.mask = NULL));
    FAULT(BAD_PARENT, parents[1] = 1);
    FAULT(BAD_PARENT, parents[3] = 0);
    FAULT(BAD_PARENT, parents[4] = ROOT - 1);
    FAULT(BAD_PARENT, (parents[2] = 0, segments[0].canvas = 1));
    FAULT(BAD_CELL, cells[4] = CELLS);
    FAULT(BAD_CELL, cells[0] = -1);
    FAULT(BAD_CELL, (segments[0].cached = 1, cells[0] = INT64_MAX));
    FAULT(BAD_POSITION, angles.length = 2);
    FAULT(BAD_POSITION, (angles.length = 4, angles.by_row = 1));
    FAULT(BAD_POSITION, angles.pairs = 3);
    FAULT(BAD_SEGMENT, segments[1].rows = 0);
    FAULT(BAD_SEGMENT, segments[1].rows = 1);
    FAULT(BAD_SEGMENT, segments[1].rows = INT64_MAX);
    FAULT(BAD_SEGMENT, batch.count = 1);
    FAULT(BAD_SEGMENT, segments[0].cached = -1);
    FAULT(BAD_SEGMENT, segments[0].canvas = -1);
    FAULT(BAD_SEGMENT, segments[1].canvas = 3);
    FAULT(BAD_SEGMENT, segments[0].silent = -1);
    FAULT(BAD_SEGMENT, segments[1].silent = 2);
    m = random_model((Design){"nnn", F32, .hidden = 8, .heads = 2, .kv_heads = 1, .dim = 4, .pairs = 2});
    FAULT(DONE, batch.angles = NULL); /* layers with no rotary embedding need no angles */
}
