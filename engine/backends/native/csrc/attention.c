/* Attention over a forest.
 *
 * A band of rows reads each key once for all of its queries. A query's weights are computed with its keys in the order
 * of their positions, and a key that it does not see gets an exact 0. So a token's result is the same bits in a prompt,
 * in a tree and alone.
 */
#include "pass.h"
#include "rows.h"

enum {
    SPAN = 4 * LANES, /* dimensions whose sums stay in registers; a head is padded to a multiple */
    KEYS_AHEAD = 32,
};

/* One thread's work: a band's queries for one head of keys. */
typedef struct {
    const Pass *pass;
    const Segment *segment;
    int64_t count, dim, padded; /* queries; a head's dimensions */
    int64_t begin, end, stride; /* the keys that any of them sees; floats between rows of `scores` */
    float *queries, *sums;      /* [count][padded] */
    float *block;               /* [LANES][padded] */
    float *scores, *spare;      /* [count][stride], and [stride] */
} Work;

INLINE int64_t group_of(const Attention *a) { return a->heads / a->kv_heads; }

int64_t attention_bytes(const Attention *a, int64_t keys) {
    if (!a->heads) return 0;
    const int64_t queries = BAND_ROWS * group_of(a), padded = round_up(a->dim, SPAN);
    return round_up(((2 * queries + LANES) * padded + (queries + 1) * round_up(keys, LANES)) * sizeof(float), LINE);
}

static uint8_t *head_in_store(const Pass *pass, int64_t head) {
    const Attention *a = &pass->layer->attention;
    return (uint8_t *)pass->batch->stores[a->store] +
           head * pass->batch->capacity * a->dim * (pass->batch->half ? 2 : 4);
}

static void rotate(float *restrict low, float *restrict high, const float *angles, int64_t pairs) {
    for (int64_t d = 0; d < pairs; d++) {
        const float a = low[d], b = high[d], cosine = angles[d], sine = angles[pairs + d];
        low[d] = a * cosine - b * sine, high[d] = b * cosine + a * sine;
    }
}

static void keep_halves(uint16_t *to, const float *x, int64_t dim) {
    for (int64_t d = 0; d < dim; d += LANES) {
        const hvec halves = to_half(clamp(load_some(x + d, dim - d), -65504, 65504));
        if (dim - d >= LANES) *(hvec *)(to + d) = halves;
        else memcpy(to + d, &halves, (dim - d) * sizeof *to);
    }
}

/* Norm and rotate a row's queries and keys, and store its keys and values in its cell. */
static void place(const void *argument, int64_t index, int thread) {
    const Pass *pass = argument;
    const Attention *a = &pass->layer->attention;
    const Row row = pass->rows[index];
    const Angles *angles = a->rotary ? pass->batch->angles + a->angles : NULL;
    const float *turn = a->rotary ? angles->table + (angles->by_row ? index : row.position) * 2 * angles->pairs : NULL;
    const int64_t dim = a->dim, at = pass->batch->segments[row.segment].cells[row.key] * dim;
    for (int64_t head = 0; head < a->heads + 2 * a->kv_heads; head++) {
        float *x = pass->wide + index * pass->layer->into.outputs + head * dim;
        if (head < a->heads + a->kv_heads) {
            if (a->norm.weight) normalise(x, dim, a->norm.weight + head * dim, a->norm.eps, x);
            if (a->rotary) rotate(x, x + angles->pairs, turn, angles->pairs);
        }
        if (head < a->heads) continue;
        if (pass->batch->half) keep_halves((uint16_t *)head_in_store(pass, head - a->heads) + at, x, dim);
        else copy((float *)head_in_store(pass, head - a->heads) + at, x, dim);
    }
}

/* LANES keys or values from number `first` on -> `block`, in fp32. Beyond the end, the last one repeats. */
INLINE void gather_as(int half, const Work *w, const uint8_t *head, int64_t first) {
    const int64_t *cells = w->segment->cells, dim = w->dim, size = dim * (half ? 2 : 4), last = w->end - 1;
    for (int64_t j = 0; j < LANES; j++) {
        const uint8_t *from = head + cells[least(first + j, last)] * size;
        const uint8_t *ahead = head + cells[least(first + j + KEYS_AHEAD, last)] * size;
        float *to = w->block + j * w->padded;
        for (int64_t at = 0; at < size; at += LINE) __builtin_prefetch(ahead + at, 0, 2);
        int64_t d = 0;
        for (; d + LANES <= dim; d += LANES)
            store(to + d, half ? from_half(*(const hvec *)(from + 2 * d)) : load(from + 4 * d));
        for (; d < dim; d++)
            to[d] = half ? from_half((hvec){((const uint16_t *)from)[d]})[0] : ((const float *)from)[d];
    }
}

static void gather(const Work *w, const uint8_t *head, int64_t first) {
    w->pass->batch->half ? gather_as(1, w, head, first) : gather_as(0, w, head, first);
}

/* These two get `padded` as a constant for the usual sizes. */
INLINE void score_block(const Work *w, int64_t first, int64_t padded) {
    for (int64_t q = 0; q < w->count; q++) {
        vec dots[LANES];
        UNROLLED (int j = 0; j < LANES; j++) dots[j] = splat(0);
        for (int64_t d = 0; d < padded; d += LANES) {
            const vec query = load(w->queries + q * padded + d);
            UNROLLED (int j = 0; j < LANES; j++) dots[j] = fused(query, load(w->block + j * padded + d), dots[j]);
        }
        store(w->scores + q * w->stride + first, sum_each(dots));
    }
}

INLINE void mix_block(const Work *w, int64_t first, int64_t padded) {
    for (int64_t q = 0; q < w->count; q++)
        for (int64_t d = 0; d < padded; d += SPAN) {
            const float *weights = w->scores + q * w->stride + first, *values = w->block + d;
            vec *kept = (vec *)(w->sums + q * padded + d), sums[SPAN / LANES];
            UNROLLED (int v = 0; v < SPAN / LANES; v++) sums[v] = kept[v];
            UNROLLED (int j = 0; j < LANES; j++)
                UNROLLED (int v = 0; v < SPAN / LANES; v++)
                    sums[v] = fused(splat(weights[j]), load(values + j * padded + v * LANES), sums[v]);
            UNROLLED (int v = 0; v < SPAN / LANES; v++) kept[v] = sums[v];
        }
}

INLINE int64_t oldest_seen(const Attention *a, const Row *row) {
    return a->window ? most(row->position - a->window + 1, 0) : 0;
}

INLINE void fill(float *x, int64_t begin, int64_t end, float value) {
    for (int64_t j = begin; j < end; j++) x[j] = value;
}

/* A query's scores -> its weights, in place. Returns their sum. A branch's ancestors move to their positions, and back.
 */
static float weigh(const Work *w, const Row *row, float *scores) {
    const Row *rows = w->pass->rows;
    const int64_t end = round_up(w->end, LANES), fork = row->sees, branches = fork <= row->key;
    if (branches) {
        copy(w->spare + fork, scores + fork, end - fork);
        for (const Row *it = row; it && it->key >= fork; it = it->parent == ROOT ? NULL : rows + it->parent)
            scores[it->position] = w->spare[it->key];
    }
    fill(scores, w->begin, oldest_seen(&w->pass->layer->attention, row), -INFINITY);
    fill(scores, branches ? row->position + 1 : fork, end, -INFINITY);
    const float total = exponentiate(scores + w->begin, end - w->begin);
    if (branches) {
        copy(w->spare + fork, scores + fork, end - fork);
        fill(scores, fork, end, 0);
        for (const Row *it = row; it && it->key >= fork; it = it->parent == ROOT ? NULL : rows + it->parent)
            scores[it->key] = it->position < w->begin ? 0 : w->spare[it->position];
    }
    return total;
}

static void attend_band(const void *argument, int64_t item, int thread) {
    const Pass *pass = argument;
    const Attention *a = &pass->layer->attention;
    const Band band = pass->bands[item % pass->band_count];
    const Row *rows = pass->rows + band.first;
    const int64_t head = item / pass->band_count, group = group_of(a), dim = a->dim, padded = round_up(dim, SPAN);
    Work w = {pass, pass->batch->segments + rows->segment, band.rows * group, dim, padded, .begin = INT64_MAX};
    for (const Row *row = rows; row < rows + band.rows; row++) {
        w.begin = least(w.begin, oldest_seen(a, row) / LANES * LANES);
        w.end = most(w.end, most(row->sees, row->key + 1));
    }
    w.stride = round_up(w.end, LANES);
    w.queries = (float *)(pass->private + thread * pass->private_bytes), w.sums = w.queries + w.count * padded;
    w.block = w.sums + w.count * padded, w.spare = w.block + LANES * padded, w.scores = w.spare + w.stride;
    memset(w.queries, 0, (2 * w.count + LANES) * padded * sizeof(float));

    const float scale = 1 / sqrtf(dim);
    for (int64_t q = 0; q < w.count; q++) {
        const float *x = pass->wide + (band.first + q / group) * pass->layer->into.outputs;
        for (int64_t d = 0; d < dim; d++) w.queries[q * padded + d] = x[(head * group + q % group) * dim + d] * scale;
    }
    for (int64_t first = w.begin; first < w.end; first += LANES) {
        gather(&w, head_in_store(pass, head), first);
        padded == 64 ? score_block(&w, first, 64) : score_block(&w, first, padded);
    }
    float *totals = w.queries; /* which have served */
    for (int64_t q = 0; q < w.count; q++) totals[q] = weigh(&w, rows + q / group, w.scores + q * w.stride);
    for (int64_t first = w.begin; first < w.end; first += LANES) {
        gather(&w, head_in_store(pass, a->kv_heads + head), first);
        padded == 64 ? mix_block(&w, first, 64) : mix_block(&w, first, padded);
    }
    for (int64_t q = 0; q < w.count; q++) {
        float *to = pass->mixed + ((band.first + q / group) * a->heads + head * group + q % group) * dim;
        const float share = 1 / totals[q];
        for (int64_t d = 0; d < dim; d++) to[d] = w.sums[q * padded + d] * share;
    }
}

/* Each head's output is scaled by a sigmoid. */
static void apply_gates(const void *argument, int64_t row, int thread) {
    const Pass *pass = argument;
    const Attention *a = &pass->layer->attention;
    for (int64_t head = row * a->heads; head < (row + 1) * a->heads; head++) {
        const float gate = sigmoid(splat(pass->wide[head]))[0];
        for (int64_t d = 0; d < a->dim; d++) pass->mixed[head * a->dim + d] *= gate;
    }
}

void attend(Pass *pass) {
    const Layer *layer = pass->layer;
    multiply(&layer->into, pass->x, pass->count, pass->wide, pass->product);
    parallel(place, pass, pass->count, ROW_GRAIN);
    parallel(attend_band, pass, layer->attention.kv_heads * pass->band_count, 1);
    if (layer->gate.count) {
        multiply(&layer->gate, pass->x, pass->count, pass->wide, pass->product);
        parallel(apply_gates, pass, pass->count, ROW_GRAIN);
    }
}
