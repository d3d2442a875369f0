/* Planning a pass: the batch is checked, its forest is laid out, and scratch memory is taken, once for all layers. */
#include "pass.h"

/* ---- Checks ---- */

static int64_t check_segment(const Segment *segment, const int64_t *parents, int64_t capacity) {
    if (segment->cached < 0) return BAD_SEGMENT;
    if (segment->canvas < 0 || segment->canvas > segment->rows) return BAD_SEGMENT;
    if (segment->silent < 0 || segment->silent >= segment->rows) return BAD_SEGMENT;
    for (int64_t i = 0; i < segment->rows; i++) {
        if (parents[i] < ROOT || parents[i] >= i) return BAD_PARENT;
        /* A segment with a canvas must be a chain. */
        if (segment->canvas && parents[i] != i - 1) return BAD_PARENT;
    }
    for (int64_t key = 0; key < segment->cached + segment->rows; key++)
        if (segment->kv_slots[key] < 0 || segment->kv_slots[key] >= capacity) return BAD_KV_SLOT;
    return DONE;
}

static int64_t check_segments(const Batch *batch) {
    int64_t first_row = 0;
    for (int64_t i = 0; i < batch->segment_count; i++) {
        const Segment *segment = batch->segments + i;
        if (segment->rows < 1 || segment->rows > batch->rows - first_row) return BAD_SEGMENT;
        const int64_t fault = check_segment(segment, batch->parents + first_row, batch->capacity);
        if (fault) return fault;
        first_row += segment->rows;
    }
    return first_row == batch->rows ? DONE : BAD_SEGMENT;
}

/* Check that each rotary embedding has angles for every row, and that they fit its heads. */
static int64_t check_angles(const Pass *pass) {
    int64_t positions = 0;
    for (int64_t row = 0; row < pass->row_count; row++) positions = max64(positions, pass->rows[row].position + 1);
    for (int64_t depth = 0; depth < pass->stack->depth; depth++) {
        const Layer *layer = pass->stack->layers + depth;
        if (layer->mixer != MIXER_ATTENTION || !layer->attention.rotary) continue;
        const Angles *angles = pass->batch->angles + layer->attention.angles_index;
        if (angles->length < (angles->by_row ? pass->row_count : positions)) return BAD_POSITION;
        if (2 * angles->pairs > layer->attention.head_dim) return BAD_POSITION;
    }
    return DONE;
}

/* ---- The forest ---- */

/* Find each row's position, and which keys it sees. */
static void lay_out_segment(Pass *pass, int64_t index, int64_t first_row) {
    const Segment *segment = pass->batch->segments + index;
    const int64_t cached = segment->cached;
    for (int64_t i = 0; i < segment->rows; i++) {
        Row row = {.segment = index, .key = cached + i, .position = cached, .parent = ROOT, .visible_prefix = cached};
        const int64_t parent = pass->batch->parents[first_row + i];
        if (parent != ROOT) {
            row.parent = first_row + parent;
            row.position = pass->rows[row.parent].position + 1;
            row.visible_prefix = pass->rows[row.parent].visible_prefix;
        }
        const int on_canvas = i >= segment->rows - segment->canvas;
        const int on_first_chain = row.position == row.key;
        if (on_canvas) row.visible_prefix = cached + segment->rows;
        else if (on_first_chain) row.visible_prefix = row.key + 1;
        pass->rows[first_row + i] = row;
    }
}

/* A thread takes one band for one head of keys at a time. If those heads can't be dealt out evenly, even a short draft
 * is cut into a band for each thread. */
static int64_t choose_band_rows(const Pass *pass, int64_t threads) {
    for (int64_t depth = 0; depth < pass->stack->depth; depth++) {
        const Layer *layer = pass->stack->layers + depth;
        if (layer->mixer == MIXER_ATTENTION && layer->attention.kv_heads % threads)
            return min64(MAX_BAND_ROWS, ceil_div(pass->batch->rows, threads));
    }
    return MAX_BAND_ROWS;
}

static void lay_out_forest(Pass *pass, int64_t threads) {
    const int64_t band_rows = choose_band_rows(pass, threads);
    int64_t first_row = 0;
    for (int64_t index = 0; index < pass->batch->segment_count; index++) {
        const int64_t rows = pass->batch->segments[index].rows;
        lay_out_segment(pass, index, first_row);
        for (int64_t i = 0; i < rows; i += band_rows)
            pass->bands[pass->band_count++] = (Band){first_row + i, min64(band_rows, rows - i)};
        first_row += rows;
    }
}

/* ---- Scratch memory ---- */

/* The most that any layer needs of each buffer. */
typedef struct {
    int64_t projected_floats;
    int64_t mixed_floats;
    int64_t product_bytes;
    int64_t thread_bytes;
    int64_t pairs;
    int64_t experts;
} Needs;

/* Make room for a product whose output goes to `projected`. */
static void need_first_product(Needs *needs, const Projection *projection, int64_t rows) {
    needs->product_bytes = max64(needs->product_bytes, product_bytes(projection, rows));
    needs->projected_floats = max64(needs->projected_floats, rows * projection->outputs);
}

static void need_mixer(Needs *needs, const Layer *layer, int64_t rows, int64_t keys) {
    if (layer->mixer == MIXER_NONE) return;
    need_first_product(needs, &layer->into, rows);
    needs->mixed_floats = max64(needs->mixed_floats, rows * layer->out.inputs);
    needs->product_bytes = max64(needs->product_bytes, product_bytes(&layer->out, rows));
    if (layer->mixer == MIXER_ATTENTION) {
        needs->thread_bytes = max64(needs->thread_bytes, attention_bytes(&layer->attention, keys));
        if (layer->attention.gated) need_first_product(needs, &layer->gate, rows);
    }
}

static void need_feed_forward(Needs *needs, const Layer *layer, int64_t rows) {
    if (layer->feed_forward == FEED_FORWARD_EXPERTS) {
        need_first_product(needs, &layer->router, rows);
        /* The experts' products have a row for each pair. */
        rows *= layer->routing.chosen;
        needs->pairs = max64(needs->pairs, rows);
        needs->experts = max64(needs->experts, layer->up.matrices);
        needs->mixed_floats = max64(needs->mixed_floats, rows * layer->down.outputs);
    }
    need_first_product(needs, &layer->up, rows);
    needs->product_bytes = max64(needs->product_bytes, product_bytes(&layer->down, rows));
}

static int64_t most_keys(const Batch *batch) {
    int64_t keys = 0;
    for (int64_t i = 0; i < batch->segment_count; i++)
        keys = max64(keys, batch->segments[i].cached + batch->segments[i].rows);
    return keys;
}

static void take_scratch(Pass *pass, Arena *arena) {
    const int64_t rows = pass->row_count;
    const int64_t keys = pass->batch ? most_keys(pass->batch) : 0;
    Needs needs = {0};
    for (int64_t depth = 0; depth < pass->stack->depth; depth++) {
        need_mixer(&needs, pass->stack->layers + depth, rows, keys);
        need_feed_forward(&needs, pass->stack->layers + depth, rows);
    }
    pass->rows = TAKE(arena, Row, rows);
    pass->bands = TAKE(arena, Band, rows);
    pass->block_output = take_floats(arena, rows * pass->hidden);
    pass->projected = take_floats(arena, needs.projected_floats);
    pass->mixed = take_floats(arena, needs.mixed_floats);
    if (is_modulated(pass)) pass->unmodulated = take_floats(arena, rows * pass->hidden);
    pass->pairs.weights = take_floats(arena, needs.pairs);
    pass->pairs.experts = TAKE(arena, int64_t, needs.pairs);
    pass->pairs.sorted_places = TAKE(arena, int64_t, needs.pairs);
    pass->pairs.sorted_rows = TAKE(arena, int64_t, needs.pairs);
    pass->pairs.expert_ends = TAKE(arena, int64_t, needs.experts);
    pass->product_scratch = take_bytes(arena, needs.product_bytes);
    pass->thread_scratch_bytes = needs.thread_bytes;
    pass->thread_scratch = take_bytes(arena, thread_count(arena->resources) * needs.thread_bytes);
}

int64_t plan_pass(Pass *pass, const Stack *stack, const Batch *batch, int64_t row_count, Arena *arena) {
    *pass = (Pass){.stack = stack, .batch = batch, .hidden = stack->hidden, .row_count = row_count};
    const int64_t fault = batch ? check_segments(batch) : DONE;
    if (fault) return fault;
    take_scratch(pass, arena);
    if (is_exhausted(arena)) return arena->used;
    if (!batch) return DONE;
    lay_out_forest(pass, thread_count(arena->resources));
    return check_angles(pass);
}
