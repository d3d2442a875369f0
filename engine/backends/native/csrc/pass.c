/* A pass: the batch is checked and laid out once, and then the layers run. */
#include "pass.h"

#include "panels.h"
#include "rows.h"

static int64_t check_segments(const Batch *batch, int64_t *longest) {
    int64_t rows = 0;
    for (const Segment *it = batch->segments; it < batch->segments + batch->count; rows += it++->rows) {
        if (it->rows < 1 || it->rows > batch->rows - rows || it->cached < 0) return BAD_SEGMENT;
        if (it->canvas < 0 || it->canvas > it->rows || it->silent < 0 || it->silent >= it->rows) return BAD_SEGMENT;
        for (int64_t i = 0; i < it->rows; i++) {
            const int64_t parent = batch->parents[rows + i];
            if (parent < ROOT || parent >= i || (it->canvas && parent != i - 1)) return BAD_PARENT;
        }
        for (int64_t key = 0; key < it->cached + it->rows; key++)
            if (it->cells[key] < 0 || it->cells[key] >= batch->capacity) return BAD_CELL;
        *longest = most(*longest, it->cached + it->rows);
    }
    return rows == batch->rows ? DONE : BAD_SEGMENT;
}

static void outline(Pass *pass, int64_t threads) {
    const Batch *batch = pass->batch;
    /* With few heads of keys, a draft is cut into a band for each thread, or some threads would have more heads. */
    int64_t band_rows = BAND_ROWS;
    for (const Layer *layer = pass->stack->layers; layer < pass->stack->layers + pass->stack->depth; layer++)
        if (layer->attention.kv_heads % threads) band_rows = least(BAND_ROWS, pieces_of(batch->rows, threads));
    for (int64_t s = 0, first = 0; s < batch->count; first += batch->segments[s++].rows) {
        const Segment *segment = batch->segments + s;
        for (int64_t i = 0; i < segment->rows; i++) {
            const int64_t parent = batch->parents[first + i];
            Row row = {s, segment->cached + i, segment->cached, ROOT, segment->cached};
            if (parent != ROOT) {
                row.parent = first + parent;
                row.position = pass->rows[row.parent].position + 1, row.sees = pass->rows[row.parent].sees;
            }
            if (i >= segment->rows - segment->canvas) row.sees = segment->cached + segment->rows;
            else if (row.position == row.key) row.sees = row.key + 1;
            pass->rows[first + i] = row;
            if (i % band_rows == 0) pass->bands[pass->band_count++] = (Band){first + i, 0};
            pass->bands[pass->band_count - 1].rows++;
        }
    }
}

static int64_t check_positions(const Pass *pass) {
    int64_t positions = 0;
    for (int64_t r = 0; r < pass->count; r++) positions = most(positions, pass->rows[r].position + 1);
    for (const Layer *layer = pass->stack->layers; layer < pass->stack->layers + pass->stack->depth; layer++) {
        if (layer->mixer != MIXER_ATTENTION || !layer->attention.rotary) continue;
        const Angles *angles = pass->batch->angles + layer->attention.angles;
        if (angles->length < (angles->by_row ? pass->count : positions) || 2 * angles->pairs > layer->attention.dim)
            return BAD_POSITION;
    }
    return DONE;
}

int64_t plan_pass(Pass *pass, const Stack *stack, const Batch *batch, int64_t count, Arena *arena) {
    *pass = (Pass){.stack = stack, .batch = batch, .count = count, .hidden = stack->hidden};
    const int64_t fault = batch ? check_segments(batch, &pass->longest) : DONE;
    if (fault) return fault;
    int64_t wide = 0, mixed = 0, product = 0, pairs = 0, experts = 0;
    for (const Layer *layer = stack->layers; layer < stack->layers + stack->depth; layer++) {
        const int64_t rows = count * most(layer->routing.chosen, 1);
        const Projection *all[] = {&layer->into, &layer->gate, &layer->out, &layer->router, &layer->up, &layer->down};
        for (int i = 0; i < 6; i++) product = most(product, product_bytes(all[i], rows));
        wide = most(wide, most(count * most(layer->into.outputs, layer->router.outputs), rows * layer->up.outputs));
        mixed = most(mixed, most(count * layer->out.inputs, rows * stack->hidden));
        pairs = most(pairs, rows), experts = most(experts, layer->up.count);
        pass->private_bytes = most(pass->private_bytes, attention_bytes(&layer->attention, pass->longest));
    }
    pass->rows = TAKE(arena, Row, count), pass->bands = TAKE(arena, Band, count);
    pass->y = TAKE(arena, float, count * stack->hidden);
    pass->wide = TAKE(arena, float, wide), pass->mixed = TAKE(arena, float, mixed);
    pass->shares = TAKE(arena, float, pairs), pass->routes = TAKE(arena, int64_t, 3 * pairs + experts);
    pass->product = take(arena, product);
    pass->private = take(arena, threads_of(arena->resources) * pass->private_bytes);
    if (!batch || exhausted(arena)) return DONE;
    outline(pass, threads_of(arena->resources));
    return check_positions(pass);
}

typedef struct {
    const Pass *pass;
    const Norm *norm;
} Joining;

static void join(const void *argument, int64_t row, int thread) {
    const Joining *job = argument;
    const int64_t hidden = job->pass->hidden;
    float *y = job->pass->y + row * hidden;
    if (job->norm->weight) normalise(y, hidden, job->norm->weight, job->norm->eps, y);
    add_to(job->pass->x + row * hidden, y, hidden);
}

static void probe(const Pass *pass, int64_t place, float *value) {
    if (pass->batch && pass->batch->probe) pass->batch->probe(pass->layer - pass->stack->layers, place, value);
}

/* Add a block's output, `y`, to the residual stream. */
static void join_output(const Pass *pass, int64_t place, const Norm *norm) {
    probe(pass, place, pass->y);
    parallel(join, &(Joining){pass, norm}, pass->count, ROW_GRAIN);
}

/* A block's last product. Unless its output is normed or probed, it adds that to the residual stream itself. */
static void close_block(const Pass *pass, int64_t place, const Projection *p, const float *inner, const Norm *norm) {
    const int direct = !norm->weight && !(pass->batch && pass->batch->probe);
    multiply_assigned(p, inner, (Assignment){&pass->count, NULL}, direct ? pass->x : pass->y, direct, pass->product);
    if (!direct) join_output(pass, place, norm);
}

INLINE int is_silent(const Pass *pass, int64_t row) {
    const Segment *segment = pass->batch->segments + pass->rows[row].segment;
    return pass->rows[row].key < segment->cached + segment->silent;
}

/* After the last mixer no row reads another, so the silent ones can leave, and the others close up. */
static void drop_silent(Pass *pass) {
    const int64_t hidden = pass->hidden, inner = pass->layer->out.inputs;
    int64_t kept = 0;
    for (int64_t row = 0; row < pass->count; kept += !is_silent(pass, row++)) {
        if (kept == row || is_silent(pass, row)) continue;
        copy(pass->x + kept * hidden, pass->x + row * hidden, hidden);
        copy(pass->mixed + kept * inner, pass->mixed + row * inner, inner);
    }
    pass->count = kept;
}

/* Put the rows that were kept back in their places among `count`. */
static void restore_silent(Pass *pass, int64_t count) {
    const int64_t hidden = pass->hidden;
    for (int64_t row = count - 1, kept = pass->count; kept <= row; row--)
        if (is_silent(pass, row)) memset(pass->x + row * hidden, 0, hidden * sizeof(float));
        else copy(pass->x + row * hidden, pass->x + --kept * hidden, hidden);
    pass->count = count;
}

void run_layers(Pass *pass, float *x, float *taps, int64_t stride) {
    const int64_t hidden = pass->hidden, count = pass->count;
    pass->x = x;
    for (int64_t depth = 0; depth < pass->stack->depth; depth++) {
        const Layer *layer = pass->layer = pass->stack->layers + depth;
        if (taps && layer->tapped) {
            for (int64_t row = 0; row < count; row++) copy(taps + row * stride, x + row * hidden, hidden);
            taps += hidden;
        }
        if (layer->mixer != MIXER_NONE) {
            layer->mixer == MIXER_ATTENTION ? attend(pass) : convolve(pass);
            if (depth == pass->stack->depth - 1 && !pass->batch->probe) drop_silent(pass);
            close_block(pass, 0, &layer->out, pass->mixed, &layer->after_mixer);
        }
        if (layer->feed_forward == FEED_FORWARD_EXPERTS) {
            mix_experts(pass);
            join_output(pass, 1, &layer->after_feed_forward);
        } else {
            multiply(&layer->up, x, pass->count, pass->wide, pass->product);
            close_block(pass, 1, &layer->down, pass->wide, &layer->after_feed_forward);
        }
        probe(pass, 2, x);
    }
    restore_silent(pass, count);
}

int64_t run_stack(const Resources *resources, const Stack *stack, const Batch *batch, float *x) {
    Arena arena = {resources, 0};
    Pass pass;
    const int64_t fault = plan_pass(&pass, stack, batch, batch->rows, &arena);
    if (fault || exhausted(&arena)) return fault ? fault : arena.used;
    enter(resources);
    run_layers(&pass, x, NULL, 0);
    leave();
    return DONE;
}

void embed(const Embedding *embedding, int64_t token, float *to) {
    if (token < 0) copy(to, embedding->mask, embedding->table.inputs);
    else read_row(&embedding->table, token, to);
}

int64_t check_tokens(const Embedding *embedding, const Batch *batch) {
    int64_t given = 0;
    for (const int64_t *token = batch->tokens; token < batch->tokens + batch->rows; given += *token++ < MASK)
        if (*token >= embedding->table.outputs || (*token == MASK && !embedding->mask)) return BAD_TOKEN;
    return given == batch->given_rows ? DONE : BAD_TOKEN;
}

typedef struct {
    const Backbone *backbone;
    const Batch *batch;
    float *x, *final;
    int64_t stride;
} Forward;

static void embed_row(const void *argument, int64_t row, int thread) {
    const Forward *job = argument;
    const int64_t token = job->batch->tokens[row];
    if (token >= MASK) embed(&job->backbone->embedding, token, job->x + row * job->backbone->stack.hidden);
}

static void finish_row(const void *argument, int64_t row, int thread) {
    const Forward *job = argument;
    const Norm norm = job->backbone->norm;
    const int64_t hidden = job->backbone->stack.hidden;
    normalise(job->x + row * hidden, hidden, norm.weight, norm.eps, job->final + row * job->stride);
}

int64_t forward(const Resources *resources, const Backbone *backbone, const Batch *batch, float *states) {
    const Stack *stack = &backbone->stack;
    const int64_t hidden = stack->hidden;
    Arena arena = {resources, 0};
    Pass pass;
    Forward job = {backbone, batch, TAKE(&arena, float, batch->rows *hidden), states, hidden};
    int64_t fault = check_tokens(&backbone->embedding, batch);
    if (!fault) fault = plan_pass(&pass, stack, batch, batch->rows, &arena);
    if (fault || exhausted(&arena)) return fault ? fault : arena.used;
    for (int64_t depth = 0; depth < stack->depth; depth++)
        if (stack->layers[depth].tapped) job.final += hidden, job.stride += hidden;
    for (int64_t row = 0, next = 0; row < batch->rows; row++)
        if (batch->tokens[row] < MASK) copy(job.x + row * hidden, batch->given + next++ * hidden, hidden);

    enter(resources);
    parallel(embed_row, &job, batch->rows, 1);
    run_layers(&pass, job.x, states, job.stride);
    parallel(finish_row, &job, batch->rows, 2 * ROW_GRAIN);
    leave();
    return DONE;
}
